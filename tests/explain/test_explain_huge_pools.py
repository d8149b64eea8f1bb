"""On a GPU a huge pool takes real memory, and a worker's share has room for one."""

import gc
import weakref

import pytest
import torch

from oracle.core.buffer import SparseBuffer
from oracle.core.results import MATCHES, Trial
from oracle.core.violation import Violation
from oracle.engine.clues import Clues
from oracle.engine.worker import study
from oracle.engine.worker.questions import Questions
from oracle.tools.zoo.attention import DECODE
from oracle.tools.zoo.caches import COPY, WRITE
from oracle.tools.zoo.delta import STEPWISE
from tests.explain.planting import bench_for

SIZES = {"dtype": "bfloat16", "heads": [2, 2], "head_size": 32}
PAGES = SIZES | {"page_size": 16, "min_offset": 2**31}
BATCH = PAGES | {"query_lens": [1, 1], "seq_lens": [3, 20], "probe": "normal"}
SLOTS = SIZES | {"tokens": 1, "value_size": 32, "query_lens": [5], "first_slot": 2**20}
FAILURES = {
    "attention": (DECODE, {"rows": lambda s: s.rows.flip(-1)}, BATCH),
    "cache write": (WRITE, {"new_v": lambda s: s.new_v.flip(1)}, BATCH | {"query_lens": [3, 9]}),
    "copy": (COPY, {"moved": lambda s: s.moved.flip(-1)}, PAGES | {"pairs": 2}),
    "delta rule": (STEPWISE, {"predicted": lambda s: s.before @ s.key}, SLOTS),
}


@pytest.fixture
def pools(monkeypatch):
    """How many pools were alive as each new one was asked for. No cycle is collected."""
    alive, counts, allocate = weakref.WeakSet(), [], SparseBuffer._allocate

    def counting(self, size, device):
        counts.append(len(alive))
        alive.add(self)
        return allocate(self, size, device)

    monkeypatch.setattr(SparseBuffer, "_allocate", counting)
    gc.disable()
    yield counts
    gc.enable()


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("name", FAILURES)
def test_a_study_holds_the_pools_of_one_call_at_a_time(name, general, pools):
    plain, hooks, fields = FAILURES[name]
    caller = bench_for(plain, hooks)
    op, case = caller.op, caller.op.parse(fields)
    with pytest.raises(Violation) as caught:
        caller.call(op.build(case))
    of_one_call = len(pools)
    if general:
        del caught
        gc.collect()
        study.clues(op, caller.runner, case, [], True)
    else:
        op.explain(caught.value, caller)
    assert len(pools) > of_one_call
    assert max(pools) < of_one_call


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_a_study_that_runs_out_of_memory_says_nothing(error, monkeypatch):
    def full(*_):
        raise error("full")

    plain, hooks, fields = FAILURES["attention"]
    caller, asked, trial = bench_for(plain, hooks), Questions(), Trial(MATCHES, fields)
    asked.op, asked.runner, asked.interpreted_launches = caller.op, caller.runner, 0
    assert asked.clues(trial, fields, accounts=True).cause
    monkeypatch.setattr(SparseBuffer, "_allocate", full)
    assert asked.clues(trial, fields, accounts=True) == Clues()
    assert asked.culprit(trial) is asked.scatters(trial) is asked.variation(trial, 2, 1) is None
