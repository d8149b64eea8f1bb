"""IPEX, where `IPEX_PYTHON` names the environment that ci/ipex-env.sh made."""

import os

import pytest

import oracle


@pytest.mark.skipif("IPEX_PYTHON" not in os.environ, reason="needs IPEX_PYTHON")
def test_the_search_finds_that_the_write_ignores_its_scales(tmp_path):
    options = {"effort": "quick", "fail_fast": True, "jobs": 1, "out": tmp_path}
    report = oracle.check("ipex:reshape_and_cache", python=os.environ["IPEX_PYTHON"], **options)
    assert "scale" in report.kernels[0].findings[0].cause
