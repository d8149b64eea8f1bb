"""Run Triton and Pallas kernels without an accelerator. This module imports neither."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from oracle.declare import Unsupported, UsageError
from oracle.runtimes import autotune, bounds, pallas_checks, pallas_interpreter
from oracle.runtimes.bounds import OutOfBounds
from oracle.runtimes.faults import Fault
from oracle.runtimes.hooks import after_import
from oracle.runtimes.stand_ins import device
from oracle.runtimes.stand_ins.device import needs_gpu

if TYPE_CHECKING:
    import torch

__all__ = ["Fault", "OutOfBounds", "needs_gpu", "on_a_gpu", "prepare", "watch"]

TRITON_TESTED = ("3.6.0", "3.9.0")

# Workers share a device, and a check contacts nobody.
_ALWAYS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_INTERPRETED = {"TRITON_INTERPRET": "1", "JAX_PLATFORMS": "cpu"}


def on_a_gpu(*sizes: object) -> list[object]:
    """These sizes for a declaration, or none where Triton is interpreted and they take too long."""
    return [] if os.environ.get("TRITON_INTERPRET") == "1" else list(sizes)


def prepare(interpret: bool, on_launch: Callable[[], None]) -> None:
    """Set up a fresh process, before its target is loaded.

    With `interpret`, Triton and Pallas kernels run in their interpreters and, if there is no GPU,
    questions about the device are answered for an H100. `on_launch` is called for every
    interpreted launch, also where the target switched an interpreter on by itself.
    """
    os.environ.update(_ALWAYS | (_INTERPRETED if interpret else {}))
    if interpret:
        after_import("torch", device.answer_for_torch)
        after_import("triton", device.answer_for_triton)
    after_import("triton.runtime.autotuner", lambda module: autotune.adopt(module, interpret))
    after_import("triton.runtime.interpreter", lambda module: _adopt_triton(module, on_launch))
    after_import(
        "jax.experimental.pallas",
        lambda module: pallas_interpreter.adopt(module, interpret, on_launch),
    )


@contextlib.contextmanager
def watch(buffers: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Raise `OutOfBounds` if an interpreted Triton kernel is about to leave these tensors.

    The mapping is read at each launch, so it may grow. Tensors that the adapter made by itself
    are allowed too, where they are arguments of the launch. Raise `Fault` for what Pallas's TPU
    interpreter finds or Triton's compiler rejects, and `Unsupported` for what needs a GPU.
    """
    pallas_interpreter.reset()
    token = bounds.watched.set(buffers)
    try:
        with pallas_checks.checked():
            yield
    except Exception as error:
        if isinstance(fault := vars(error).get("fault"), Fault):
            raise fault from error
        if not isinstance(error, Fault | OutOfBounds | Unsupported) and (hint := needs_gpu(error)):
            raise Unsupported(hint) from error
        raise
    finally:
        bounds.watched.reset(token)


def _adopt_triton(interpreter: ModuleType, on_launch: Callable[[], None]) -> None:
    """Send interpreted kernels through the repaired interpreter.

    Triton is still being imported here, so the repair waits for the target's first kernel. It
    happens where that is defined, which makes a failure an error of loading and not a finding.
    """
    from triton.runtime.jit import JITFunction

    parsed = functools.cache(ast.parse)  # Triton parses a function for each call that it compiles

    class InterpretedFunction(JITFunction):
        """Unlike the class that it replaces, this is a kernel to the compiler too."""

        def __init__(self, fn: Callable[..., object], **options: object) -> None:
            super().__init__(fn, **options)
            if not str(fn.__module__).startswith(("triton.", "torch.")):
                _repaired_launch()

        def parse(self) -> ast.Module:
            return parsed(self.src)

        @property
        def cache_key(self) -> str:
            try:
                return super().cache_key
            except Exception:
                self.hash = None  # Triton leaves a placeholder, with which a second try passes
                raise

        def run(
            self, *args: object, grid: object, warmup: bool = False, **kwargs: object
        ) -> object:
            launch = _repaired_launch()
            on_launch()
            for hook in self.pre_run_hooks:
                hook(*args, **kwargs)
            if checked := bounds.watched.get() is not None:
                from oracle.runtimes import triton_compile

                triton_compile.check(self, args, kwargs)
            if not warmup:
                launch(self.fn, grid, args, kwargs, compiles=checked)
            return device.Absent("the compiled kernel")

    vars(interpreter)["InterpretedFunction"] = InterpretedFunction


@functools.cache
def _repaired_launch() -> Callable[..., None]:
    try:
        from oracle.runtimes.triton_repair import launch, selftest

        launch.repair()
        selftest.run()
    except Exception as error:
        raise _refusal(error) from error
    return launch.launch


def _refusal(error: Exception) -> UsageError:
    version = getattr(sys.modules["triton"], "__version__", "(unknown version)")
    return UsageError(
        f"the interpreter of Triton {version} could not be repaired, so its results cannot be"
        f" trusted ({type(error).__name__}: {error}). The kernel is not at fault. Run on a GPU, or"
        f" install a tested version: pip install ml_dtypes triton=={TRITON_TESTED[-1]}"
        f" (tested: {', '.join(TRITON_TESTED)})"
    )
