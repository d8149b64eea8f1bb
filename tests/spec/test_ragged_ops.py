"""A user's op with `oracle.offsets` and unused elements."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import pytest
import torch
from torch import Tensor

import oracle
from oracle.core import registry
from oracle.core.op import takes
from oracle.declare import UsageError, declaration
from oracle.engine.worker.neighbours import simpler
from oracle.engine.worker.plan import Plan
from oracle.spec.keywords import Axis, Offsets

if TYPE_CHECKING:
    from jaxtyping import Float, Int32


@oracle.op(starts=Offsets("tokens", padding=8), width=[4], seqs=Axis(most=6))
def sequence_sums(
    x: Float[Tensor, "tokens width"], starts: Int32[Tensor, " seqs+1"]
) -> Float[Tensor, "seqs width"]:
    seq = torch.repeat_interleave(starts.diff())
    return x.new_zeros(len(starts) - 1, x.shape[1]).index_add(0, seq, x[: len(seq)])


@sequence_sums.unused
def padding_rows(starts, tokens):
    return {"x": torch.arange(tokens) >= starts[-1]}


@functools.cache
def drawn(function=lambda x, starts: None, assumes=()):
    op = registry.bind(declaration(oracle.kernel(sequence_sums, assumes=assumes)(function)))
    return op, [op.build(x) for x in map(Plan(op, "quick", 0, interpreted=False).case, range(30))]


def test_offsets_rise_from_0_with_empty_sequences_and_poisoned_padding():
    _, calls = drawn()
    for each in calls:
        x, starts = each.tensors["x"], each.tensors["starts"]
        assert starts[0] == 0 and (starts.diff() >= 0).all() and len(starts) <= 7
        assert len(x) - 8 <= starts[-1] <= len(x) and x[: starts[-1]].isfinite().all()
    assert any(0 in each.tensors["starts"].diff() for each in calls)
    assert any(each.tensors["x"].isnan().any() for each in calls)


def test_waivers_take_out_empty_sequences_and_padding():
    for each in drawn(assumes=("no_empty_sequences", "no_padding_slots"))[1]:
        x, starts = each.tensors["x"], each.tensors["starts"]
        assert starts.diff().all() and starts[-1] == len(x)


def test_a_kernel_that_does_not_name_the_offsets_gets_a_row_for_each_sequence():
    op, calls = drawn(lambda x: None)
    assert op.untested() == ["starts"]
    assert all(each.case.sizes["tokens"] == each.case.sizes["seqs"] for each in calls)


def test_a_batch_shrinks_to_the_one_sequence_that_matters():
    op, calls = drawn()
    case = calls[0].case.with_batch([(3,), (0,), (40,), (7,)], padding=5)
    while smaller := [
        x
        for _, x in simpler(op, case)
        if takes(op, x) and max(x.lengths) > 16 and x.sizes != case.sizes
    ]:
        case = smaller[0]
    assert op.describe(case).startswith("1 sequence, length 17, width 4")


def test_offsets_of_another_shape_are_a_usage_error():
    def cut(
        x: Float[Tensor, " tokens"], starts: Int32[Tensor, " seqs"]
    ) -> Float[Tensor, " tokens"]:
        return x

    with pytest.raises(UsageError, match=r'starts holds offsets, so annotate it .*" seqs\+1"'):
        oracle.op(starts=Offsets("tokens"))(cut)
