"""Tests draw the same examples on every run, keep no state between runs, and use one thread."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from oracle.runtimes import releases

pytest_plugins = ["tests.skips"]

# Their tensors are tiny, and torch's threads would spin on the cores of the other test processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("oracle", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("oracle")


@pytest.fixture
def few_cases(monkeypatch):
    """The commands that a test starts do little work."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "tests/few_cases"), os.pathsep)


@pytest.fixture(scope="session")
def release():
    """The folder of an engine's release. CI downloads it; elsewhere it must be in the cache."""

    def find(engine, version=None):
        version = version or releases.TESTED[engine][-1]
        folder = releases.cache_folder() / "releases" / f"{engine}-{version}"
        if not folder.is_dir():
            if not os.environ.get("ORACLE_NEEDS_TOOLS"):
                pytest.skip(
                    f"needs {engine} {version}; `oracle targets {engine}@{version}` gets it"
                )
            fetch = "import sys, oracle.runtimes.releases as r; r.request(*sys.argv[1:])"
            subprocess.run([sys.executable, "-c", fetch, engine, version], check=True)
        return folder

    return find
