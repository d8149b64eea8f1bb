import json
from pathlib import Path

import pytest

import oracle
from oracle.core.results import Exit
from oracle.engine import shrink
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.report.files import read_case
from oracle.report.text import finding_text
from oracle.scenarios import run
from oracle.scenarios.serving.scheduler import GOALS, OWN_COPY, SHARING

KERNELS = Path(__file__).with_name("serving_kernels.py")


def serve(*names, **flags):
    report = oracle.check_serving([f"{KERNELS}:{name}" for name in names], **flags)
    assert not report.errors, report.errors[0]
    (kernel,) = report.kernels
    return report, kernel


def failure(*names, **flags):
    report, kernel = serve(*names, **flags)
    assert report.exit_code == Exit.FINDING
    (finding,) = kernel.findings
    return finding, finding_text(kernel, finding)


@pytest.fixture
def unshrunk(monkeypatch):
    monkeypatch.setattr(shrink, "SHRINK_SECONDS", 0)


def test_right_kernels_take_every_kind_of_step():
    report, kernel = serve("write", "attend", "copy")
    assert report.passed
    assert set(kernel.reached) == {*GOALS, OWN_COPY}
    assert 0 < kernel.worst_share <= 1


def test_other_forms_frameworks_and_one_token_at_a_time():
    report, kernel = serve("append_by_position", "decode_in_numpy")
    assert report.passed
    assert not kernel.refused


def test_an_attention_without_prefixes_gets_whole_prompts_and_no_forks():
    report, kernel = serve("write", "prefill_only")
    assert report.passed
    assert kernel.waived == ["no_prefix"]
    assert set(kernel.reached) == set(GOALS) - set(SHARING)


def test_a_stale_table_is_shrunk_explained_and_replayed(tmp_path):
    finding, text = failure("write", "remembers_pages", out=tmp_path)
    assert "remembers_pages is wrong for token" in finding.headline
    assert len(finding.trial.case["steps"]) <= 4
    assert "1. admit A with" in text
    assert "depends on what their earlier calls left behind" in text

    saved = read_case(tmp_path / finding.case_file)
    again = run.replay(saved, [], Settings(), Listener())
    assert again.kernels[0].findings[0].headline == finding.headline
    assert run.replay(
        saved, [f"{KERNELS}:write", f"{KERNELS}:attend"], Settings(), Listener()
    ).passed

    fields = json.loads((tmp_path / finding.case_file).read_text())
    (tmp_path / "bad.json").write_text(json.dumps(fields | {"steps": [["free", "Z", {}]]}))
    damaged = run.replay(read_case(tmp_path / "bad.json"), [], Settings(), Listener())
    assert damaged.exit_code == Exit.USAGE
    assert "no engine could take" in damaged.kernels[0].reason


@pytest.mark.usefixtures("unshrunk")
@pytest.mark.parametrize(
    ("names", "words"),
    [
        (("writes_a_slot_once", "attend"), ["writes_a_slot_once is wrong", "earlier calls"]),
        (("soils_the_tail", "assumes_finite"), ["assumes_finite is wrong", "is nan"]),
        (("write", "needs_finite"), ["HAZARD", 'assumes=["finite_unused_slots"]']),
        (("write", "attend", "copies_the_first_pair"), ["swap out A", "Pair 1 copies page"]),
        (("write", "crashes_on_two"), ["SIGABRT", "In crashes_on_two", "admit B"]),
    ],
)
def test_a_planted_fault_is_named(names, words):
    _, text = failure(*names)
    assert all(each in text for each in words), text


@pytest.mark.usefixtures("only_the_tour")
def test_kernels_are_paired_by_their_scales_and_one_without_a_partner_is_not_run():
    names = ["token_scales_write", "int4_rotated_write", "nvfp4_write"]
    names += ["token_scales_attention", "rotated_attention"]
    report = oracle.check_serving([f"oracle.tools.zoo:{name}" for name in names])
    assert {each.name: each.verdict for each in report.kernels} == {
        "token_scales_write+token_scales_attention": "pass",
        "int4_rotated_write+rotated_attention": "pass",
        "nvfp4_write": "not_run",
    }


@pytest.mark.usefixtures("only_the_tour")
def test_a_waived_hazard_is_not_drawn():
    assert serve("write", "assumes_finite")[0].passed


@pytest.mark.usefixtures("unshrunk")
def test_a_hang_is_a_finding():
    finding, text = failure("sleeps", "attend", timeout=0.5)
    assert finding.kind == "hang"
    assert "In sleeps" in text


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (("write", "decode_in_numpy"), "layout 'nhd' and decode_in_numpy has 'hnd_stacked'"),
        (("write", "other_heads"), "no configuration in common: write: the case has head_size 64"),
    ],
)
def test_kernels_that_cannot_share_a_pool_are_a_usage_error(names, words):
    report, kernel = serve(*names)
    assert report.exit_code == Exit.USAGE
    assert words in kernel.reason


def test_half_a_pair_is_a_usage_error():
    with pytest.raises(oracle.UsageError, match="there is no cache_write"):
        serve("attend")
