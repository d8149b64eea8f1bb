"""The code that scripts are made of. It is read as text, and a script gets only what it uses.

A name in a later file replaces the same name in an earlier one. Imports of siblings are for the
linter. There are no annotations, to keep scripts short.
"""
