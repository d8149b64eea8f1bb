"""Real traffic: recorded calls, a model's activations, and a model's sizes."""
