"""tpu-inference's kernels, in a process of their own because stubs stand in for vLLM."""

import subprocess
import sys
from pathlib import Path

import pytest

FIRST_CASES = """
from oracle.runtimes import interpreters, releases

interpreters.prepare(True, lambda: None)
releases.request("tpu-inference", releases.TESTED["tpu-inference"][-1])
from oracle.engine.discovery import kernels_of
from oracle.targets import tpu_inference
from tests.support import first_violation

for name in kernels_of(tpu_inference)[1]:
    if name != "bfloat16_attention":
        print(name, first_violation(getattr(tpu_inference, name), 1))
"""


def test_its_kernels_load_alone_and_get_their_first_case_right(release):
    pytest.importorskip("jax")
    release("tpu-inference")
    command = [sys.executable, "-c", FIRST_CASES]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert [line.partition(" ")[2] for line in printed.splitlines()] == ["None"] * 6
