"""Our ops. Each registers itself through `oracle.op`."""
