"""Machine code on a GPU, in torch's context and on its current stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence

import torch

from oracle.runtimes.nvrtc.bindings import driver, library


@functools.cache
def chip_of(device: int) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def launch(
    device: int,
    cubin: bytes,
    name: str,
    values: Sequence[bytes],
    grid: Sequence[int],
    block: Sequence[int],
    shared: int,
    early: bool,
) -> None:
    config = library("driver").CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*block, 1, 1)[:3]
    config.sharedMemBytes = shared
    config.hStream = library("driver").CUstream(torch.cuda.current_stream(device).cuda_stream)
    if early and torch.cuda.get_device_capability(device) >= (9, 0):
        config.attrs, config.numAttrs = [_early_start()], 1
    addresses = (ctypes.c_char_p * len(values))(*values)
    with _context(device):
        function = _function(device, cubin, name, shared)
        driver("cuLaunchKernelEx", config, function, ctypes.addressof(addresses), 0)


@functools.cache
def _early_start() -> object:
    """The attribute of what CUDA calls a programmatic dependent launch."""
    attribute, names = library("driver").CUlaunchAttribute(), library("driver").CUlaunchAttributeID
    attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@functools.cache
def _primary_context(device: int) -> object:
    return driver("cuDevicePrimaryCtxRetain", driver("cuDeviceGet", device))


@contextlib.contextmanager
def _context(device: int) -> Iterator[None]:
    """torch's context on a device, which need not be this thread's current one."""
    driver("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        library("driver").cuCtxPopCurrent()


@functools.cache
def _module(device: int, cubin: bytes) -> object:
    return driver("cuModuleLoadData", cubin)


@functools.cache
def _function(device: int, cubin: bytes, name: str, shared: int) -> object:
    function = driver("cuModuleGetFunction", _module(device, cubin), name.encode())
    limit = library("driver").CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared > driver("cuFuncGetAttribute", limit, function):
        driver("cuFuncSetAttribute", function, limit, shared)
    return function
