"""Compile `.cu` files with NVRTC, and launch their kernels on torch tensors.

    axpy = Kernel("axpy.cu", "axpy")
    axpy(x, y, 2.0, len(x), grid=(len(x) + 255) // 256, block=256)

No CUDA toolkit is needed. On CPU tensors a kernel is compiled for `CHIPS`, or for the chip that
its options name, and not run.
"""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from oracle.declare import UsageError, unknown
from oracle.runtimes import compiled
from oracle.runtimes.nvrtc.arguments import as_parameter, device_of
from oracle.runtimes.nvrtc.compiler import Binary, CompileError, build, named_chip, version
from oracle.runtimes.nvrtc.device import chip_of, launch

__all__ = ["CHIPS", "Binary", "CompileError", "Kernel", "build", "version"]

CHIPS = ("sm_80", "sm_90")

Extent = int | Sequence[int]


class Kernel:
    """An `extern "C" __global__` function in a file. `options` are NVRTC's, such as `-Ifolder`."""

    def __init__(self, file: str | os.PathLike[str], name: str, options: Sequence[str] = ()):
        self.file, self.name, self.options = Path(file).absolute(), name, tuple(options)
        if not self.file.is_file():
            raise UsageError(f"there is no file {self.file}; check the path")
        self._build = functools.cache(functools.partial(build, self.file))
        version()

    def __call__(
        self,
        *arguments: object,
        grid: Extent,
        block: Extent,
        shared: int = 0,
        defines: Mapping[str, object] | None = None,
        early: bool = False,
    ) -> None:
        """Launch on torch's current stream, with `shared` bytes of dynamic shared memory.

        A tensor is passed as its address, and None as a null pointer. A number takes the type of
        its parameter. A tuple is a struct, in which integers have 64 bits and floats 32.
        `defines` are macros: each set of them is compiled once. From Hopper on, an `early` kernel
        may start while the one before it runs, and waits for that with `griddepcontrol.wait`.
        """
        options = (*self.options, *(_macro(*each) for each in (defines or {}).items()))
        device = device_of(arguments)
        if device is None:
            self._only_compile(arguments, options)
            return
        binary = self._build(chip_of(device), options)
        values = self._packed(arguments, binary)
        grid, block = (each if isinstance(each, Sequence) else (each,) for each in (grid, block))
        if all(grid):
            launch(device, binary.cubin, self.name, values, grid, block, shared, early)

    def _only_compile(self, arguments: Sequence[object], options: tuple[str, ...]) -> None:
        compiled.launch_skipped()
        for chip in [named] if (named := named_chip(options)) else CHIPS:
            self._packed(arguments, self._build(chip, options))
            compiled.for_chip(chip)
        if "ORACLE_WORKER" not in os.environ:  # whose report says so
            warnings.warn(f"{self.name} got no CUDA tensor: compiled, and not run", stacklevel=3)

    def _packed(self, arguments: Sequence[object], binary: Binary) -> list[bytes]:
        if self.name not in binary.kernels:
            complaint = unknown("kernel", self.name, binary.kernels)
            raise UsageError(f'{self.file.name}: {complaint}. Is it declared extern "C"?')
        parameters = binary.kernels[self.name]
        if len(arguments) != len(parameters):
            raise UsageError(f"{self.name} takes {len(parameters)} arguments, not {len(arguments)}")
        values = []
        for number, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True), 1):
            try:
                values.append(as_parameter(argument, *parameter))
            except (TypeError, OverflowError) as error:
                raise UsageError(f"argument {number} of {self.name}: {error}") from None
        return values


def _macro(name: str, value: object) -> str:
    return f"-D{name}={int(value) if isinstance(value, bool) else value}"
