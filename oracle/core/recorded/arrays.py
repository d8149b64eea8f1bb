"""A caller's own arrays, be they torch's, NumPy's or JAX's."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor

from oracle.core.buffer import view_strides
from oracle.core.case import require
from oracle.core.formats import bits, torch_dtype
from oracle.declare import UsageError, dtype_name
from oracle.runtimes.frameworks import NumPy


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> object: ...

    @property
    def itemsize(self) -> int: ...


class Call:
    """A real call. `arrays` has its arrays as they came.

    `given` has every argument, with the arrays on the CPU. Those that are `unread` are hollow.
    """

    def __init__(
        self, arguments: Mapping[str, object], max_bytes: float, unread: Collection[str]
    ) -> None:
        self.max_bytes = max_bytes
        self.arrays = {name: value for name, value in arguments.items() if is_array(value)}
        left = {name: hollow(array) for name, array in self.arrays.items() if name in unread}
        rest = {name: array for name, array in self.arrays.items() if name not in left}
        self.afford(sum(hollow(array).nbytes for array in rest.values()))
        copies = {name: as_tensor(array).cpu() for name, array in rest.items()}
        self.given: dict[str, Any] = {**arguments, **left, **copies}

    def views(self, names: Collection[str]) -> dict[str, str]:
        found = {name: _view_of(array) for name, array in self.arrays.items() if name in names}
        return {name: view for name, view in found.items() if view != "dense"}

    def afford(self, size: int) -> None:
        complaint = f"it alone is over the cap of {self.max_bytes:,.0f} bytes (max_bytes)"
        require(size <= self.max_bytes, complaint)


def is_array(value: object) -> TypeGuard[Array]:
    """NumPy's numbers do not count, though they have a shape."""
    shaped = hasattr(value, "__array__") and isinstance(getattr(value, "shape", None), tuple)
    return shaped and not isinstance(value, np.generic)


def as_tensor(array: object) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach()
    tensor = NumPy("cpu").receive(array := np.asarray(array))
    if not isinstance(tensor, Tensor):
        raise UsageError(f"an array of {array.dtype} cannot be read")
    return tensor


def hollow(array: Array) -> Tensor:
    """A tensor of the array's shape and dtype that has no memory."""
    return torch.empty(
        tuple(array.shape), dtype=torch_dtype(dtype_name(array.dtype)), device="meta"
    )


def gathered(array: Array, axis: int, index: Tensor) -> Tensor:
    """Some entries of an axis, on the CPU. The rest of the array is neither copied nor read."""
    inside = (index >= 0) & (index < array.shape[axis])
    require(inside.all(), "an index lies outside its tensor")  # which would bring a GPU down
    before: tuple[slice | Tensor, ...] = (slice(None),) * axis
    if not isinstance(array, Tensor):
        return as_tensor(array[(*before, index.numpy())])  # type: ignore[index]
    return bits(array.detach())[(*before, index.to(array.device))].cpu().view(array.dtype)


def _view_of(array: Array) -> str:
    """The one of the oracle's views that is most like the array's strides."""
    shape = tuple(array.shape)
    dense = view_strides(shape, "dense")
    if isinstance(array, Tensor):
        strides = list(array.stride())
    else:  # a JAX array has none
        strides = [each // array.itemsize for each in getattr(array, "strides", ())] or dense
    unusual = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis] != dense[axis]]
    if not unusual:
        return "dense"
    if unusual == [0] or len(shape) < 3:
        return "fused"
    return "permuted" if min(shape[-3:-1]) > 1 and strides[-2] > strides[-3] else "padded"


def why_unreadable(values: Iterable[object]) -> str | None:
    """Why these arguments must not be read now, if they must not."""
    values = list(values)
    tensors = [each for each in values if isinstance(each, Tensor)]
    if any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    tracers = sys.modules["jax"].core.Tracer if "jax" in sys.modules else ()
    traced = torch.jit.is_tracing() or any(isinstance(each, tracers) for each in values)
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    traced = traced or bool(proxies and proxies.get_proxy_mode())
    fake = any(each.is_meta or isinstance(each, torch._subclasses.FakeTensor) for each in tensors)
    return "it is being traced, so its arguments have no values" if traced or fake else None
