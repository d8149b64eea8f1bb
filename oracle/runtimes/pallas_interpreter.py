"""Put Pallas calls into the interpreter that suits them. Importing this imports no JAX."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

from oracle.runtimes.pallas_checks import DETECT_RACES

TPU = "jax.experimental.pallas.tpu"

_suspended = ContextVar("suspended", default=False)
_listeners: list[Callable[[], None]] = []


def adopt(pallas: ModuleType, interpret: bool, on_launch: Callable[[], None]) -> None:
    """Wrap the functions of `pallas` that build a kernel call."""
    _listeners.append(on_launch)
    for name in ("pallas_call", "kernel", "core_map"):
        if hasattr(pallas, name):
            setattr(pallas, name, _interpreting(getattr(pallas, name), interpret, on_launch))


def reset() -> None:
    """Clear what a failed kernel left in the TPU interpreter, where it would fail the next one."""
    if clear := getattr(sys.modules.get(TPU), "reset_tpu_interpret_mode_state", None):
        clear()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Calls that are built inside are left as they are, to be compiled for a chip."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """A launch in Pallas's plain interpreter, for a runtime that cannot call back into Python.

    That interpreter checks nothing, and takes no copy whose size is a run-time value.
    """
    for on_launch in _listeners:
        on_launch()
    with suspended(), import_module(TPU).force_tpu_interpret_mode(True):
        yield


def is_plain() -> bool:
    return _forced() is True


def _interpreting(
    build: Callable[..., Callable[..., object]], interpret: bool, on_launch: Callable[[], None]
) -> Callable[..., object]:
    import jax

    @functools.wraps(build)
    def build_call(*args: object, **options: Any) -> Callable[..., object]:
        mode = _forced() or options.get("interpret")
        if interpret and not mode:
            for_tpu = any(map(_is_for_tpu, jax.tree.leaves((args, options))))
            mode = import_module(TPU).InterpretParams() if for_tpu else True
        if not mode or _suspended.get():
            return build(*args, **options)
        if hasattr(mode, "dma_execution_mode"):  # the TPU's interpreter
            mode = dataclasses.replace(mode, detect_races=DETECT_RACES)
        with _unforced():
            call = build(*args, **options | {"interpret": mode})

        def announced(*operands: object, **keywords: object) -> object:
            on_launch()
            if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(operands)):
                jax.debug.callback(on_launch)  # under jit, later calls do not come through here
            with _unforced():
                return call(*operands, **keywords)

        return announced

    return build_call


def _is_for_tpu(part: object) -> bool:
    """Whether a part of a call (its body, a spec, its parameters) uses something of the TPU's."""
    while isinstance(part, functools.partial):
        part = part.func
    if inspect.isfunction(part):
        used = (part.__globals__.get(name) for name in part.__code__.co_names)
        return TPU in sys.modules and any(each is sys.modules[TPU] for each in used)
    kinds = type(part), type(getattr(part, "memory_space", None))
    return any(kind.__module__.startswith("jax._src.pallas.mosaic.") for kind in kinds)


def _forced() -> Any:
    """The parameters of the `force_tpu_interpret_mode` that the caller is in, if any."""
    config = sys.modules["jax._src.config"]
    setting = getattr(config, "pallas_tpu_interpret_mode_context_manager", None)
    return setting and setting.value


def _unforced() -> contextlib.AbstractContextManager[None]:
    """Lets a call's own parameters count, which are the forced ones with the race check on."""
    return (
        sys.modules[TPU].force_tpu_interpret_mode(None) if _forced() else contextlib.nullcontext()
    )
