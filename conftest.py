"""Tests draw the same examples on every run, keep no state between runs, and use one thread."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

# Their tensors are tiny, and torch's threads would spin on the cores of the other test processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("oracle", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("oracle")


@pytest.fixture
def few_cases(monkeypatch):
    """The commands that a test starts do little work."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "tests/few_cases"), os.pathsep)
