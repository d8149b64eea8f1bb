"""From a `.cu` file to machine code, which is kept on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from oracle.declare import Unsupported, UsageError
from oracle.runtimes.nvrtc.bindings import nvrtc
from oracle.runtimes.releases import cache_folder

_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--generate-line-info")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_CHIP = re.compile(r"(?:--gpu-architecture|-arch)[= ](sm_\d+)[af]?")
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param[^,]*?\.([busf])(\d+)\b[^,\[]*(?:\[(\d+)\])?")

Parameter = tuple[bool, int]  # whether it is a float, and its bytes


class CompileError(RuntimeError):
    """The source does not compile. The message has the first error, and then the whole log."""


class Binary(NamedTuple):
    """A compiled file: its machine code, and the parameters of each of its kernels."""

    cubin: bytes
    kernels: Mapping[str, Sequence[Parameter]]


@functools.cache
def version() -> tuple[int, int]:
    """NVRTC's version. Without NVRTC, a usage error says how to get it."""
    try:
        return tuple(nvrtc("nvrtcVersion"))
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}). Install the extra"
            " kernel-oracle[cuda], or run: pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from None


def named_chip(options: Sequence[str]) -> str | None:
    """The one chip that these options build for, if they name it."""
    return next((found[1] for each in options[::-1] if (found := _CHIP.fullmatch(each))), None)


def build(file: Path, chip: str, options: tuple[str, ...] = ()) -> Binary:
    """Compile a file, unless `ORACLE_CACHE` holds it for the same source, headers and options."""
    if (named := named_chip(options)) not in (None, chip):
        raise Unsupported(f"{file.name} is built for {named}, and not for {chip}")
    if not named:  # from Hopper on, the suffix allows a chip's own instructions, such as wgmma
        options = f"--gpu-architecture={chip}{'a' * (int(chip[3:]) >= 90)}", *options
    folders = [Path(each[2:]) for each in options if each.startswith("-I")]
    sources = _with_headers(file, folders, {})
    key = hashlib.sha256(repr((version(), chip, _OPTIONS, options, sources)).encode()).hexdigest()
    saved = cache_folder() / "nvrtc" / key
    with contextlib.suppress(OSError, ValueError):
        kernels, cubin = saved.read_bytes().split(b"\n", 1)
        return Binary(cubin, json.loads(kernels))
    binary = _compile(file, sources[file], [*_OPTIONS, *options])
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
    program = nvrtc("nvrtcCreateProgram", source, os.fsencode(file), 0, [], [])

    def fetch(what: str) -> bytes:
        buffer = bytearray(nvrtc(f"nvrtcGet{what}Size", program))
        nvrtc(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    try:
        nvrtc("nvrtcCompileProgram", program, len(options), list(map(os.fsencode, options)))
        entries = _ENTRY.findall(fetch("PTX").decode(errors="replace"))
        return Binary(fetch("CUBIN"), {name: _parameters(text) for name, text in entries})
    except RuntimeError as error:
        log = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
        first = next((line for line in log.splitlines() if "error" in line), error)
        raise CompileError(f"{first}\nNVRTC's log, with {' '.join(options)}:\n{log}") from None
    finally:
        nvrtc("nvrtcDestroyProgram", program)


@functools.cache
def _cuda_headers() -> list[Path]:
    """Where `cuda_bf16.h` and its like are, if pip or a toolkit has installed them."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [Path(each) for each in map(find_nvidia_header_directory, ("cudart", "cccl")) if each]


def _parameters(ptx: str) -> list[Parameter]:
    found = _PARAMETER.findall(ptx)
    return [(kind == "f", int(bits) // 8 * int(count or 1)) for kind, bits, count in found]
