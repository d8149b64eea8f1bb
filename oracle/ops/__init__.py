"""One package for each op, or family of ops, which lists them in `OPS`."""
