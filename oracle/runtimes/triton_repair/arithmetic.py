"""Arithmetic as an NVIDIA GPU does it.

The stock interpreter holds bfloat16 and float8 as unsigned integers and computes on their bits.
Holding them as `ml_dtypes` arrays mends most operations at once; the rest are replaced here.
"""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle as Handle

from oracle.declare import Unsupported

Patches = dict[tuple[object, str], Callable[..., object]]  # by the owner and name that each takes

NARROW = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
_NUMPY: dict[str, np.dtype] = {
    **{name: np.dtype(kind) for name, kind in NARROW.items()},
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
    "int1": np.dtype(bool),
}


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    """What holds the elements of a Triton scalar, pointer or block type."""
    scalar = dtype.scalar
    if scalar.name in _NUMPY:
        return _NUMPY[scalar.name]
    if scalar.is_ptr():
        return _NUMPY["uint64"]
    raise Unsupported(f"Triton's interpreter has no {scalar.name}")


def handle(data: np.ndarray, dtype: tl.dtype) -> Handle:
    """A value of the scalar type `dtype`, rounded to it if need be."""
    return Handle(data.astype(numpy_dtype(dtype), copy=False), dtype)


def is_narrow(dtype: tl.dtype) -> bool:
    return dtype.name in NARROW or dtype.name == "fp16"


def widened(value: Handle) -> np.ndarray:
    return value.data.astype(np.float32) if is_narrow(value.dtype) else value.data


def _to_integer(data: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """Truncate. The GPU saturates and makes NaN 0. A byte is cut from the result for 16 bits."""
    sign = "" if dtype.is_int_signed() else "u"
    limits = np.iinfo(f"{sign}int{max(dtype.int_bitwidth, 16)}")
    data = np.nan_to_num(data.astype(np.float64))
    whole = np.maximum(data, limits.min).astype(limits.dtype)
    return np.where(data >= limits.max, limits.max, whole)


class Arithmetic:
    """Methods that replace those of the interpreter's builder."""

    def cast_impl(self, source: Handle, dtype: tl.dtype) -> Handle:
        data, dtype = widened(source), dtype.scalar
        if data.dtype.kind == "f" and dtype.is_int():
            data = _to_integer(data, dtype)
        elif dtype.name in NARROW and dtype.is_fp8():  # saturates, infinities included
            most = float(ml_dtypes.finfo(NARROW[dtype.name]).max)
            data = np.clip(data, -most, most)
        return handle(data, dtype)

    def create_fp_to_fp(self, source: Handle, dtype: tl.dtype, rounding: object) -> Handle:
        nearest = self.cast_impl(source, dtype)
        if getattr(rounding, "name", rounding) not in ("RTZ", "rtz"):
            return nearest
        bits = nearest.data.view(f"u{nearest.data.itemsize}")
        rounded_away = np.abs(widened(nearest)) > np.abs(widened(source))
        return Handle((bits - rounded_away).view(nearest.data.dtype), nearest.dtype)

    def get_bf16(self, value: float) -> Handle:
        return handle(np.array([value], np.float32), tl.bfloat16)

    def get_all_ones_value(self, dtype: tl.dtype) -> Handle:
        return handle(np.array([-1]), dtype.scalar)

    def binary_op(self, lhs: Handle, rhs: Handle, op: Callable[..., np.ndarray]) -> Handle:
        if lhs.data.dtype == bool and op in (np.add, np.subtract):
            op = np.bitwise_xor  # one-bit integers wrap
        result = op(widened(lhs), widened(rhs))
        return handle(result, tl.int1 if result.dtype == bool else lhs.dtype.scalar)

    def unary_op(self, value: Handle, op: Callable[..., np.ndarray]) -> Handle:
        return handle(op(widened(value)), value.dtype.scalar)

    def create_minnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_maxnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_clampf(self, value: Handle, low: Handle, high: Handle, nans: object) -> Handle:
        keep = nans == tl.PropagateNan.ALL
        raised = self.binary_op(value, low, np.maximum if keep else np.fmax)
        return self.binary_op(raised, high, np.minimum if keep else np.fmin)

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        a, b, c = (each.data.astype(np.float64) for each in (x, y, z))
        return handle(a * b + c, z.dtype.scalar)

    def create_dot(self, a: Handle, b: Handle, total: Handle, *precision: object) -> Handle:
        start = widened(total)
        # In float32, BLAS rounds a row differently by its place in the tile. No GPU does.
        exact = np.float64 if total.dtype.scalar.is_floating() else start.dtype
        product = a.data.astype(exact, copy=False) @ b.data.astype(exact, copy=False)
        return handle(product.astype(start.dtype, copy=False) + start, total.dtype.scalar)
