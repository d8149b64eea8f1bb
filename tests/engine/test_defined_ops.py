"""A user's op works through each way in, wherever it is defined."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, find, settings
from jaxtyping import Float
from torch import Tensor

import oracle
from oracle import harness, strategies
from oracle.core.results import Exit
from oracle.engine import run
from oracle.engine.fork_server import ForkServer

ROOT = Path(__file__).parents[2]
SOURCE = """
import oracle
from jaxtyping import Float
from torch import Tensor

@oracle.op
def doubled(x: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
    return 2 * x

@oracle.op
def brittle(x: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
    if len(x) > 400:
        raise IndexError("not that length")
    return 2 * x

@oracle.kernel(doubled, device="cpu", dtypes=["float32"])
def tripled(x):
    return 3 * x

@oracle.kernel(brittle, device="cpu", dtypes=["float32"])
def blameless(x):
    return 2 * x
"""


@oracle.op
def halved(x: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
    return x / 2


@oracle.kernel(halved, device="cpu", dtypes=["float32"])
def quartered(x):
    return x / 4


@pytest.fixture(scope="module")
def fork_server():
    with ForkServer() as server:
        yield server


@pytest.fixture(autouse=True)
def mine(fork_server, tmp_path, monkeypatch):
    for module in (run, harness):
        monkeypatch.setattr(module, "ForkServer", lambda **_: contextlib.nullcontext(fork_server))
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


def check(target, **flags):
    return oracle.check(target, effort="quick", jobs=1, fail_fast=True, **flags)


def python(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_op_of_a_file_is_chosen_by_name_and_its_case_replays(mine, tmp_path):
    (kernel,) = check(mine, op="doubled", out=tmp_path).kernels
    assert (kernel.name, kernel.op, kernel.verdict) == ("tripled", "doubled", "fail")
    (again,) = oracle.replay(tmp_path / kernel.findings[0].case_file).kernels
    assert [each.cause for each in again.findings] == [kernel.findings[0].cause]
    with pytest.raises(oracle.UsageError, match="Did you mean 'doubled'"):
        check(mine, op="dubled")


def test_a_reference_that_raises_in_mid_search_is_no_verdict(mine):
    report = check(f"{mine}:blameless")
    (kernel,) = report.kernels
    assert (report.exit_code, kernel.findings) == (Exit.USAGE, []) and kernel.cases
    assert "not that length" in kernel.reason and "line 13" in kernel.reason


def test_the_op_of_a_test_module_is_tried_on_single_cases():
    unshrunk = settings(phases=[Phase.generate])
    case = find(strategies.cases(quartered), lambda case: case.sizes["rows"] > 3, settings=unshrunk)
    with oracle.Harness(quartered) as tried, pytest.raises(AssertionError, match="halved"):
        tried.check(case)


def test_the_op_of_a_script_is_checked_and_replayed(mine, tmp_path):
    mine.write_text(
        SOURCE + "report = oracle.check(tripled, effort='quick', jobs=1, fail_fast=True, out='.')\n"
        "print(report.kernels[0].verdict, report.kernels[0].findings[0].case_file)\n"
    )
    done = python("mine.py", folder=tmp_path)
    verdict, case = done.stdout.split()[-2:]
    assert verdict == "fail", done.stderr
    with contextlib.chdir(tmp_path):
        assert oracle.replay(case).exit_code == Exit.FINDING


def test_pytest_checks_the_op_of_a_file(mine, tmp_path):
    flags = ["--oracle-target=mine.py", "--oracle-op=doubled", "--oracle-fail-fast"]
    done = python("-m", "pytest", "-p", "oracle.pytest_plugin", *flags, folder=tmp_path)
    assert done.returncode == 1 and "FAIL  tripled  doubled" in done.stdout, done.stdout
