"""JAX's kernels, and the repair of the TPU interpreter that the ragged one needs."""

import importlib

import numpy as np
import pytest
import torch

import oracle
from oracle.core.caller import Caller
from oracle.core.violation import Violation
from oracle.declare import UsageError
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import Jax, Torch
from tests.support import gather, plan_of

jax = pytest.importorskip("jax")
pl = importlib.import_module("jax.experimental.pallas")
pltpu = importlib.import_module("jax.experimental.pallas.tpu")
repair = importlib.import_module("oracle.runtimes.pallas_repair")
target = importlib.import_module("oracle.targets.jax")

interpreted = pytest.mark.skipif(target.BACKEND != "cpu", reason="JAX has an accelerator")


@pytest.mark.parametrize("seed", range(5))
def test_boxes_cover_each_touched_element_once_and_no_other(seed):
    touched = np.random.default_rng(seed).random((3, 4, 2)) < seed / 4
    count = np.zeros(touched.shape, int)
    for box in repair.boxes(touched):
        count[box] += 1
    assert (count == touched).all()


@interpreted
def test_a_repair_that_fails_its_self_test_does_not_blame_the_kernel(monkeypatch):
    lanes_packed = lambda addresses, size: addresses.reshape(2, 4, 4, size)  # noqa: E731
    monkeypatch.setattr(repair, "_repacked", lanes_packed)
    with pytest.raises(UsageError, match="not at fault"):
        repair.apply.__wrapped__()


@interpreted
def test_reshaped_refs_race_only_where_they_overlap_and_stay_in_bounds(capsys):
    def body(start, x, out, semaphore):
        rows = out.reshape(8, 4)
        copy = pltpu.make_async_copy(x, rows.at[pl.ds(3, 2)], semaphore)  # across two pages
        copy.start()
        rows[pl.ds(start[0], 1)] = x[:1]
        copy.wait()

    repair.apply()
    call = pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((2, 4, 4), np.float32),
        scratch_shapes=[pltpu.SemaphoreType.DMA],
        interpret=pltpu.InterpretParams(detect_races=True),
    )
    run = jax.jit(lambda start: call(start[None], np.ones((2, 4), np.float32)))
    for start, races in ((5, False), (4, True)):
        run(np.int32(start)).block_until_ready()
        assert ("RACE DETECTED" in capsys.readouterr().out) == races
    with pytest.raises(Exception, match="Out-of-bounds write"):
        run(np.int32(8)).block_until_ready()
    pltpu.reset_tpu_interpret_mode_state()


@interpreted
def test_the_ragged_kernel_is_right_until_a_sequence_is_empty():
    op = plan_of(target.tpu_ragged_attention).op
    sizes = {"dtype": "bfloat16", "heads": (1, 1), "head_size": 128, "page_size": 16}
    case = op.case_type(**sizes, query_lens=(2, 1, 1), seq_lens=(20, 1, 5), probe="normal")
    bench = Caller(op, Runner(Jax("cpu"), lambda case: None))
    with pltpu.force_tpu_interpret_mode():
        bench.call(op.build(case))
        with pytest.raises(Violation, match=r"out\[[23],"):
            bench.call(op.build(case.with_lengths([(2, 20), (0, 0), (2, 20)])))


@pytest.mark.parametrize("seed", range(4))
def test_a_sum_of_values_that_overflows_float16_is_soon_drawn(seed):
    @oracle.kernel("paged_attention", dtypes=["float16"], head_sizes=[32], heads=[(1, 1)])
    def attend(q, k_cache, v_cache, block_table, seq_lens):
        out = torch.zeros_like(q)
        for s, length in enumerate(seq_lens.tolist()):
            k, v = (
                gather(each, block_table[s], length)[:, 0].float() for each in (k_cache, v_cache)
            )
            logits = k @ q[s, 0].float() * 32**-0.5
            weights = (logits - logits.max()).exp() if length else logits
            out[s, 0] = (weights @ v).half() / weights.sum()
        return out

    plan = plan_of(attend, seed)
    bench = Caller(plan.op, Runner(Torch("cpu"), lambda case: None))
    with pytest.raises(Violation, match="inf"):
        for index in range(16, 56):
            bench.call(plan.op.build(plan.case(index)))


def test_splits_fill_the_card_and_leave_each_a_block():
    assert [target.k_splits(seqs, 8, 256) for seqs in (1, 8, 64, 256)] == [64, 16, 2, 2]
    assert [target.k_splits(1, 1, blocks) for blocks in (1, 3, 9)] == [1, 2, 8]
