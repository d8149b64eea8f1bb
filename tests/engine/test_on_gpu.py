"""Sticky errors, streams, graphs and the sanitizer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import oracle

KERNELS = Path(__file__).with_name("gpu_kernels.py")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def check(name, **flags):
    (kernel,) = oracle.check(f"{KERNELS}:{name}", effort="quick", jobs=2, **flags).kernels
    return kernel


def test_a_kernel_that_joins_its_streams_passes_and_can_be_captured():
    kernel = check("joins_its_stream")
    assert (kernel.verdict, kernel.mode, kernel.traits["graph_safe"]) == ("pass", "hardware", True)


@pytest.mark.parametrize("name", ["leaves_its_stream", "starts_too_early"])
def test_work_on_a_stream_that_nobody_waits_for_is_a_finding(name):
    assert check(name, fail_fast=True).verdict == "fail"


def test_graph_safety_is_a_trait_unless_it_is_promised():
    kernel = check("reads_back")
    assert (kernel.verdict, kernel.traits["graph_safe"]) == ("pass", False)
    assert check("promises_graphs", fail_fast=True).findings[0].cause == "not-graph-safe"


def test_the_search_goes_on_after_a_sticky_error():
    kernel = check("faults")
    assert [finding.kind for finding in kernel.findings] == ["crash"]
    assert kernel.findings[0].trial.case["tokens"] == 7
    assert kernel.cases == 400


def test_the_sanitizer_sees_a_read_that_changes_no_result(tmp_path):
    (finding,) = check("reads_past_the_weight", sanitize=True, out=tmp_path).findings
    assert finding.law == "under compute-sanitizer"
    assert "gpu_kernels.py" in finding.traceback
    assert oracle.replay(tmp_path / finding.case_file).exit_code == 1


def test_an_error_that_a_kernel_leaves_behind_is_its_own():
    report = oracle.check(f"{KERNELS}:leaves_an_error_behind", jobs=1, fail_fast=True)
    assert not report.errors
    assert report.kernels[0].findings[0].kind == "exception"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("warp_sum_in_lockstep", "race-shared-memory"),
        ("launch_on_the_default_stream", "other-stream"),
        ("configuration_too_narrow", "autotune-configuration"),
    ],
)
def test_default_flags_catch_what_only_a_gpu_shows_and_the_case_replays(tmp_path, name, cause):
    flags = {"effort": "quick", "jobs": 2, "fail_fast": True, "out": tmp_path}
    (finding,) = oracle.check(f"oracle.tools.zoo:{name}", **flags).kernels[0].findings
    assert finding.cause == cause
    assert oracle.replay(tmp_path / finding.case_file).exit_code == 1
    if finding.script_file:
        assert subprocess.run([sys.executable, tmp_path / finding.script_file]).returncode == 1
