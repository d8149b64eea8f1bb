"""Compile `.cu` files with NVRTC, and launch their kernels on torch tensors.

    axpy = Kernel("axpy.cu", "axpy")
    axpy(x, y, 2.0, len(x), grid=(len(x) + 255) // 256, block=256)

No CUDA toolkit is needed. On CPU tensors a kernel is compiled for `CHIPS`, and not run.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib
import json
import numbers
import os
import re
import struct
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.declare import UsageError, unknown
from oracle.runtimes import compiled
from oracle.runtimes.releases import cache_folder

__all__ = ["CHIPS", "Binary", "CompileError", "Kernel", "build", "version"]

CHIPS = ("sm_80", "sm_90")

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--generate-line-info")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param[^,]*?\.([busf])(\d+)\b[^,\[]*(?:\[(\d+)\])?")

Parameter = tuple[bool, int]  # whether it is a float, and its bytes
Extent = int | Sequence[int]


class CompileError(RuntimeError):
    """The source does not compile. The message has the first error, and then the whole log."""


class Binary(NamedTuple):
    """A compiled file: its machine code, and the parameters of each of its kernels."""

    cubin: bytes
    kernels: Mapping[str, Sequence[Parameter]]


class Kernel:
    """An `extern "C" __global__` function in a file. `options` are NVRTC's, such as `-Ifolder`."""

    def __init__(self, file: str | os.PathLike[str], name: str, options: Sequence[str] = ()):
        self.file, self.name, self.options = Path(file).absolute(), name, tuple(options)
        if not self.file.is_file():
            raise UsageError(f"there is no file {self.file}; check the path")
        version()

    def __call__(
        self,
        *arguments: Any,
        grid: Extent,
        block: Extent,
        shared: int = 0,
        defines: Mapping[str, object] | None = None,
        early: bool = False,
    ) -> None:
        """Launch on torch's current stream, with `shared` bytes of dynamic shared memory.

        A tensor is passed as its address, and None as a null pointer. A number takes the type of
        its parameter. A tuple is a struct, in which integers have 64 bits and floats 32.
        `defines` are macros: each set of them is compiled once. From sm_90 on, `early` lets the
        kernel start before the one ahead has finished; it must then run `griddepcontrol.wait`.
        """
        options = (*self.options, *(_macro(*each) for each in (defines or {}).items()))
        device = _device_of(arguments)
        if device is None:
            self._only_compile(arguments, options)
            return
        chip = _chip(device)
        values = self._packed(arguments, build(self.file, chip, options))
        grid, block = ((each,) if isinstance(each, int) else each for each in (grid, block))
        if all(grid):
            with _context(device):
                function = _function(self.file, self.name, options, device, shared)
                early = early and torch.cuda.get_device_capability(device) >= (9, 0)
                _launch(function, values, _configuration(device, grid, block, shared, early))

    def _only_compile(self, arguments: Sequence[Any], options: tuple[str, ...]) -> None:
        compiled.launch_skipped()
        for chip in CHIPS:
            self._packed(arguments, build(self.file, chip, options))
            compiled.for_chip(chip)
        if "ORACLE_WORKER" not in os.environ:  # whose report says so
            warnings.warn(f"{self.name} got no CUDA tensor: compiled, and not run", stacklevel=3)

    def _packed(self, arguments: Sequence[Any], binary: Binary) -> list[bytes]:
        if self.name not in binary.kernels:
            complaint = unknown("kernel", self.name, binary.kernels)
            raise UsageError(f'{self.file.name}: {complaint}. Is it declared extern "C"?')
        parameters = binary.kernels[self.name]
        if len(arguments) != len(parameters):
            raise UsageError(f"{self.name} takes {len(parameters)} arguments, not {len(arguments)}")
        values = []
        for number, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True), 1):
            try:
                values.append(_as_parameter(argument, *parameter))
            except (TypeError, OverflowError) as error:
                raise UsageError(f"argument {number} of {self.name}: {error}") from None
        return values


@functools.cache
def version() -> tuple[int, int]:
    """NVRTC's version. Without NVRTC, a usage error says how to get it."""
    try:
        return tuple(_nvrtc("nvrtcVersion"))
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}). Install the extra"
            " kernel-oracle[cuda], or run: pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from None


@functools.cache
def build(file: Path, chip: str, options: tuple[str, ...] = ()) -> Binary:
    """Compile a file, unless `ORACLE_CACHE` holds it for the same source, headers and options."""
    folders = [Path(each[2:]) for each in options if each.startswith("-I")]
    sources = _with_headers(file, folders, {})
    key = hashlib.sha256(repr((version(), chip, _OPTIONS, options, sources)).encode()).hexdigest()
    saved = cache_folder() / "nvrtc" / key
    with contextlib.suppress(OSError, ValueError):
        kernels, cubin = saved.read_bytes().split(b"\n", 1)
        return Binary(cubin, json.loads(kernels))
    binary = _compile(file, sources[file], [f"--gpu-architecture={chip}", *_OPTIONS, *options])
    with contextlib.suppress(OSError):  # the cache only saves time
        saved.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=saved.parent, delete=False) as partial:
            partial.write(json.dumps(binary.kernels).encode() + b"\n" + binary.cubin)
        Path(partial.name).replace(saved)
    return binary


def _with_headers(file: Path, folders: list[Path], found: dict[Path, bytes]) -> dict[Path, bytes]:
    """The text of a file and of all that it includes, except CUDA's own headers."""
    found[file] = file.read_bytes()
    for name in _INCLUDE.findall(found[file]):
        for folder in (file.parent, *folders):
            header = (folder / os.fsdecode(name)).resolve()
            if header not in found and header.is_file():
                _with_headers(header, folders, found)
    return found


def _compile(file: Path, source: bytes, options: list[str]) -> Binary:
    options = [*options, *(f"-I{folder}" for folder in (file.parent, *_cuda_headers()))]
    program = _nvrtc("nvrtcCreateProgram", source, os.fsencode(file), 0, [], [])

    def fetch(what: str) -> bytes:
        buffer = bytearray(_nvrtc(f"nvrtcGet{what}Size", program))
        _nvrtc(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        _nvrtc("nvrtcCompileProgram", program, len(options), list(map(os.fsencode, options)))
        entries = _ENTRY.findall(fetch("PTX").decode(errors="replace"))
        return Binary(fetch("CUBIN"), {name: _parameters(text) for name, text in entries})
    except RuntimeError as error:
        log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
        first = next((line for line in log.splitlines() if "error" in line), error)
        raise CompileError(f"{first}\nNVRTC's log, with {' '.join(options)}:\n{log}") from None
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


@functools.cache
def _cuda_headers() -> list[Path]:
    """Where `cuda_bf16.h` and its like are, if pip or a toolkit has installed them."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [Path(each) for each in map(find_nvidia_header_directory, ("cudart", "cccl")) if each]


def _macro(name: str, value: object) -> str:
    return f"-D{name}={int(value) if isinstance(value, bool) else value}"


def _parameters(ptx: str) -> list[Parameter]:
    found = _PARAMETER.findall(ptx)
    return [(kind == "f", int(bits) // 8 * int(count or 1)) for kind, bits, count in found]


def _as_parameter(value: Any, is_float: bool, size: int) -> bytes:
    if isinstance(value, numbers.Integral) and not is_float:
        if not -(256**size) // 2 <= int(value) < 256**size:
            raise OverflowError(f"{value} does not fit in {size} bytes")
        return int(value).to_bytes(size, "little", signed=value < 0)
    if isinstance(value, numbers.Real):
        if not is_float:
            raise TypeError(f"{value} is a float, and the parameter is not")
        return struct.pack("d" if size == 8 else "f", value)
    packed, _ = _as_member(value)
    if len(packed) != size:
        raise TypeError(f"it has {len(packed)} bytes, and the parameter {size}")
    return packed


def _as_member(value: Any) -> tuple[bytes, int]:
    """The bytes of a value as C lays it out in a struct, and its alignment."""
    if value is None or isinstance(value, Tensor):
        return struct.pack("P", 0 if value is None else value.data_ptr()), 8
    if isinstance(value, numbers.Integral):
        return int(value).to_bytes(8, "little", signed=True), 8
    if isinstance(value, numbers.Real):
        return struct.pack("f", value), 4
    if not isinstance(value, tuple):
        raise TypeError(f"a {type(value).__name__} is no tensor, number, tuple or None")
    packed, widest = b"", 1
    for member, alignment in map(_as_member, value):
        packed += bytes(-len(packed) % alignment) + member
        widest = max(widest, alignment)
    return packed + bytes(-len(packed) % widest), widest


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _tensors(argument)
        elif isinstance(argument, Tensor):
            yield argument


def _device_of(arguments: Sequence[Any]) -> int | None:
    """The GPU of the tensors, which can also reach pinned host memory. None if they have none."""
    tensors = list(_tensors(arguments))
    if not any(tensor.is_cuda for tensor in tensors):
        return None
    devices = {x.device for x in tensors if x.is_cuda or (x.numel() and not x.is_pinned())}
    if len(devices) > 1:
        places = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"the tensors are on {places}; move them to one GPU, or to pinned memory")
    return devices.pop().index


@functools.cache
def _chip(device: int) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


@functools.cache
def _primary_context(device: int) -> Any:
    return _driver("cuDevicePrimaryCtxRetain", _driver("cuDeviceGet", device))


@contextlib.contextmanager
def _context(device: int) -> Iterator[None]:
    """torch's context on a device, which need not be this thread's current one."""
    _driver("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        _bindings("driver").cuCtxPopCurrent()


@functools.cache
def _module(file: Path, options: tuple[str, ...], device: int) -> Any:
    return _driver("cuModuleLoadData", build(file, _chip(device), options).cubin)


@functools.cache
def _function(file: Path, name: str, options: tuple[str, ...], device: int, shared: int) -> Any:
    function = _driver("cuModuleGetFunction", _module(file, options, device), name.encode())
    names = _bindings("driver").CUfunction_attribute
    limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if shared > _driver("cuFuncGetAttribute", limit, function):
        _driver("cuFuncSetAttribute", function, limit, shared)
    return function


def _configuration(
    device: int, grid: Sequence[int], block: Sequence[int], shared: int, early: bool
) -> Any:
    driver = _bindings("driver")
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*block, 1, 1)[:3]
    config.sharedMemBytes = shared
    config.hStream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
    if early:
        overlap = driver.CUlaunchAttribute()
        overlap.id = (
            driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        overlap.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [overlap], 1
    return config


def _launch(function: Any, values: Sequence[bytes], config: Any) -> None:
    addresses = (ctypes.c_char_p * len(values))(*values)
    _driver("cuLaunchKernelEx", config, function, ctypes.addressof(addresses), 0)


@functools.cache
def _bindings(library: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{library}")


def _call(library: str, name: str, *arguments: Any) -> Any:
    """The result, or the results, of a function that also returns a status."""
    status, *results = getattr(_bindings(library), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


_nvrtc = functools.partial(_call, "nvrtc")
_driver = functools.partial(_call, "driver")
