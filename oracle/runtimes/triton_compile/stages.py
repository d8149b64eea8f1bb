"""The stages of Triton's compiler, run only as far as they are needed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import math
import os
import pickle
import re
import resource
import signal
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import triton
from triton._C import libtriton
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.errors import OutOfResources

from oracle.declare import UsageError
from oracle.runtimes.compiled import Depth
from oracle.runtimes.stand_ins import H100

if TYPE_CHECKING:
    from triton.backends.nvidia.compiler import CUDAOptions

CHIP = "sm_90"
TARGET = GPUTarget("cuda", 90, 32)
_MAX_THREADS = 1024
_TILE = re.compile(r"tensor<((?:\d+x)+)(?:!tt\.ptr<)?[a-z]+(\d+)")
_STAGES = re.compile(r"tt\.num_stages = (\d+)")


class Specialisation(NamedTuple):
    """What Triton compiles once: a kernel with its argument types and constants, and options."""

    source: ASTSource
    options: CUDAOptions


@functools.cache
def backend() -> BaseBackend:
    try:
        return make_backend(TARGET)
    except RuntimeError as error:
        raise unusable(error) from error


def unusable(error: Exception) -> UsageError:
    return UsageError(
        f"Triton {triton.__version__} cannot compile for {CHIP} here ({type(error).__name__}:"
        f" {str(error).strip()[-200:]}). The kernel is not at fault. Run on a GPU, or install"
        " Triton's own build: pip install --force-reinstall triton"
    )


def compile_to(depth: Depth, launch: Specialisation) -> bool:
    """Raise what Triton would, with what its passes printed as a note. True if the back end ran."""
    source, options = launch
    if depth != "whole" and not options.debug:  # these checks are dropped later, and slow to make
        options = dataclasses.replace(options, sanitize_overflow=False)
    stages: dict[str, Callable[..., libtriton.ir.module]] = {}
    backend().add_stages(stages, options, source.language)
    metadata = {"target": TARGET, **vars(options)}

    def back_end() -> None:
        triton.knobs.compilation.disable_line_info = True  # ptxas cannot read every file's name
        lowered = stages.pop("ttgir")(module, metadata)
        if depth != "whole":
            _require(_shared_memory(lowered, options), H100.shared_memory, "shared memory")
            return
        for name, stage in stages.items():
            lowered = stage(lowered, metadata)
            if name == "llir":
                _require(metadata["shared"], H100.shared_memory, "shared memory")

    with _diagnostics(), triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        helpers = backend().get_codegen_implementation(options), backend().get_module_map()
        module = source.make_ir(TARGET, options, *helpers, _context())
        if depth == "front end":
            return False
        _require(options.num_warps * TARGET.warp_size, _MAX_THREADS, "threads")
        module = stages.pop("ttir")(module, metadata)
        if depth != "whole" and tile_bytes(str(module), options.num_stages) <= H100.shared_memory:
            return False
        _in_a_child(back_end)
        return True


def tile_bytes(ttir: str, num_stages: int) -> int:
    """A generous estimate of a kernel's shared memory, which decides whether to ask the compiler.

    Each load in a loop may get a buffer for every stage, and each operand of a dot one more. A
    change of layout may take a whole tile.
    """
    num_stages = max([num_stages, *map(int, _STAGES.findall(ttir))])
    buffers, loop = 0, math.inf  # the indent of the outermost loop that is open
    for line in ttir.splitlines():
        indent = len(line) - len(line.lstrip())
        if indent <= loop:
            loop = indent if " scf.for " in line or " scf.while " in line else math.inf
        if " tt.dot" in line:
            buffers += sum(map(_bytes, _TILE.findall(line)[:-1]))
        elif " tt.descriptor_" in line or (" tt.load " in line and indent > loop):
            buffers += sum(map(_bytes, _TILE.findall(line)[-1:])) * num_stages
    return max([buffers, *map(_bytes, set(_TILE.findall(ttir)))])


def _bytes(tile: tuple[str, str]) -> int:
    """Of a tile's elements or, if they are pointers, of what they point to."""
    shape, bits = tile
    return math.prod(map(int, shape.split("x")[:-1])) * int(bits) // 8


def _shared_memory(module: libtriton.ir.module, options: CUDAOptions) -> int:
    """The first passes of the lowering to LLVM, up to the one that lays out shared memory."""
    from triton.backends.nvidia.compiler import get_ptx_version_from_options

    manager = libtriton.ir.pass_manager(module.context)
    libtriton.passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    libtriton.passes.convert.add_scf_to_cf(manager)
    libtriton.nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(
        manager, TARGET.arch, get_ptx_version_from_options(options, TARGET.arch)
    )
    manager.run(module, "shared memory")
    return module.get_int_attr("ttg.shared")


def _require(needed: int, limit: int, what: str) -> None:
    if needed > limit:
        raise OutOfResources(needed, limit, what)


@functools.cache
def _context() -> libtriton.ir.context:
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend().load_dialects(context)
    return context


@contextlib.contextmanager
def _diagnostics() -> Iterator[None]:
    """MLIR and LLVM print their errors, and Triton then raises one that says nothing."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                yield
        except Exception as error:
            log.seek(0)
            error.add_note(log.read(4000))
            raise
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _in_a_child(work: Callable[[], None]) -> None:
    """The back end may abort, and needs more memory than a kernel is allowed."""
    with tempfile.TemporaryFile() as raised:
        if not (child := os.fork()):
            try:
                _, most = resource.getrlimit(resource.RLIMIT_DATA)
                resource.setrlimit(resource.RLIMIT_DATA, (most, most))
                work()
                os._exit(0)
            except Exception as error:
                pickle.dump(error, raised)
                raised.flush()
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == -signal.SIGKILL:
            raise MemoryError("Triton's compiler was killed")
        if raised.tell():
            raised.seek(0)
            raise pickle.load(raised)
        if status:
            raise RuntimeError(f"the compiler crashed with status {status}")
