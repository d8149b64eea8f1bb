"""Whatever a kernel does, it gets the right verdict, and each cause one finding."""

import json
from functools import cache
from pathlib import Path

import psutil
import pytest

import oracle
from tests.engine.lighter import CASES

KERNELS = Path(__file__).with_name("kernels.py")


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def checked(search, out):
    """The report of one kernel, by name."""
    return cache(lambda name, **flags: search(f"{KERNELS}:{name}", out, **flags).kernels[0])


def only_finding(kernel):
    assert kernel.verdict == "fail"
    (finding,) = kernel.findings
    return finding


def test_a_kernel_that_prints_and_sets_defaults_disturbs_nothing(checked, capfd):
    kernel = checked("prints")
    assert (kernel.verdict, kernel.mode, kernel.cases) == ("pass", "hardware", CASES)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("raises", "exception", "ValueError"),
        ("exits", "exception", "exit"),
        ("vanishes", "crash", "status 0"),
        ("segfaults", "crash", "SIGSEGV"),
    ],
)
def test_a_kernel_that_does_not_return_is_shrunk_and_the_search_goes_on(checked, name, kind, words):
    kernel = checked(name)
    finding = only_finding(kernel)
    assert (finding.kind, finding.trial.case["tokens"], kernel.cases) == (kind, 9, CASES)
    assert words in finding.headline


@pytest.mark.parametrize("name", ["raises", "exits", "segfaults"])
def test_the_traceback_is_the_kernels_own(checked, name):
    trace = only_finding(checked(name)).traceback
    assert "kernels.py" in trace
    assert "oracle/engine" not in trace and "oracle/core" not in trace


def test_a_hang_is_a_finding(checked):
    finding = only_finding(checked("hangs", timeout=3, fail_fast=True))
    assert (finding.kind, finding.trial.case["tokens"]) == ("hang", 3)


def test_a_slow_kernel_is_not_accused_of_hanging(checked):
    kernel = checked("slow", timeout=5, jobs=1)
    assert (kernel.verdict, kernel.findings) == ("incomplete", [])
    assert "--timeout" in kernel.reason


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("wrong_shape", "shape [1, 64]; it should be [1, 2, 32]"),
        ("wrong_dtype", "dtype float32; it should be bfloat16"),
        ("wrong_count", "3 values"),
        ("changes_its_weight", "q_weight[3]"),
    ],
)
def test_a_bad_result_is_named(checked, name, words):
    finding = only_finding(checked(name, fail_fast=True))
    assert words in " ".join([finding.headline, *finding.details])


def test_out_of_memory_is_a_finding_on_a_small_case_only(checked):
    finding = only_finding(checked("sometimes_out_of_memory"))
    assert (finding.cause, finding.trial.case["tokens"]) == ("out-of-memory", 51)
    assert only_finding(checked("always_out_of_memory", fail_fast=True)).cause == "out-of-memory"
    large = checked("out_of_memory_when_large")
    assert large.verdict == "pass" and large.cases + large.out_of_memory == CASES > large.cases


def test_a_refusal_is_never_a_pass(checked):
    assert checked("refuses_all").verdict == "not_run"
    assert "not today" in checked("refuses_all").reason
    assert 0.3 < checked("refuses_some").refused_share < 0.8
    assert checked("refuses_a_declared_size").verdict == "incomplete"
    assert "head_size=80" in checked("refuses_a_declared_size").reason


def test_a_missing_device_is_not_run_and_a_misspelling_does_not_load(checked):
    assert checked("needs_another_device").verdict == "not_run"
    assert checked("misspelt").verdict == "load_error"
    assert "Did you mean 'q_weight'?" in checked("misspelt").reason


def test_the_declaration_that_would_settle_a_finding_is_given(checked):
    assert only_finding(checked("powers_of_two_only")).remedy == "head_sizes=[32, 64, 128, 256]"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rarely_wrong", "race"),
        ("never_the_same", "race"),
        ("adds_to_fresh_memory", "uninitialised-memory"),
        ("caches_by_shape", "previous-call"),
        ("keeps_its_first_eps", "previous-call"),
    ],
)
def test_a_failure_that_needs_other_calls_is_named_and_replays(checked, out, name, cause):
    finding = only_finding(checked(name, fail_fast=cause != "previous-call"))
    assert finding.cause == cause
    assert oracle.replay(out / finding.case_file).exit_code == 1


def test_one_fault_neither_floods_the_report_nor_hides_the_next(checked):
    findings = {tuple(each.needs): each for each in checked("three_faults").findings}
    assert len(findings) == len(checked("three_faults").findings) == 3
    assert findings["stale_slots",].remedy == 'assumes=["finite_unused_slots"]'
    assert findings["stale_slots",].kind == "hazard"
    assert findings[()].trial.case["seq_lens"] == [1] * 5
    window = findings["window",].trial.case
    assert (window["window"], window["seq_lens"]) == (21, [22])


def test_a_pool_past_2_to_the_31_is_reached(checked):
    finding = checked("wraps_at_2_to_the_31", fail_fast=True).findings[0]
    assert (finding.needs, finding.remedy) == (["big_pool"], 'assumes=["small_pool"]')


def test_the_number_of_workers_changes_nothing(checked):
    def essence(kernel):
        return json.dumps([kernel.cases, kernel.laws, [f.trial.to_json() for f in kernel.findings]])

    assert essence(checked("three_faults", jobs=1)) == essence(checked("three_faults"))


def test_a_function_is_checked_where_it_stands_and_no_process_is_left():
    factor, before = 2, psutil.Process().children(recursive=True)

    @oracle.kernel("qk_norm", device="cpu")
    def doubles(q, k, q_weight, k_weight):
        return q * factor, k

    report = oracle.check(doubles, effort="quick", fail_fast=True)
    assert report["kernels"][0]["name"] == report.kernels[0].name == "doubles"
    assert (report.exit_code, report.passed) == (1, False)
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_a_misspelling_is_not_placed_in_our_own_source(search, tmp_path):
    target = tmp_path / "mine.py"
    target.write_text('import oracle\n@oracle.kernel("rms_norm")\ndef norm(x, wieght): return x\n')
    (kernel,) = search(str(target), tmp_path / "out").kernels
    assert "Did you mean 'weight'?" in kernel.reason
    assert str(Path(oracle.__file__).parent) not in kernel.reason
