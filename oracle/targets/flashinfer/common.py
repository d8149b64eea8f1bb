"""What all of FlashInfer's adapters share: the release, and what is a refusal."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import torch

from oracle.declare import Unsupported
from oracle.runtimes import releases

os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")  # it would fetch compiled kernels
release = releases.load("flashinfer")

WORKSPACE = 2**29  # bytes, which "must be initialized to 0 for its first use"
HEAD_SIZES = [64, 128, 256, 512]  # DISPATCH_HEAD_DIM
GPU: dict[str, Any] = {"device": "cuda"}


@functools.cache
def api(name: str, module: str) -> Any:
    """Importing FlashInfer takes seconds, so that waits for the first call."""
    return release.entry(name, f"flashinfer.{module}")


def needs_hopper(what: str) -> None:
    if torch.cuda.get_device_capability()[0] != 9:
        raise Unsupported(f"{what} needs compute capability 9.0")


def needs_cute_dsl() -> None:
    if not importlib.util.find_spec("cutlass"):
        raise Unsupported("it needs the package nvidia-cutlass-dsl")


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """The errors by which it declines a call."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # MLA's planner looks for batches whose causal tiles would lose a key, among others.
        if type(error).__name__ == "_BackendPlanUnsupportedError":
            raise Unsupported(f"its planner says: {str(error).partition(':')[0]}") from error
        if type(error).__name__ == "MissingJITCacheError":
            raise Unsupported("it is not built, and FLASHINFER_DISABLE_JIT is set") from error
        if "Buffer overflow when allocating" in str(error):
            raise Unsupported(f"it asks for a workspace of over {WORKSPACE >> 20} MiB") from error
        raise
