"""Repairs that make Triton's interpreter compute what a compiled kernel does, and do it faster.

They replace private parts of `triton.runtime.interpreter`, so `selftest` has to pass before any
result is believed. `oracle.runtimes.interpreters` applies them when they are first needed.
"""
