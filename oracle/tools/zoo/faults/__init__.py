"""The planted faults, a line or three each.

An entry gives a name, a kind, the cause ids that describe the fault truly, perhaps the fewest
tokens that show it, and its hooks. `when` makes the hooks conditional.
"""
