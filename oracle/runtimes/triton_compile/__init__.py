"""Put an interpreted launch through Triton's compiler, for an H100 that is not here.

The interpreter runs Python that the compiler rejects, and knows no limit on shared memory. How far
a launch is compiled depends on that launch and on `compiled.depth` alone, never on earlier ones.
"""

import contextlib
import functools
import hashlib
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton._C import libtriton
from triton.runtime import JITFunction, jit

from oracle.declare import Unsupported
from oracle.runtimes import compiled
from oracle.runtimes.releases import cache_folder
from oracle.runtimes.triton_compile import faults, stages
from oracle.runtimes.triton_compile.stages import Specialisation

__all__ = ["check"]

_AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint"}
_errors: dict[tuple[str, str], Exception | None] = {}


class _Dependencies(jit.DependenciesFinder):
    """Triton's hash of a kernel leaves out the constants that it reads as `module.NAME`."""

    def record_reference(self, value: object, *where: object) -> None:
        if isinstance(value, tl.constexpr | tl.dtype | int | float | str | tuple):
            self.hasher.update(repr(value).encode())
        super().record_reference(value, *where)


jit.DependenciesFinder = _Dependencies


def check(kernel: JITFunction, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """Raise what this launch would raise on an H100, since a launcher may catch it and go on.

    An error of the compiler's has its finding in the attribute `fault`.
    """
    if foreign := sorted(_AMD_OPTIONS & kwargs.keys() - set(kernel.arg_names)):
        raise Unsupported(f"{foreign[0]} is an option of Triton for AMD: run on a GPU of AMD's")
    launch, depth = _specialised(kernel, args, kwargs), compiled.depth.get()
    try:
        keys = _digests(launch, depth)
    except Exception as error:  # Triton looks at a kernel's globals when it hashes it
        raise faults.explained(error, kernel) from None
    if keys not in _errors:
        _errors[keys] = _attempt(launch, depth, [cache_folder() / "triton" / key for key in keys])
    if failure := _errors[keys]:
        raise failure.with_traceback(None)
    if depth == "whole":
        compiled.for_chip(stages.CHIP)


def _specialised(
    kernel: JITFunction, args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Specialisation:
    """Triton's own binder decides on types, alignment, and which integers become constants."""
    given = {"debug": kernel.debug, **kwargs}
    arguments, kinds, others = _binder(kernel)(*args, **given)
    with warnings.catch_warnings(action="ignore"):  # about the defaults of later releases
        options, *source = kernel._pack_args(stages.backend(), given, arguments, kinds, others)
    return Specialisation(triton.compiler.ASTSource(kernel, *source), options)


def _binder(kernel: JITFunction) -> Callable[..., tuple[object, object, object]]:
    if "h100_binder" not in vars(kernel):
        parts = kernel.signature, kernel.params, stages.backend()
        kernel.h100_binder = jit.create_function_from_signature(*parts)
    return kernel.h100_binder


def _digests(launch: Specialisation, depth: compiled.Depth) -> tuple[str, str]:
    """Without and with the arguments' divisibility, which only the back end looks at."""
    source, options = launch
    plain = triton.compiler.ASTSource(source.fn, source.signature, source.constants)
    settings = sorted(libtriton.get_cache_invalidating_env_vars().items())
    facts = _compiler(), settings, plain.hash(), source.constants, options, depth
    digest = hashlib.sha256(repr(facts).encode())
    loose = digest.hexdigest()
    digest.update(repr(source.attrs).encode())
    return loose, digest.hexdigest()


@functools.cache
def _compiler() -> str:
    """Triton's build and this package. Triton's own key takes a second to compute."""
    library = Path(libtriton.__file__).stat()
    ours = hashlib.sha256(Path(stages.__file__).read_bytes()).hexdigest()
    return f"{triton.__version__} {library.st_size} {ours}"


def _attempt(
    launch: Specialisation, depth: compiled.Depth, receipts: list[Path]
) -> Exception | None:
    """Other workers, and later runs, learn from an empty file that this has compiled."""
    if any(each.exists() for each in receipts):
        return None
    with compiled.compiling():
        try:
            exact = stages.compile_to(depth, launch)
        except (MemoryError, Unsupported):
            raise
        except Exception as error:
            _require_compiler(depth)
            return faults.explained(error, launch.source.fn)
    with contextlib.suppress(OSError):
        receipts[0].parent.mkdir(parents=True, exist_ok=True)
        receipts[exact].touch()
    return None


def _total(x: tl.tensor) -> None:
    tl.store(x, max(tl.sum(tl.arange(0, 2)), tl.load(x)))


@functools.cache
def _require_compiler(depth: compiled.Depth) -> None:
    """No kernel is blamed by a compiler that fails on the simplest one."""
    control = JITFunction(_total)
    try:
        stages.compile_to(depth, _specialised(control, (torch.zeros(1, dtype=torch.int32),), {}))
    except Exception as error:
        raise stages.unusable(error) from error
