"""In a worker: times what is launched, and the most that a device can do."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from statistics import median
from typing import NamedTuple

import torch

from oracle.core.formats import torch_dtype
from oracle.runtimes.frameworks import Torch

SAMPLES, FEWEST_SAMPLES = 15, 5
SAMPLE_SECONDS, SLOW_SECONDS = 0.005, 0.05
PATIENCE_SECONDS = 2.0


class Chain(NamedTuple):
    """`run` starts `calls` calls, and `wait` takes what it returned and sees them end."""

    run: Callable[[], object]
    wait: Callable[[object], object]
    calls: int
    method: str = ""


def sample(
    chain: Chain, guard: Callable[[], AbstractContextManager[None]] = nullcontext
) -> list[float]:
    """Seconds for one call, by the host's clock: each from several chains back to back."""

    def seconds(repeats: int) -> float:
        with guard():
            start = time.perf_counter()
            for _ in range(repeats):
                returned = chain.run()
            chain.wait(returned)
            return time.perf_counter() - start

    seconds(1)  # to warm up
    alone, repeats = seconds(1), 1
    if alone < SLOW_SECONDS:
        alone = median(seconds(1) for _ in range(FEWEST_SAMPLES))
        repeats = 1 + math.ceil(SAMPLE_SECONDS / alone)
    deadline = time.monotonic() + PATIENCE_SECONDS
    totals: list[float] = []
    while len(totals) < (SAMPLES if time.monotonic() < deadline else FEWEST_SAMPLES):
        totals.append(seconds(repeats))
    ends = _start_and_end(alone, repeats, totals) if chain.calls > 1 and repeats > 1 else 0
    return [(total - ends) / repeats / chain.calls for total in totals]


def _start_and_end(alone: float, repeats: int, totals: list[float]) -> float:
    """What it takes to start the first chain and to notice the end of the last: in JAX, a tenth of
    a sample. It is the same for one chain as for several, which gives it away."""
    return min(max((repeats * alone - median(totals)) / (repeats - 1), 0), min(totals) / 4)


def ceilings(device: str, dtype: str) -> tuple[float, float] | None:
    """GB/s of a large copy, bytes read and written, and TFLOP/s of a large product: the best."""
    framework = Torch(device)
    if framework.missing():  # the kernel's framework has a device that torch lacks
        return None
    place, on_cpu = framework.memory_device, device == "cpu"

    def best(run: Callable[[], object]) -> float:
        return min(sample(Chain(run, lambda _: framework.synchronize(), 1)))

    def teraflops(dtype: str) -> float:
        size = 384 if on_cpu else 8192
        a, b, c = torch.randn(3, size, size, device=place, dtype=torch_dtype(dtype))
        return 2 * size**3 / best(lambda: torch.mm(a, b, out=c)) / 1e12

    source, target = torch.randn(2, 2**23 if on_cpu else 2**27, device=place)
    gigabytes = 2 * source.nbytes / best(lambda: target.copy_(source)) / 1e9
    if on_cpu:  # most have no 16-bit arithmetic, and their kernels widen
        return gigabytes, max(map(teraflops, {dtype, "float32"}))
    # A kernel may multiply float32 as tf32, which tensor cores do at half the rate of float16.
    return gigabytes, teraflops("float16") / 2 if dtype == "float32" else teraflops(dtype)
