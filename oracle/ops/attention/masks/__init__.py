"""The rules for which keys a query sees.

A new one is a `Mask` in a file here, with its fields in the case and its place in `case.masks`.
"""
