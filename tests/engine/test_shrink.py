"""A failure shrinks to its smallest case in few calls."""

import pytest

from oracle.core.results import MATCHES, Trial
from oracle.engine import run, shrink
from oracle.engine.client import Worker
from oracle.engine.settings import Settings
from oracle.engine.shrink import Failure, Shrinker

SIZES = {"dtype": "bfloat16", "heads": [2, 1], "head_size": 32, "page_size": 16}


@pytest.fixture(scope="module")
def shrunk():
    """The smallest case, and the calls that it took."""

    def smallest(target, **fields):
        (found,) = finder.candidates([target])
        trial = Trial(MATCHES, SIZES | fields)
        with Worker(found.spec) as worker:
            shrinker = Shrinker(worker, Failure(trial, worker.run(trial)))
            assert shrinker.best.outcome.status == "failed"
            shrinker.shrink()
            return shrinker.best.trial.case, len(worker.history)

    with run.session(Settings()) as (report, finder):
        yield smallest
    assert not report.errors


def test_a_length_follows_the_window_down_at_once(shrunk):
    wide = {"query_lens": [1], "seq_lens": [900], "window": 600, "probe": "census"}
    case, calls = shrunk("tests.engine.kernels:three_faults", **wide)
    assert (case["window"], case["seq_lens"]) == (21, [22])
    assert calls < 300


def test_another_seed_alone_is_not_smaller(shrunk):
    padded = {"query_lens": [3], "seq_lens": [9], "padding": [1], "probe": "positions"}
    case, calls = shrunk("oracle.tools.zoo:padding_wraps", **padded)
    assert (case["seq_lens"], len(case["padding"])) == ([0], 1)
    assert calls < 100


def test_nothing_is_tried_past_the_deadline_of_a_finding(shrunk, monkeypatch):
    monkeypatch.setattr(shrink, "FINDING_SECONDS", 0)
    padded = {"query_lens": [3], "seq_lens": [9], "padding": [1], "probe": "positions"}
    case, calls = shrunk("oracle.tools.zoo:padding_wraps", **padded)
    assert (case["seq_lens"], calls) == ([9], 1)
