"""Reductions and scans in the order of a GPU's threads, and a whole block at a time.

The stock interpreter calls a combining function for each element, so one `tl.sort` takes seconds.
"""

from collections.abc import Callable, Sequence

import numpy as np
import triton.language as tl

from oracle.runtimes.triton_repair.arithmetic import is_narrow, widened
from oracle.runtimes.triton_repair.syntax import variable

Blocks = Sequence[tl.tensor]
Arrays = list[np.ndarray]


class _BranchError(Exception):
    """The combining function branches or loops on a value, so it cannot take whole blocks."""


def _only_element(value: tl.tensor) -> float:
    if value.handle.data.size > 1:
        raise _BranchError
    return value.handle.data.item()


class _Operation:
    axis: int | None
    combine_fn: Callable[..., object]
    to_tensor: Callable[..., tl.tensor]


class Reductions(_Operation):
    """Methods that replace those of the interpreter's reductions."""

    keep_dims: bool

    def sum(self, block: tl.tensor) -> tl.tensor:
        data, axis = block.handle.data, self.axis
        if is_narrow(block.dtype):  # add in a tree, as threads do: a running sum would stall
            for each in range(data.ndim) if axis is None else [axis]:
                while data.shape[each] > 1:
                    data = np.add(*np.split(data, 2, each))
        return self.to_tensor(data.sum(axis, keepdims=self.keep_dims), block.dtype)

    def min_max(
        self, block: tl.tensor, val_reduce_op: object, idx_reduce_op: object = None
    ) -> tl.tensor | tuple[tl.tensor, tl.tensor]:
        data = widened(block.handle)
        pick = np.fmax if val_reduce_op in (np.max, np.nanmax) else np.fmin  # NaN loses
        best = pick.reduce(data, self.axis, keepdims=True)
        value = self.to_tensor(best if self.keep_dims else best.squeeze(self.axis)[()], block.dtype)
        if idx_reduce_op is None:
            return value
        return value, self.to_tensor(
            (data == best).argmax(self.axis, keepdims=self.keep_dims), tl.int32
        )

    def generic_reduce(self, blocks: Blocks) -> list[tl.tensor]:
        """Neighbours are combined in a tree."""
        whole = self.axis is None
        values = [x.handle.data.ravel() if whole else x.handle.data for x in blocks]
        values = [np.moveaxis(x, self.axis or 0, 0) for x in values]
        while len(values[0]) > 1:
            values = _combined(self, blocks, [x[::2] for x in values] + [x[1::2] for x in values])
        axes = tuple(range(len(blocks[0].shape))) if whole else self.axis
        values = [np.expand_dims(x[0], axes or 0) if self.keep_dims else x[0] for x in values]
        return _like(self, blocks, values)


class Scans(_Operation):
    """Methods that replace those of the interpreter's scans."""

    def cumsum(self, block: tl.tensor) -> list[tl.tensor]:
        """Floats are added in doubling steps, as in a warp, so sums of one sign may turn back."""
        if not block.dtype.is_floating():
            return [self.to_tensor(np.cumsum(block.handle.data, self.axis), block.dtype)]
        axis = self.axis or 0
        sums = widened(block.handle).swapaxes(0, axis).copy()
        for level in range((len(sums) - 1).bit_length()):
            sums[1 << level :] = sums[1 << level :] + sums[: -(1 << level)]
        return [self.to_tensor(np.ascontiguousarray(sums.swapaxes(0, axis)), block.dtype)]

    def generic_scan(self, blocks: Blocks) -> list[tl.tensor]:
        """In doubling steps, like `cumsum`."""
        axis = self.axis or 0
        values = [x.handle.data.swapaxes(0, axis).copy() for x in blocks]
        for level in range((len(values[0]) - 1).bit_length()):
            earlier = [np.roll(x, 1 << level, 0) for x in values]
            for old, new in zip(values, _combined(self, blocks, earlier + values), strict=True):
                old[1 << level :] = new[1 << level :]
        return _like(self, blocks, [np.ascontiguousarray(x.swapaxes(0, axis)) for x in values])


def _like(ops: _Operation, blocks: Blocks, values: Arrays) -> list[tl.tensor]:
    return [ops.to_tensor(value, block.dtype) for value, block in zip(values, blocks, strict=True)]


def _combined(ops: _Operation, blocks: Blocks, operands: Arrays) -> Arrays:
    """The combining function, which is written for scalars, on arrays of them."""
    try:
        return _combined_at_once(ops, blocks, operands)
    except _BranchError:
        singles = zip(*(x.reshape(-1, 1) for x in operands), strict=True)
        results = zip(*(_combined_at_once(ops, blocks, list(x)) for x in singles), strict=True)
        return [np.reshape(x, operands[0].shape) for x in results]


def _combined_at_once(ops: _Operation, blocks: Blocks, operands: Arrays) -> Arrays:
    stock = tl.tensor.__bool__, tl.tensor.__index__
    tl.tensor.__bool__ = lambda self: bool(_only_element(self))
    tl.tensor.__index__ = lambda self: int(_only_element(self))
    try:
        results = ops.combine_fn(*_like(ops, [*blocks, *blocks], operands))
    finally:
        tl.tensor.__bool__, tl.tensor.__index__ = stock
    each = results if isinstance(results, tuple | tl.tuple) else [results]
    return [np.broadcast_to(variable(x).handle.data, operands[0].shape) for x in each]
