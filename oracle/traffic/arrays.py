"""A caller's own arrays, be they torch's, NumPy's or JAX's."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oracle.core.buffer import view_strides
from oracle.core.case import require
from oracle.core.formats import bits, torch_dtype
from oracle.declare import dtype_name
from oracle.runtimes.frameworks import NumPy


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and bool(len(getattr(value, "shape", ())))


def as_tensor(value: Any) -> Any:
    """An array as a torch tensor. Anything else stays as it is."""
    if isinstance(value, Tensor):
        return value.detach()
    return NumPy("cpu").receive(value.__array__()) if is_array(value) else value


def hollow(array: Any) -> Tensor:
    """A tensor of the array's shape and dtype that has no memory."""
    return torch.empty(
        tuple(array.shape), dtype=torch_dtype(dtype_name(array.dtype)), device="meta"
    )


def gathered(array: Any, axis: int, index: Tensor) -> Tensor:
    """Some entries of an axis, on the CPU. The rest of the array is neither copied nor read."""
    inside = (index >= 0) & (index < array.shape[axis])
    require(inside.all(), "an index lies outside its tensor")  # which would bring a GPU down
    before: Any = (slice(None),) * axis
    if not isinstance(array, Tensor):
        return as_tensor(array[(*before, index.numpy())])
    return bits(array.detach())[(*before, index.to(array.device))].cpu().view(array.dtype)


def view_of(array: Any) -> str:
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


def why_unreadable(values: Iterable[Any]) -> str | None:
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
