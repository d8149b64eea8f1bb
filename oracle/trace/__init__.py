"""FlashInfer Trace files as targets. docs/trace.md describes how they are mapped.

`files` imports no torch, since the engine reads it. `target.load` is what a worker calls.
"""
