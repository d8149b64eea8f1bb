"""Sets of indices, and factors, in words."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

_MOST_RUNS = 4


def runs(indices: Sequence[int]) -> str:
    """Rising indices as "0..14, 17"."""
    present = set(indices)
    firsts = [i for i in indices if i - 1 not in present]
    lasts = [i for i in indices if i + 1 not in present]
    parts = [f"{a}..{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    if len(parts) > _MOST_RUNS:
        parts[_MOST_RUNS - 1 : -1] = ["..."]
    return ", ".join(parts)


def numbered(noun: str, chosen: Tensor) -> str:
    """Where a boolean vector is true, as "key 3", "keys 0..14" or "no key"."""
    indices = chosen.nonzero()[:, 0].tolist()
    return f"{noun}{'s' * (len(indices) > 1)} {runs(indices)}" if indices else f"no {noun}"


def extent(name: str, chosen: Tensor) -> str:
    """The indices that occur on each axis of a boolean tensor, as "out[3, :, 64..79]"."""
    axes = [
        chosen.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(chosen.shape)
    ]
    parts = [":" if each.all() else runs(each.nonzero()[:, 0].tolist()) for each in axes]
    return f"{name}[{', '.join(f'({part})' if ',' in part else part for part in parts)}]"


def times(factor: float) -> str:
    """As "1.25 times". A factor near 1 gets the digits that tell it from 1."""
    shown = (f"{factor:.{digits}g}" for digits in range(3, 18))
    return f"{next((each for each in shown if each != '1'), '1')} times"
