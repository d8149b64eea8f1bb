"""The examples do what the README says."""

import re
from pathlib import Path

import pytest

import oracle
from oracle.report.text import finding_text

ROOT = Path(__file__).parents[1]
pytest.importorskip("triton")


def test_the_correct_example_passes():
    assert oracle.check(ROOT / "examples/paged_decode.py", effort="quick").passed


def test_the_readme_shows_the_real_adapter_and_the_real_finding(tmp_path):
    example, readme = ROOT / "examples/paged_decode_bug.py", (ROOT / "README.md").read_text()
    adapter = re.search(r"@oracle.kernel.*?\n```", readme, re.DOTALL)[0].removesuffix("```")
    assert adapter in example.read_text()

    (kernel,) = oracle.check(example, fail_fast=True, out=tmp_path).kernels
    assert kernel.findings[0].cause == "missed-key"
    if kernel.mode == "interpreted":  # a GPU's plan starts from another case
        _, words = finding_text(kernel, kernel.findings[0], Path("reports/latest")).split("\n", 1)
        assert words in readme
