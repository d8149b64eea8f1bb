"""`oracle pages`: what a model's caches cost."""
