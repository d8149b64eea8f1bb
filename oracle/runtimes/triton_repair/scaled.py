"""`tl.dot_scaled`, which the stock interpreter lacks in 3.6 and computes on raw bits in 3.9."""

import enum

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from oracle.runtimes.triton_repair.arithmetic import Handle, Patches, handle

_stock = TritonSemantic.dot_scaled


class _Format(str):
    """Triton 3.6 asks a format's name for its `value`, as if it were still a constexpr."""

    value = property(str)


def replacements() -> Patches:
    def dot_scaled(*arguments: object) -> tl.tensor:
        return _stock(*(_Format(each) if isinstance(each, str) else each for each in arguments))

    return {(TritonSemantic, "dot_scaled"): dot_scaled}


def create_dot_scaled(
    builder: object,
    a: Handle,
    a_scales: Handle | None,
    a_format: enum.Enum,
    b: Handle,
    b_scales: Handle | None,
    b_format: enum.Enum,
    fast_math: bool,
    a_packs_k: bool,
    b_packs_k: bool,
    total: Handle,
) -> Handle:
    rows = _decoded(a.data, a_scales, a_format, a_packs_k)
    columns = _decoded(b.data.swapaxes(-1, -2), b_scales, b_format, b_packs_k)
    return handle((rows @ columns.swapaxes(-1, -2)).astype(np.float32) + total.data, tl.float32)


def _decoded(data: np.ndarray, scales: Handle | None, kind: enum.Enum, packs_k: bool) -> np.ndarray:
    """An operand [..., rows, K] in float64. Each scale serves a run of K."""
    if kind.name == "E2M1":  # two to a byte, the low half first
        axis, codes = -1 if packs_k else -2, data.view(np.uint8)
        pairs = np.moveaxis(np.stack([codes & 15, codes >> 4], -1), axis - 1, -2)
        joined = pairs.reshape(*pairs.shape[:-2], -1)
        data = np.moveaxis(joined, -1, axis).view(ml_dtypes.float4_e2m1fn)
    values = data.astype(np.float64)
    if scales is None:
        return values
    factors = scales.data.view(ml_dtypes.float8_e8m0fnu) if scales.dtype.is_int() else scales.data
    return values * factors.astype(np.float64).repeat(values.shape[-1] // factors.shape[-1], -1)
