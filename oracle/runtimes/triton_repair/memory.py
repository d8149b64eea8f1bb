"""Loads, stores and atomics that are checked against the bounds before they touch memory."""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from oracle.runtimes.bounds import Bounds
from oracle.runtimes.triton_repair.arithmetic import Handle, numpy_dtype

_native = interpreter._interpreter
_stock_rmw = interpreter.InterpreterBuilder.create_atomic_rmw
_stock_cas = interpreter.InterpreterBuilder.create_atomic_cas


def _bits(values: np.ndarray) -> np.ndarray:
    """A dense, writable copy as unsigned integers, which every version's native code accepts."""
    return np.array(values, order="C").view(f"u{values.itemsize}")


def _load(addresses: np.ndarray, mask: np.ndarray, other: np.ndarray) -> np.ndarray:
    fill = _bits(other)
    return _native.load(np.ascontiguousarray(addresses), mask, fill, fill.dtype).view(other.dtype)


def _store(addresses: np.ndarray, mask: np.ndarray, values: np.ndarray) -> None:
    _native.store(np.ascontiguousarray(addresses), _bits(values), mask)


class Memory:
    """Methods that replace those of the interpreter's builder. Every access ends in one of them."""

    bounds: Bounds | None = None

    def check(self, access: str, pointers: Handle, mask: Handle | np.ndarray) -> np.ndarray:
        """The mask as an array, once the addresses that it selects are known to be allowed."""
        chosen = np.asarray(mask.data if isinstance(mask, Handle) else mask, bool, order="C")
        if self.bounds is not None:
            width = numpy_dtype(pointers.dtype.scalar.element_ty).itemsize
            self.bounds.check(access, pointers.data, chosen, width)
        return chosen

    def create_masked_load(
        self, pointers: Handle, mask: Handle, other: Handle | None, *hints: object, **more: object
    ) -> Handle:
        chosen, dtype = self.check("load", pointers, mask), pointers.dtype.scalar.element_ty
        fill = np.zeros(chosen.shape, numpy_dtype(dtype)) if other is None else other.data
        return Handle(_load(pointers.data, chosen, fill), dtype)

    def create_masked_store(
        self, pointers: Handle, value: Handle, mask: Handle, *hints: object, **more: object
    ) -> None:
        _store(pointers.data, self.check("store", pointers, mask), value.data)

    def create_atomic_rmw(
        self, op: object, pointers: Handle, value: Handle, mask: Handle, *ordering: object
    ) -> Handle:
        chosen = self.check("store", pointers, mask)
        if value.dtype.scalar not in (tl.bfloat16, tl.float16):
            return _stock_rmw(self, op, pointers, value, mask, *ordering)
        # Triton allows only addition on these. One element at a time, as addresses may repeat.
        old, yes = np.zeros(chosen.shape, value.data.dtype), np.ones(1, bool)
        for index in zip(*np.nonzero(chosen), strict=True):
            address = np.array([pointers.data[index]])
            before = _load(address, yes, np.zeros(1, old.dtype))
            _store(address, yes, before + value.data[index])
            old[index] = before[0]
        return Handle(old, value.dtype.scalar)

    def create_atomic_cas(self, pointers: Handle, *operands: object) -> Handle:
        self.check("store", pointers, np.ones(pointers.data.shape, bool))
        return _stock_cas(self, pointers, *operands)

    def create_int_to_ptr(self, value: Handle, dtype: tl.dtype) -> Handle:
        if self.bounds is not None:
            self.bounds.indirect = True
        return Handle(value.data.astype(np.uint64), dtype.scalar)
