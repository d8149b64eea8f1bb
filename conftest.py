"""Hypothesis draws the same examples on every run, and keeps no state between runs."""

from hypothesis import settings

settings.register_profile("oracle", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("oracle")
