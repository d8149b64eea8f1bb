"""`oracle serving` with recurrent layers beside the pages."""

import json
from pathlib import Path

import pytest

import oracle
from oracle.core.results import Exit
from oracle.engine import shrink
from oracle.engine.messages import Stage
from oracle.report.text import finding_text
from oracle.scenarios.serving.scheduler import COPIED, GOALS, REUSED, ROLLBACK

pytestmark = pytest.mark.usefixtures("only_the_tour")
STATES = Path(__file__).with_name("state_kernels.py")
PAGED = [f"{STATES.with_name('serving_kernels.py')}:{name}" for name in ("write", "attend")]


def serve(*names, **flags):
    report = oracle.check_serving([*PAGED, *(f"{STATES}:{name}" for name in names)], **flags)
    assert not report.errors, report.errors[0]
    (kernel,) = report.kernels
    return kernel


def test_right_kernels_of_every_form_meet_each_event():
    plain, drafting = ("chunks", "decodes"), ("drafts", "convolves_drafts")
    kernel = serve(*plain, *drafting)
    assert (kernel.verdict, kernel.refused) == ("pass", {}), kernel
    goals = {f"{event} in {name}" for name in plain + drafting for event in (REUSED, COPIED)}
    assert set(kernel.reached) == {*GOALS, *goals, *(f"{ROLLBACK} in {x}" for x in drafting)}


@pytest.mark.parametrize(
    ("name", "step"), [("keeps_its_own_copy", "swap out A"), ("never_rolls_back", "reject 1 draft")]
)
def test_a_kernel_that_remembers_its_slots_fails(name, step, monkeypatch):
    monkeypatch.setattr(shrink, "SHRINK_SECONDS", 0)
    kernel = serve(name)
    text = finding_text(kernel, kernel.findings[0])
    assert f"{name} is wrong for token" in text and step in text and "earlier calls" in text, text


def test_a_stale_slot_is_shrunk_to_its_layer_and_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(shrink, "SHRINK_SECONDS", 600)
    monkeypatch.setattr(shrink.Shrinker, "shrink", lambda self: self._shrink(up_to=Stage.ITEMS))
    (finding,) = serve("decodes", "clears_a_slot_once", out=tmp_path).findings
    case, file = finding.trial.case, tmp_path / finding.case_file
    assert list(case["layers"]) == ["clears_a_slot_once"]
    assert [step[0] for step in case["steps"]] in (["run", x, "run"] for x in ("free", "swap out"))
    (again,) = oracle.replay(file, [*PAGED, f"{STATES}:clears_a_slot_once"]).kernels
    assert again.findings[0].headline == finding.headline
    assert oracle.replay(file, [*PAGED, f"{STATES}:chunks"]).passed
    without = oracle.replay(file, PAGED)
    assert without.exit_code == Exit.USAGE and "takes the delta_rule" in without.kernels[0].reason

    fields = json.loads(file.read_text())
    file.write_text(json.dumps({key: fields[key] for key in fields if key != "layers"}))
    assert oracle.replay(file, [*PAGED, f"{STATES}:clears_a_slot_once"]).passed
