"""Each configuration of `triton.autotune` is judged by itself."""

import subprocess
import sys
from pathlib import Path

import pytest

import oracle
from oracle.core.results import MATCHES, KernelReport, Outcome, Trial
from oracle.engine.tuning import Configurations
from oracle.report.files import read_case

pytest.importorskip("triton")
KERNELS = Path(__file__).with_name("tuned_kernels.py")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("tuned")


@pytest.fixture(scope="module")
def kernels(out):
    report = oracle.check(str(KERNELS), effort="quick", jobs=1, shard="1/8", out=out)
    return {each.name: each for each in report.kernels}


def test_the_wrong_configuration_is_named_and_its_case_and_script_use_it(kernels, out):
    (finding,) = kernels["too_narrow"].findings
    assert "configuration norm(BLOCK=32, num_warps=1" in finding.headline
    assert "passes in 2 others" in finding.headline
    assert "BLOCK=32" in read_case(out / finding.case_file).trial.autotune[0]
    script = subprocess.run([sys.executable, out / finding.script_file], capture_output=True)
    assert (script.returncode, script.stdout[:5]) == (1, b"FAIL:")


def test_a_benchmark_that_spoils_an_argument_is_a_finding(kernels):
    assert [each.cause for each in kernels["not_restored"].findings] == ["autotune-in-place"]


def test_configurations_that_no_tuner_could_choose_are_listed_and_not_run(kernels):
    kernel = kernels["right"]
    assert kernel.verdict == "pass"
    assert [count >= 3 for count in kernel.configurations.values()] == [False, True, True, False]
    assert "(pruned): norm(BLOCK=32," in kernel.notes[0]
    assert "(cannot be launched): norm(BLOCK=512," in kernel.notes[1]


def test_a_configuration_that_never_had_its_turn_is_owed_cases_and_bars_a_pass():
    configurations = Configurations(KernelReport("k.py", "k"))
    outcome = Outcome("passed", informative=True, configurations={"a": "run", "b": "offered"})
    for seed in range(5):
        configurations.record(Trial(MATCHES, {"seed": seed}), outcome)
    owed = [(each.case["seed"], each.autotune) for each in configurations.owed()]
    assert owed == [(0, ["b"]), (3, ["b"]), (4, ["b"])]
    assert configurations.conclude() == "no case was judged in the configuration b"
