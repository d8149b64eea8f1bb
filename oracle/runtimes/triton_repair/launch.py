"""Apply the repairs, and run a kernel over its grid."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import NoReturn

import numpy as np
import torch
import triton.language as tl
from triton.runtime import JITFunction, interpreter
from triton.runtime.jit import KernelParam, mangle_type

from oracle.declare import Unsupported
from oracle.runtimes import bounds
from oracle.runtimes.triton_repair import libdevice, scaled, shortcuts, syntax
from oracle.runtimes.triton_repair.arithmetic import Arithmetic, Patches, handle, numpy_dtype
from oracle.runtimes.triton_repair.memory import Memory
from oracle.runtimes.triton_repair.reductions import Reductions, Scans

Grid = Sequence[int] | Callable[[Mapping[str, object]], Sequence[int]]

builder = interpreter.interpreter_builder
_ABSENT = object()
_BEYOND_REACH = ("create_inline_asm", "create_extern_elementwise")
_PYTHON_ERRORS = (AttributeError, NameError, NotImplementedError, TypeError, ValueError)
_ADDED = ("get_bf16", "bounds", "check", "create_dot_scaled")


@functools.cache
def repair() -> None:
    """Replace parts of the interpreter, for good. Compiled kernels use none of them."""
    # These keep parts of the language for the compiler, so a launch must not be the first to ask.
    importlib.import_module("triton.compiler.code_generator")
    mangle_type(0)
    _replace(interpreter, {"_get_np_dtype": numpy_dtype})
    _replace(interpreter.TensorHandle, {"__post_init__": lambda self: None})
    _replace(interpreter.InterpreterBuilder, {**_members(Arithmetic), **_members(Memory)})
    _replace(interpreter.InterpreterBuilder, {"create_dot_scaled": scaled.create_dot_scaled})
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")  # as on a GPU
    builder.options = dataclasses.replace(builder.options, allowed_dot_input_precisions=precisions)
    _replace(interpreter.ReduceOps, _members(Reductions))
    _replace(interpreter.ScanOps, _members(Scans))
    for name in _BEYOND_REACH:
        setattr(builder, name, functools.partial(_refuse, name))
    # The overflow checks triple the cost of integer arithmetic, and report only in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def launch(
    kernel: FunctionType,
    grid: Grid,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    compiles: bool = False,
) -> None:
    """Run `kernel[grid](*args, **kwargs)`, one program after another.

    If the kernel is known to be one that `compiles`, a Python error in it is the interpreter's.
    """
    signature, parameters = _parameters(kernel)
    call = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in parameters})
    call.apply_defaults()
    sizes = (*map(int, grid(call.arguments) if callable(grid) else grid), 1, 1)[:3]
    with _on_host(kernel, call.arguments) as arguments, _language(), np.errstate(all="ignore"):
        watched = bounds.watched.get()
        tensors = [(name, each) for name, value in arguments.items() for each in _tensors(value)]
        builder.bounds = None if watched is None else bounds.Bounds(watched, tensors, _locate)
        values = {name: _argument(value, parameters[name]) for name, value in arguments.items()}
        body = _rewritten(kernel)
        builder.set_grid_dim(*sizes)
        try:
            for index in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*index)
                body(**values)
        except _PYTHON_ERRORS as error:
            if not compiles:
                raise
            what = f"{type(error).__name__}: {str(error)[:100]}"
            raise Unsupported(
                f"Triton's interpreter cannot run it ({what}): run on a GPU"
            ) from error
        finally:
            builder.bounds = None


def _members(mixin: type) -> dict[str, object]:
    return {name: member for name, member in vars(mixin).items() if not name.startswith("__")}


def _replace(owner: object, members: Mapping[str, object]) -> None:
    for name, member in members.items():
        if name not in _ADDED:
            getattr(owner, name)  # a name that has moved must not go unnoticed
        setattr(owner, name, member)


def _refuse(name: str, *args: object, **kwargs: object) -> NoReturn:
    raise Unsupported(f"Triton's interpreter has no {name.removeprefix('create_')}: run on a GPU")


@functools.cache
def _parameters(function: FunctionType) -> tuple[inspect.Signature, dict[str, KernelParam]]:
    signature = inspect.signature(function)
    each = enumerate(signature.parameters.values())
    return signature, {p.name: KernelParam(index, p, False, False) for index, p in each}


def _argument(value: object, parameter: KernelParam, annotated: bool = True) -> object:
    """An argument with the type that the compiler gives it: a float is fp32, annotations count."""
    if parameter.is_constexpr or isinstance(value, tl.constexpr):
        return value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, tuple):
        items = [_argument(item, parameter, annotated=False) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if not isinstance(value, int | float):
        return interpreter._implicit_cvt(value)
    name = (annotated and parameter.annotation_type) or mangle_type(value)
    dtype = tl.str_to_ty(name, None)
    scalar = tl.tensor(handle(np.array([value]), dtype), dtype)
    if type(value) is int and value == 1 and not (annotated and parameter.annotation_type):
        scalar.is_constant = True  # Triton compiles a kernel of its own for an argument of 1
    return scalar


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    if not isinstance(value, torch.Tensor):
        value = getattr(value, "base", None)  # of a descriptor, or of a reinterpreted tensor
    return [value] if isinstance(value, torch.Tensor) else []


@contextlib.contextmanager
def _on_host(kernel: FunctionType, arguments: dict[str, object]) -> Iterator[dict[str, object]]:
    """CPU tensors as they are, untouched. Others are copied to the host and back."""
    if all(tensor.is_cpu for tensor in _tensors(tuple(arguments.values()))):
        yield arguments
        return
    executor = interpreter.GridExecutor(kernel, list(arguments), None)
    _, copies = executor._init_args_hst((), arguments)
    yield copies
    executor._restore_args_dev((), (), arguments, copies)


def _locate() -> traceback.FrameSummary:
    """The line of the kernel that is running, outside Triton's own library."""
    frame, line = next(
        (frame, line)
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if syntax.MARK in frame.f_globals
        and not frame.f_globals.get("__name__", "").startswith("triton.")
    )
    return traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)


@functools.cache
def _patches() -> tuple[Patches, dict[tuple[object, str], object]]:
    """The attributes of the language while a kernel is interpreted, and at other times.

    The stock interpreter works these out anew for every call of a jit function.
    """
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    during = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    during |= shortcuts.replacements(during) | libdevice.replacements() | syntax.replacements()
    during |= scaled.replacements()
    during[tl.tensor, "__index__"] = lambda self: int(self.handle.data.item())
    during[JITFunction, "__call__"] = lambda self, *args, **kw: _rewritten(self.fn)(*args, **kw)
    during[JITFunction, "__get__"] = lambda self, on, _: (
        self if on is None else MethodType(self, on)
    )
    return during, {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in during}


@contextlib.contextmanager
def _language() -> Iterator[None]:
    during, otherwise = _patches()
    for (owner, name), value in during.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for (owner, name), old in otherwise.items():
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)


@functools.cache
def _rewritten(function: FunctionType) -> Callable[..., object]:
    during, otherwise = _patches()
    # A module may hold its own names for parts of the language, as in `exp = tl.exp`.
    aliases = {id(old): during[key] for key, old in otherwise.items() if old is not _ABSENT}
    return syntax.rewrite(function, aliases)
