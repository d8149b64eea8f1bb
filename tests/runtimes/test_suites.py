"""Runs the files in suites/, each in a process that is prepared as a worker would be."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.skips import NO_LIBTPU

SUITES = Path(__file__).parent / "suites"


@pytest.mark.parametrize(
    ("suite", "needs", "interpret"),
    [
        ("language", "triton", True),
        ("bounds", "triton", True),
        ("kernels", "triton", True),
        ("rejections", "triton", True),
        ("device", "triton", True),
        ("forms", "triton", True),
        ("compilation", "triton", False),
        ("pallas", "jax", True),
        ("tpu_compilation", "libtpu", True),
    ],
)
def test_suite_passes(python, tmp_path, suite, needs, interpret):
    if importlib.util.find_spec(needs) is None:
        pytest.skip(NO_LIBTPU if needs == "libtpu" else f"needs {needs}")
    arguments = [str(SUITES / f"{suite}.py"), "-q", "-rs", "--noconftest", "-p", "no:cacheprovider"]
    script = f"""
        import sys, pytest
        from oracle.runtimes import interpreters

        interpreters.prepare({interpret}, lambda: None)
        sys.exit(pytest.main({arguments}))
    """
    printed = python(
        script,
        TRITON_CACHE_DIR=tmp_path,
        ORACLE_CACHE=tmp_path,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD=1,
        PYTEST_ADDOPTS="",
    )
    assert re.fullmatch(r"\d+ passed(, \d+ warnings?)? in .*", printed.splitlines()[-1]), printed
