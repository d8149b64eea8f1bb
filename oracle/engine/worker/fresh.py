"""Calls a kernel while all the memory that it has not written holds one chosen byte."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oracle.core.caller import Caller, Launch
from oracle.core.formats import fill_bytes
from oracle.core.memory import Memory
from oracle.core.op import Outputs

_ALLOCATORS = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
_MOST_BYTES = 2**28  # of one allocation


def call_with_fresh(byte: int, caller: Caller, inputs: object) -> Outputs:
    """The outputs, unjudged. Results, scratch and whatever the kernel allocates start as `byte`."""
    memory = _Filled(caller, byte)
    launch = Launch(caller, inputs, memory)
    memory.poison = byte  # which the guard gives to the C heap, and to a GPU's free memory
    with launch.guard(), _Filling(byte), _numpy_filling(byte):
        returned = launch.fire()
    return launch.collect(returned)


def _fill(tensor: Tensor, byte: int) -> Tensor:
    if tensor.nbytes <= _MOST_BYTES and not tensor.is_complex():
        fill_bytes(tensor.detach(), byte)
    return tensor


class _Filled(Memory):
    def __init__(self, caller: Caller, byte: int) -> None:
        super().__init__(caller.runner.device, caller.runner.kept)
        self._byte = byte

    def result(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return _fill(super().result(name, shape, dtype), self._byte)

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype, zeroed: bool) -> Tensor:
        tensor = super().scratch(name, shape, dtype, zeroed)
        return tensor if zeroed else _fill(tensor, self._byte)


class _Filling(TorchFunctionMode):
    """Fills each tensor that Python code allocates."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self._byte = byte

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = func(*args, **(kwargs or {}))
        fresh = getattr(func, "__name__", "") in _ALLOCATORS and type(made) is Tensor
        return _fill(made, self._byte) if fresh else made


@contextlib.contextmanager
def _numpy_filling(byte: int) -> Iterator[None]:
    """NumPy recycles small arrays without asking the C heap."""

    def filled(allocate: Callable[..., np.ndarray], *args: object, **kwargs: object) -> np.ndarray:
        made = allocate(*args, **kwargs)
        if made.dtype.kind in "fiu" and made.nbytes <= _MOST_BYTES:
            made.ravel("K").view(np.uint8).fill(byte)
        return made

    empty, like = (functools.partial(filled, each) for each in (np.empty, np.empty_like))
    with mock.patch.multiple(np, empty=empty, empty_like=like):
        yield
