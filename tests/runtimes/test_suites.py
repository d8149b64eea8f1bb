"""Runs the files in suites/, each in a process that is prepared as a worker would be."""

import importlib.util
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


@pytest.mark.parametrize(
    ("suite", "needs", "interpret"),
    [
        ("language", "triton", True),
        ("bounds", "triton", True),
        ("kernels", "triton", True),
        ("forms", "triton", True),
        ("compilation", "triton", False),
        ("pallas", "jax", True),
    ],
)
def test_suite_passes(python, tmp_path, suite, needs, interpret):
    if importlib.util.find_spec(needs) is None:
        pytest.skip(f"needs {needs}")
    arguments = [str(SUITES / f"{suite}.py"), "-q", "--noconftest", "-p", "no:cacheprovider"]
    script = f"""
        import sys, pytest
        from oracle.runtimes import interpreters

        interpreters.prepare({interpret}, lambda: None)
        sys.exit(pytest.main({arguments}))
    """
    printed = python(
        script, TRITON_CACHE_DIR=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTEST_ADDOPTS=""
    )
    assert " passed" in printed
