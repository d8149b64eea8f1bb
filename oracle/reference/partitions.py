"""Decode split over the context, as in the V2 kernel of vLLM and TGI."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.reference._checks import at_least, below, has_shape
from oracle.reference.cache import Scale
from oracle.reference.dense import attention_logits, grouped_matmul, mapped_heads
from oracle.reference.page_maths import ceil_div
from oracle.reference.paged import read_sequence

if TYPE_CHECKING:
    from jaxtyping import Float, Float64, Int, Shaped
    from torch import Tensor


class Partitions(NamedTuple):
    """What each partition of the keys leaves for the reduction. Its lse is max + ln(sum)."""

    exp_sums: Float[Tensor, "seqs q_heads partitions"]
    max_logits: Float[Tensor, "seqs q_heads partitions"]
    tmp_output: Float[Tensor, "seqs q_heads partitions value_size"]


def decode_partitions(
    q: Float[Tensor, "seqs q_heads head"],
    k_cache: Shaped[Tensor, "pages page_size kv_heads head"],
    v_cache: Shaped[Tensor, "pages page_size kv_heads value_size"],
    block_table: Int[Tensor, "seqs width"],
    seq_lens: Int[Tensor, " seqs"],
    *,
    partition_size: int = 512,
    scale: float | None = None,
    alibi_slopes: Float[Tensor, " q_heads"] | None = None,
    kv_head_mapping: Int[Tensor, " q_heads"] | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    eps: float = 0.0,
) -> Partitions:
    """m = max z, e = sum exp(z - m) and o = sum exp(z - m) v / (e + eps), in each partition.

    Partition r has the keys from r x partition_size on. Those past a sequence's end, which the
    kernel leaves unwritten, hold e = 0, m = -inf and o = 0. The kernel's `eps` is 1e-6.
    """
    at_least(1, partition_size=partition_size)
    has_shape((len(seq_lens), None, k_cache.shape[-1]), q=q)
    has_shape((len(seq_lens), None), block_table=block_table)
    has_shape(q.shape[1:2], alibi_slopes=alibi_slopes, kv_head_mapping=kv_head_mapping)
    scale = q.shape[2] ** -0.5 if scale is None else scale
    count = ceil_div(max(seq_lens.tolist(), default=0), partition_size)
    result = _unwritten(q, count, v_cache.shape[3])
    for s, seq_len in enumerate(seq_lens.tolist()):
        k = read_sequence(k_cache, block_table[s], seq_len, k_scale)
        v = read_sequence(v_cache, block_table[s], seq_len, v_scale)
        k, v = mapped_heads(k, kv_head_mapping), mapped_heads(v, kv_head_mapping)
        distance = torch.arange(seq_len, device=q.device).flip(0)[None]
        z = attention_logits(q[s, None], k, distance, scale=scale, alibi_slopes=alibi_slopes)
        for r, first in enumerate(range(0, seq_len, partition_size)):
            keys = slice(first, first + partition_size)
            for buffer, part in zip(result, _partition(z[..., keys], v[keys], eps), strict=True):
                buffer[s, :, r] = part[:, 0]
    return result


def reduce_partitions(
    partitions: Partitions,
    seq_lens: Int[Tensor, " seqs"],
    *,
    partition_size: int = 512,
    eps: float = 0.0,
) -> Float64[Tensor, "seqs q_heads value_size"]:
    """out = sum w o / (sum w + eps), where w = e exp(m - max m), over a sequence's partitions.

    Later entries are not read. A lone partition is copied, and a sequence without keys gives 0.
    """
    at_least(1, partition_size=partition_size)
    exp_sums, max_logits, tmp_output = (each.double() for each in partitions)
    has_shape((len(seq_lens), None, None, None), tmp_output=tmp_output)
    has_shape(tmp_output.shape[:3], exp_sums=exp_sums, max_logits=max_logits)
    below(exp_sums.shape[2] * partition_size + 1, seq_lens=seq_lens)
    out = tmp_output.new_zeros((*tmp_output.shape[:2], tmp_output.shape[3]))
    for s, seq_len in enumerate(seq_lens.tolist()):
        count = ceil_div(seq_len, partition_size)
        e, m, o = exp_sums[s, :, :count], max_logits[s, :, :count], tmp_output[s, :, :count]
        if count == 1:
            out[s] = o[:, 0]
        elif count:
            w = (e * (m - m.amax(1, keepdim=True)).exp())[..., None]
            out[s] = (w * o).sum(1) / (w.sum(1) + eps)
    return out


def _unwritten(q: Tensor, count: int, value_size: int) -> Partitions:
    exp_sums = q.new_zeros((*q.shape[:2], count), dtype=torch.float64)
    tmp_output = exp_sums.new_zeros((*exp_sums.shape, value_size))
    return Partitions(exp_sums, torch.full_like(exp_sums, -math.inf), tmp_output)


def _partition(
    z: Float64[Tensor, "q_heads 1 keys"], v: Float64[Tensor, "keys kv_heads value_size"], eps: float
) -> Partitions:
    max_logit = z.amax(-1)
    weights = (z - max_logit[..., None]).exp()
    exp_sum = weights.sum(-1)
    out = grouped_matmul(weights, v.transpose(0, 1)) / (exp_sum[..., None] + eps)
    return Partitions(exp_sum, max_logit, out)
