"""The helpers of scripts. They are read as text, and a script gets only those that it uses.

A name in a later file replaces the same name in an earlier one. Imports of siblings are for the
linter. There are no annotations, to keep scripts short.
"""
