"""Laws across kernels: a serving engine, and context parallelism on real processes."""
