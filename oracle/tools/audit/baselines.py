"""The two usual ways to test a kernel, run on the zoo for comparison.

Both compare its results with those of the plain kernel in float32, at each point of a fixed grid.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle.declare import declaration
from oracle.tools.audit.grids import Arguments, grid, has_grid
from oracle.tools.zoo import ENTRIES

FIXED, RELATIVE = BASELINES = ("atol 0.015", "3 x PyTorch")
_CACHES = ("k_cache", "v_cache", "kv_cache")
_WRITTEN = {
    "cache_write": _CACHES,
    "write_attention": _CACHES,
    "copy_pages": ("target",),
    "qk_norm": ("q", "k"),
    "rope": ("q", "k"),
    "rope_write": ("q", "k", *_CACHES),
}


def failed(_service: object, name: str, device: str) -> list[str] | None:
    """The baselines that this kernel fails, or None if it has no grid.

    It runs in a worker, since a kernel may crash.
    """
    entry = ENTRIES[name]
    kernel = declaration(entry.declared())
    assert kernel
    if not has_grid(kernel):
        return None
    exact = entry.plain.function({})
    plain = entry.plain.function({"real": _own_dtype, "partition_size": 2**30})
    written = ("out", "lse", *_WRITTEN.get(kernel.op, ()))
    found: set[str] = set()
    torch.manual_seed(0)
    for arguments in grid(kernel):
        expected, got = _results(exact, arguments, written, device), None
        with contextlib.suppress(Exception):
            got = _results(kernel.function, arguments, written, device)
        if got is None or [each.shape for each in got] != [each.shape for each in expected]:
            return list(BASELINES)
        got = list(map(_forgive_ties, got, expected))
        if all((a == b).all() for a, b in zip(got, expected, strict=True)):
            continue
        if not all(map(within_tolerance, got, expected)):
            found.add(FIXED)
        if RELATIVE not in found:
            rough = _results(plain, arguments, written, device)
            if not all(map(within_three_times, got, expected, rough)):
                found.add(RELATIVE)
        if len(found) == len(BASELINES):
            break
    return [baseline for baseline in BASELINES if baseline in found]


def within_tolerance(got: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return bool((got == expected).all())
    return torch.allclose(got, expected, atol=0.015, rtol=0.01)


def within_three_times(got: Tensor, expected: Tensor, plain: Tensor) -> bool:
    """The largest error is at most three times that of plain PyTorch in the inputs' dtype."""
    return bool((got - expected).abs().max() <= 3 * (plain.double() - expected).abs().max() + 1e-5)


def _forgive_ties(got: Tensor, expected: Tensor) -> Tensor:
    """An int8 code may be off by one, since kernels break ties differently."""
    if expected.dtype != torch.int8:
        return got
    return expected.long().where((got.long() - expected).abs() <= 1, got)


def _own_dtype(s: Any) -> torch.dtype:
    tensors = (each for each in s.arguments.values() if isinstance(each, Tensor))
    return next(tensors).dtype


def _results(
    function: Callable[..., Any], arguments: Arguments, written: tuple[str, ...], device: str
) -> list[Tensor]:
    """What a call returns and what it fills in. Values are in float32."""
    given = {
        name: value.to(device, copy=name in written or name not in _CACHES)
        if isinstance(value, Tensor)
        else value
        for name, value in arguments.items()
    }
    returned = function(**given)
    found = [*returned] if isinstance(returned, tuple) else [returned]
    found += [given.get(name) for name in written]
    tensors = [torch.as_tensor(each) for each in found if each is not None]
    return [each.float() if each.is_floating_point() else each for each in tensors]
