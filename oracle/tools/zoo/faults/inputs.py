"""Faults that need an unusual kind of input: other dtypes, far rows, leftovers, idle scales."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo import indices, mamba
from oracle.tools.zoo.attention import ATTENTION, DECODE, PARTITIONED, PREFILL
from oracle.tools.zoo.caches import WRITE, raw
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.faults.fused_norm import ADD, GATED
from oracle.tools.zoo.faults.merge_many import MANY
from oracle.tools.zoo.faults.mrope import NORM_ROPE
from oracle.tools.zoo.faults.top_k import TOP_K
from oracle.tools.zoo.rows import MERGE, NORM, RMS, ROPE
from oracle.tools.zoo.slips import memory, rounded, wrap

_LEFTOVERS = "large-leftovers uninitialised-memory leaked-slot"
_ANY = ["auto", "float32", "bfloat16", "float16"]
_WIDE = ["auto", "float32"]


def _read_as(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The tensor's bytes, taken for another dtype. Past its end they repeat."""
    if tensor is None or tensor.dtype == dtype:
        return tensor
    twice = raw(tensor).flatten().repeat(2)
    return twice.view(dtype)[: tensor.numel()].view(tensor.shape)


def _cells(rows: Tensor, starts: Tensor) -> Tensor:
    """The place in its allocation of each element, if the rows begin at these offsets."""
    cells = starts.view(-1, *[1] * (rows.dim() - 1)) + int(rows.storage_offset())
    for axis in range(1, rows.dim()):
        steps = torch.arange(rows.shape[axis], device=rows.device) * rows.stride(axis)
        cells = cells + steps.view(-1, *[1] * (rows.dim() - 1 - axis))
    return cells


def _starts(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device) * rows.stride(0)


def _wrapped(rows: Tensor, signed: bool = True) -> Tensor:
    """What is read if a row's offset has 32 bits."""
    starts = wrap(_starts(rows), 32, signed)
    if starts.equal(_starts(rows)):
        return rows
    return memory(rows)[_cells(rows, starts)].view(rows.dtype)


def _store_wrapped(out: Tensor, rows: Tensor) -> None:
    if rows.numel():
        memory(out)[_cells(out, wrap(_starts(out), 32, signed=False))] = raw(rows)


def _through_scratch(s: Steps) -> Tensor:
    """The squares go to a workspace, whose rows are found by a stride in 32 bits."""
    space = s.scratch("squares", s.squares.shape, "float32")
    space.copy_(s.squares)
    return _wrapped(space)


def _in_whole_vectors(rows: Tensor) -> Tensor:
    """Loads of 16 bytes, chosen by the width alone, drop the low bits of an address."""
    lanes = 16 // rows.itemsize
    if rows.shape[-1] % lanes or not rows.numel():
        return rows
    starts = _starts(rows)
    starts -= (starts + int(rows.storage_offset())) % lanes
    return memory(rows)[_cells(rows, starts)].view(rows.dtype)


def _stale_peak(s: Steps) -> Tensor:
    """fmax drops the NaN of a partition that was never written, and keeps a number."""
    return s.peak.fmax(s.max_logits[s.seq].nan_to_num(-torch.inf).amax(1, keepdim=True))


def _peak_in_scratch(s: Steps) -> Tensor:
    """The running maximum starts from what the workspace holds."""
    return s.peak.fmax(s.scratch("peak", s.peak.shape, "float32"))


def _only_if_quantised(s: Steps) -> float:
    return s.q_scale if s.q.itemsize == 1 else 1.0


_FP8 = ["auto", "float8_e4m3fn"]
IDLE = PREFILL.but("q_scale k_scale v_scale out", cache_dtypes=_FP8, ignored_scales=["q_scale"])
IDLE_WRITE = WRITE.but("k_scale v_scale", cache_dtypes=_FP8, ignored_scales=["k_scale", "v_scale"])
HALF_ATTENTION = PREFILL.but(dtypes=["float16"], numerics={"sums": "float16"})
HALF_NORM = NORM.but(dtypes=["float16"], numerics={"sums": "float16"})
ANYWHERE = RMS.but(promises=["alignment_safe"])

# fmt: off
ATTENTION.but(weight_dtypes={"sinks": _ANY, "alibi_slopes": _WIDE}).honest("sinks_in_any_dtype")
NORM.but(weight_dtypes=_ANY).honest("qk_norm_weights_in_any_dtype",
    gain=lambda s: rounded(s.gain, s.given.dtype))
GATED.but("residual", weight_dtypes={"weight": _ANY, "residual": _WIDE, "gate": _WIDE}).honest(
    "gated_norm_in_mixed_dtypes", stored=lambda s: s.sum)
NORM_ROPE.but(weight_dtypes={"cos_sin": _ANY, "q_weight": _WIDE, "k_weight": _WIDE}).honest(
    "norm_rope_in_mixed_dtypes")
mamba.CONV.but(weight_dtypes=_ANY).honest("conv_weights_in_any_dtype")
mamba.STEPWISE.but(weight_dtypes=_ANY).honest("ssm_weights_in_any_dtype",
    skip=lambda s: s.skip if s.skip is None else s.skip.float())

RMS.but(weight_dtypes=_WIDE).fault("weight_read_in_the_dtype", kind.IGNORED, "weight-dtype", 1,
    weight=lambda s: _read_as(s.weight, s.x.dtype))
ADD.but(weight_dtypes={"residual": _WIDE}).fault("float32_residual_rounded", kind.RANGE,
    "residual-dtype wrong-residual", 1, stored=lambda s: s.sum.to(s.x.dtype))
ROPE.but(weight_dtypes=_WIDE).fault("cos_sin_read_as_float32", kind.IGNORED, "weight-dtype", 1,
    cos=lambda s: _read_as(s.cos.to(s.cos_sin.dtype), torch.float32))
ATTENTION.but(weight_dtypes=_WIDE).fault("sinks_read_as_float32", kind.IGNORED, "weight-dtype", 1,
    sinks=lambda s: _read_as(s.sinks, torch.float32))
mamba.CONV.but(weight_dtypes=_WIDE).fault("conv_bias_read_in_the_dtype", kind.IGNORED,
    "weight-dtype", 1, bias=lambda s: _read_as(s.bias, s.x.dtype))

RMS.fault("x_offset_int32", kind.OVERFLOW, "far", x=lambda s: _wrapped(s.x))
RMS.but("out").fault("out_offset_uint32", kind.OVERFLOW, "far",
    result=lambda s: _store_wrapped(s.out, s.y))
RMS.but("scratch").fault("scratch_offset_int32", kind.OVERFLOW, "far", squares=_through_scratch)
PREFILL.fault("q_offset_uint32", kind.OVERFLOW, "far", q=lambda s: _wrapped(s.q, signed=False))
DECODE.fault("decode_q_offset_int32", kind.OVERFLOW, "far", q=lambda s: _wrapped(s.q))
WRITE.fault("value_offset_int32", kind.OVERFLOW, "far", value=lambda s: _wrapped(s.value))
MERGE.fault("second_side_offset_int32", kind.OVERFLOW, "far", out_b=lambda s: _wrapped(s.out_b))
MANY.fault("part_offset_int32", kind.OVERFLOW, "far", outs=lambda s: _wrapped(s.arguments["outs"]))
TOP_K.fault("scores_offset_int32", kind.OVERFLOW, "far", scores=lambda s: _wrapped(s.scores))
mamba.CONV.fault("conv_x_offset_int32", kind.OVERFLOW, "far", x=lambda s: _wrapped(s.x))
indices.SPLIT.fault("split_offset_int32", kind.OVERFLOW, "far", x=lambda s: _wrapped(s.x))

HALF_ATTENTION.but(assumes=["moderate_values"]).honest("moderate_half_sums",
    totals=lambda s: rounded(s.totals, torch.float16))
HALF_ATTENTION.fault("declared_half_sums_overflow", kind.RANGE, "extreme-values overflow",
    totals=lambda s: rounded(s.totals, torch.float16))
HALF_NORM.fault("declared_half_squares_overflow", kind.RANGE, "extreme-values overflow", 1,
    total=lambda s: rounded(s.total, torch.float16))

IDLE.honest("idle_q_scale_ignored", q_scale=_only_if_quantised)
IDLE.fault("idle_q_scale_applied", kind.IGNORED, "idle-q-scale", q_scale=lambda s: s.q_scale)
IDLE_WRITE.fault("idle_v_scale_applied", kind.IGNORED, "idle-v-scale", 1,
    value=lambda s: s.value / s.v_scale if s.v_cache.itemsize > 1 else s.value)

PARTITIONED.fault("maximum_over_stale_partitions", kind.STALE, _LEFTOVERS, seqs=2,
    peak=_stale_peak)
MERGE.but("scratch").fault("maximum_starts_from_scratch", kind.STALE, _LEFTOVERS, 1,
    peak=_peak_in_scratch)

ANYWHERE.honest("rms_norm_at_any_address")
ANYWHERE.fault("vectors_by_width_alone", kind.STRIDE, "unaligned", 1,
    x=lambda s: _in_whole_vectors(s.x))
WRITE.but(promises=["alignment_safe"]).fault("key_in_whole_vectors", kind.STRIDE, "unaligned", 1,
    key=lambda s: _in_whole_vectors(s.key))
