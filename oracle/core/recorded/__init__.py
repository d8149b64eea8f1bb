"""Cases whose values come from a real call. An op has its own part in a `recorded.py`."""
