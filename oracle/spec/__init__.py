"""Ops that are defined by a plain torch function. docs/defining-an-op.md is the tutorial.

`definition` is what an author writes, `signature` what its annotations say, and `op` the `Op` that
follows from them.
"""
