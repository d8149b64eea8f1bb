"""The side of the engine that runs in a worker process, with torch and the target loaded."""
