"""Green means checked: of known failures, refusals, memory and compilation."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import oracle
from oracle.core.results import Finding, Outcome, Report, Trial
from oracle.declare import UsageError
from oracle.engine import when
from oracle.engine.known import Known
from oracle.report.files import read_report
from oracle.report.text import causes_text, finding_text

KERNELS = Path(__file__).with_name("flawed_kernels.py")
AT_48 = "when = { head_size = 48 }"


@pytest.fixture
def check(search, tmp_path):
    def run(name, cause=None, terms="", **flags):
        known = tmp_path / "known.toml"
        entry = f"[[known]]\ntarget = '{KERNELS}'\ncause = '{cause}'\nreason = 'so be it'\n{terms}"
        known.write_text(entry if cause else "")
        flags = {"known": known, "fail_fast": True, "jobs": 1, "shard": "1/3"} | flags
        return search(f"{KERNELS}:{name}", tmp_path / name, **flags).kernels[0]

    return run


@pytest.mark.parametrize(
    ("family", "cause", "terms", "second"),
    [
        ("VALUE", "wrong-value", AT_48, "always"),
        ("RAISES", "raises-runtimeerror", AT_48, "inside"),
        ("EPS", "ignored-eps", "", "inside"),
    ],
)
def test_an_entry_covers_its_own_failure_and_no_second(check, family, cause, terms, second):
    alone = check(f"{family}.alone", cause, terms)
    (finding,) = alone.findings
    assert alone.verdict == "pass" and finding.failures > 1
    taken = f"in {finding.failures} of {alone.cases} cases: so be it"
    assert taken in finding_text(alone, finding) and taken in causes_text(Report(kernels=[alone]))
    assert check(f"{family}.{second}", cause, terms).verdict == "fail"


def test_a_saved_case_stands_for_its_conditions(check, tmp_path):
    (found,) = check("VALUE.alone").findings
    assert found.when == {"tokens": ">=6", "head_size": [48]}

    def given(name):
        return check(
            name, "wrong-value", f"kernel = '{name}'\ncase = 'VALUE.alone/{found.case_file}'"
        )

    assert given("VALUE.alone").verdict == "pass"
    assert given("VALUE.wider").unexpected[0].trial.case["head_size"] == 64
    assert given("EPS.alone").verdict == "fail"


def test_a_report_is_accepted_only_under_the_terms_of_its_run(tmp_path):
    known = tmp_path / "known.toml"
    entry = f"[[known]]\ntarget = '{KERNELS}'\ncause = 'wrong-value'\nreason = 'so be it'\n"
    known.write_text(entry + AT_48)
    oracle.check(f"{KERNELS}:VALUE.alone", effort="quick", shard="1/8", known=known, out=tmp_path)
    (kernel,) = read_report(tmp_path / "report.json").kernels
    assert Known(known).reason(kernel, kernel.findings[0]) == "so be it"
    known.write_text(entry + "when = { head_size = 48, tokens = '<1000' }")
    assert Known(known).reason(kernel, kernel.findings[0]) is None


@pytest.mark.parametrize("cause", ["wrong-value", "wrong-value-window", "raises-keyerror", "crash"])
def test_a_broad_cause_alone_is_refused_with_what_to_add(check, cause):
    with pytest.raises(UsageError, match=f'(?s)known 1.*case = ".*-{cause}.json".*when = '):
        check("VALUE.alone", cause)


@pytest.mark.parametrize(
    ("conditions", "met"),
    [
        ({"seq_lens": ">=16,<64", "sequences": 2}, True),
        ({"seq_lens": ">20"}, False),
        ({"dtype": ["bf16", "fp32"], "kv_heads": 2}, True),
        ({"window": True, "strided_q": True}, True),
        ({"window": False}, False),
        ({"sinks": True}, False),
    ],
)
def test_conditions(conditions, met):
    case = {"dtype": "bfloat16", "heads": [8, 2], "seq_lens": [3, 20], "window": 4, "sinks": None}
    assert when.holds(conditions, case, {"window", "strided_q"}) == met


def test_under_half_of_the_plan_is_incomplete(check):
    kernel = check("mostly_refuses", shard=None)
    assert (kernel.verdict, kernel.planned) == ("incomplete", 400) and 0 < kernel.cases < 200
    assert "not that length" in kernel.reason


@pytest.mark.parametrize(
    ("name", "verdict", "causes"),
    [("ALIGNED_ONLY", "pass", []), ("PROMISES_ANY_ALIGNMENT", "fail", ["unaligned-x"])],
)
def test_unaligned_rows_that_the_plan_missed_fail_only_a_promise(check, name, verdict, causes):
    kernel = check(name, shard="1/50")
    assert (kernel.verdict, [each.cause for each in kernel.findings]) == (verdict, causes)
    assert kernel.traits["alignment_safe"] is False


def test_the_axes_of_a_square_result_are_told_apart(check):
    (finding,) = check("stores_three_rows").findings
    assert finding.headline == "out is left at 0 in axis-0 positions from 3 on."


def test_leaking_until_a_small_case_fails_is_a_finding(check, tmp_path):
    (finding,) = check("leaks").findings
    assert finding.cause == "leaks-memory"
    assert not oracle.replay(tmp_path / "leaks" / finding.case_file)


def test_a_moment_without_memory_is_not_the_kernels_fault(check):
    kernel = check("crowded_out_once")
    assert (kernel.verdict, kernel.findings, kernel.out_of_memory) == ("pass", [], 0)


def test_a_child_that_returns_too_does_no_harm(check):
    assert check("forks").verdict == "pass"


def test_one_assert_is_one_finding_with_its_views_and_remedy(check):
    kernel = check("one_assert", fail_fast=False)
    (finding,) = kernel.findings
    assert finding.remedy == 'assumes=["dense_inputs"]' and " as a " in finding.smallest
    assert finding_text(kernel, finding).startswith("HAZARD")


def test_one_wrong_stride_is_one_finding_whatever_it_ends_in():
    def strided(name, symptom, explained):
        found = Finding.of(Trial("", {}), Outcome("failed", symptom=symptom))
        remedy = 'assumes=["dense_inputs"]'
        return replace(found, cause=name, hazards=[name], remedy=remedy, explained=explained)

    first = strided("strided_k_cache", "stray-write", True)
    assert first.covers(strided("strided_key", "out-of-bounds-store", False))
    assert not first.covers(strided("strided_q", "wrong-value", True))


def test_an_error_within_coarser_numerics_gets_that_remedy(check):
    (finding,) = check("sums_coarsely").findings
    assert (finding.cause, finding.remedy) == ("narrow-arithmetic", 'numerics={"sums": "bfloat16"}')


def test_a_small_mistake_is_offered_no_numerics_that_would_hide_it(check):
    finding = check("is_slightly_off", fail_fast=True).findings[0]
    assert (finding.cause, finding.remedy) == ("wrong-value", None)
    assert "does not change at random" in " ".join(finding.details)


def test_a_replay_shows_prints_and_debug_stops_at_a_breakpoint(check, tmp_path, capsys):
    case = tmp_path / "talks" / check("talks").findings[0].case_file
    words = f"length {json.loads(case.read_text())['max_model_len']}"
    assert not oracle.replay(case)
    assert words in (shown := capsys.readouterr().out) and "--debug" in shown

    command = [sys.executable, "-m", "oracle", "replay", str(case), "--debug"]
    done = subprocess.run(command, input="p 'at', page_size\nc\n", capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout.count("('at', ") == done.stdout.count(words) == 1


def test_a_triton_kernel_that_fails_before_its_launch_is_not_on_hardware(search, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "k.py").write_text(
        "import oracle, triton\n@triton.jit\ndef body(x): pass\n"
        "@oracle.kernel('tpu_max_seqs')\ndef launch(page_size): raise ValueError\n"
    )
    (kernel,) = search(str(tmp_path / "k.py"), fail_fast=True).kernels
    assert (kernel.verdict, kernel.mode) == ("fail", "interpreted")
