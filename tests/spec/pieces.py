"""Ops with each of the pieces that an author can add, and kernels that they judge."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Float32, Int32, Int64
from torch import Tensor

import oracle


@oracle.op(k=[1, 4])
def largest(scores: Float[Tensor, "rows columns"], k: int) -> Int64[Tensor, "rows k"]:
    return scores.topk(k).indices


@largest.requires
def enough_columns(k, columns):
    return k <= columns


@largest.accepts()
def takes_the_largest_scores_once(got, exact, scores):
    same = scores.gather(1, got).sort().values == scores.gather(1, exact).sort().values
    return same.all(1) & (got.sort().values.diff() > 0).all(1)


@oracle.kernel(largest)
def honest_largest_in_any_order(scores, k):
    return scores.shape[1] - 1 - scores.flip(1).topk(k).indices.flip(1)


@oracle.kernel(largest)
def largest_repeats_a_tie(scores, k):
    values = scores.topk(k).values
    return (scores[:, None] == values[..., None]).byte().argmax(-1)


class Stepped(NamedTuple):
    out: Float[Tensor, "seqs width"]
    state: Float32[Tensor, "slots width"]


@oracle.op(state=oracle.pool("slot"), decay=[0.5, 0.9])
def moving_average(
    x: Float[Tensor, "seqs width"],
    state: Float32[Tensor, "slots width"],
    slot: Int32[Tensor, " seqs"],
    decay: float,
    bias: Float[Tensor, " width"] | None = None,
) -> Stepped:
    new = decay * state[slot] + x
    return Stepped(new if bias is None else new + bias, state.index_put((slot,), new))


@oracle.kernel(moving_average)
def honest_average(x, state, slot, decay, bias):
    state[slot] = new = decay * state[slot] + x
    return (new if bias is None else new + bias).to(x.dtype)


@oracle.kernel(moving_average)
def average_keeps_its_old_state(x, state, slot, decay):
    return (decay * state[slot] + x).to(x.dtype)


@oracle.kernel(moving_average)
def average_decays_every_slot(x, state, slot, decay):
    state[-4:] *= decay
    return honest_average(x, state, slot, decay, None)


@oracle.kernel(moving_average)
def average_wraps_its_offsets(x, state, slot, decay):
    wrapped = (slot.long() * state.shape[1] % 2**31) // state.shape[1]
    return honest_average(x, state, wrapped, decay, None)


@oracle.op(rows=oracle.axis(batch=True))
def entropy(p: Float32[Tensor, "rows classes"]) -> Float32[Tensor, " rows"]:
    return -torch.xlogy(p, p).sum(-1)


@entropy.prepare
def normalised(p):
    return {"p": p.clamp(-30, 30).softmax(-1)}


@entropy.probe
def uniform(rows, classes, random):
    return {"p": random.normal(rows, 1).expand(rows, classes)}


@entropy.hazard("a class of probability 0")
def no_impossible_classes(p):
    return {"p": torch.cat([p[:, :-1], 0 * p[:, -1:]], 1)}


@entropy.bound
def sum_of_products(p, classes, exact, precision):
    return (classes + 8) * precision.sums.unit * (exact + p.sum(-1))


@entropy.law
def classes_in_any_order(call, p):
    assert torch.allclose(call(p=p.flip(1)), call(), rtol=1e-2, atol=1e-2)


@entropy.mistake("log-base", "The logarithm is in base 2.")
def in_bits(p):
    return -torch.xlogy(p, p).sum(-1) / torch.tensor(2.0).log()


@oracle.kernel(entropy)
def honest_entropy(p):
    return -torch.xlogy(p, p).sum(-1)


@oracle.kernel(entropy)
def entropy_of_0_is_nan(p):
    return -(p * p.log()).sum(-1)


@oracle.kernel(entropy, assumes=["no_impossible_classes"])
def honest_entropy_that_waives_0(p):
    return -(p * p.log()).sum(-1)


@oracle.kernel(entropy)
def entropy_in_bits(p):
    return -(p * p.clamp(min=1e-37).log2()).sum(-1)
