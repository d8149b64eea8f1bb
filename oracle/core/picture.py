"""A failure as a few kilobytes that `oracle report` can draw, whatever the size of the case."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from oracle.core.buffer import span
from oracle.core.caller import Caller
from oracle.core.compare import Comparison, shares
from oracle.core.explain import Spent
from oracle.core.figures import Errors, Lanes, Picture, Stray
from oracle.core.op import Op
from oracle.core.violation import Violation
from oracle.declare import Unsupported

_MOST_ROWS, _MOST_COLUMNS, _MOST_LANES = 16, 32, 64


def picture(op: Op, violation: Violation, caller: Caller | None) -> dict[str, Any] | None:
    """None if the call left no values to draw. Without a caller, the kernel is not called."""
    evidence = violation.evidence
    if "offset" in evidence:
        size = span(evidence["tensor"].shape, evidence["tensor"].stride())
        return asdict(Picture(stray=Stray(evidence["buffer"], size, evidence["offset"])))
    if "comparison" not in evidence or not evidence["index"]:
        return None
    name, comparison, keys = evidence["result"], evidence["comparison"], None
    if caller and "inputs" in evidence:
        with contextlib.suppress(Spent, Unsupported, MemoryError):
            keys = op.keys_seen(violation, caller)
    results = op.results(evidence["inputs"]) if "inputs" in evidence else ()
    axes = next((result.axes for result in results if result.name == name), ())
    errors = _errors(name, comparison, evidence["wrong"], axes)
    return asdict(Picture(keys, errors, _lanes(name, comparison, evidence["index"])))


def _errors(
    name: str, comparison: Comparison, wrong: Tensor, names: Sequence[str]
) -> Errors | None:
    if wrong.dim() < 2:
        return None
    got, expected, bound = comparison
    if bound is None:
        share = torch.where(wrong, math.inf, 0.0)
    else:  # an element that is not judged may be far out, and is not wrong
        share = shares(got, expected, bound)
        share[(share > 1) & ~wrong] = 0
    grid = share.reshape(*share.shape[:2], -1).amax(2)
    steps = [-(-len(grid) // _MOST_ROWS), -(-grid.shape[1] // _MOST_COLUMNS)]
    blocks = torch.nn.functional.max_pool2d(grid[None], steps, ceil_mode=True)[0]
    axes = ["token", "head"] if wrong.dim() > 2 or name == "lse" else ["row", "column"]
    if len(names) == wrong.dim():
        axes = list(names[:2])
    rows = [_words(row, 3) for row in blocks]
    return Errors(name, axes, list(grid.shape), steps, bound is None, rows)


def _lanes(name: str, comparison: Comparison, worst: tuple[int, ...]) -> Lanes:
    got, expected, bound = comparison
    *row, lane = worst
    first = max(0, min(lane - _MOST_LANES // 2, got.shape[-1] - _MOST_LANES))
    at: tuple[int | slice, ...] = (*row, slice(first, first + _MOST_LANES))
    return Lanes(
        f"{name}[{', '.join([*map(str, row), ':'])}]",
        first,
        _words(got[at], 9),
        _words(expected[at], 9),
        "" if bound is None else _words(bound.expand(got.shape)[at], 3),
    )


def _words(values: Tensor, digits: int) -> str:
    return " ".join(f"{value:.{digits}g}" for value in values.double().tolist())
