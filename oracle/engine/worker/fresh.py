"""Calls a kernel while all the memory that it has not written holds one chosen byte."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oracle.core.caller import Caller, Launch
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Outputs
from oracle.declare import UsageError
from oracle.runtimes import nvrtc

_ALLOCATORS = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
_MOST_BYTES = 2**28  # of one allocation


def call_with_fresh(byte: int, caller: Caller, inputs: object) -> Outputs:
    """The outputs, unjudged. Results, scratch and whatever the kernel allocates start as `byte`."""
    memory = _Filled(caller, byte)
    launch = Launch(caller, inputs, memory)
    memory.poison = byte  # which the guard gives to the C heap
    with launch.guard(), _Filling(byte), _numpy_filling(byte):
        if memory.device.type == "cuda":
            _fill_free_blocks(byte)
            _fill_shared_memory(byte)
        returned = launch.fire()
    return launch.collect(returned)


def _fill(tensor: Tensor, byte: int) -> Tensor:
    if tensor.nbytes <= _MOST_BYTES and not tensor.is_complex():
        word = int.from_bytes(bytes([byte] * tensor.itemsize), signed=True)
        bits(tensor.detach()).fill_(word)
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

    names = ("empty", "empty_like")
    with mock.patch.multiple(np, **{x: functools.partial(filled, getattr(np, x)) for x in names}):
        yield


def _fill_free_blocks(byte: int) -> None:
    """Compiled code takes its tensors from the blocks that torch has kept from earlier calls."""
    for segment in torch.cuda.memory_snapshot():
        for block in segment["blocks"] if segment["device"] == torch.cuda.current_device() else ():
            if block["state"] == "inactive":
                shape, data = (min(block["size"], _MOST_BYTES),), (block["address"], False)
                layout = {"shape": shape, "typestr": "|u1", "data": data, "version": 2}
                alias = SimpleNamespace(__cuda_array_interface__=layout)
                torch.as_tensor(alias, device="cuda").fill_(byte)


def _fill_shared_memory(byte: int) -> None:
    if kernel := _shared_filler():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        size, word = gpu.shared_memory_per_block_optin, int.from_bytes(bytes([byte] * 4))
        anchor = torch.empty(1, device="cuda")  # it tells the launcher which device is meant
        kernel(anchor, word, size // 4, grid=4 * gpu.multi_processor_count, block=256, shared=size)


@functools.cache
def _shared_filler() -> nvrtc.Kernel | None:
    """None where there is no NVRTC."""
    with contextlib.suppress(ImportError, OSError, UsageError):
        if torch.version.cuda:
            return nvrtc.Kernel(Path(__file__).with_name("fill_shared.cu"), "fill_shared")
    return None
