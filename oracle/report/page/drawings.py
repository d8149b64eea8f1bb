"""The geometry of a finding's pictures. `finding.html.jinja` draws it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from oracle.core import figures, typed
from oracle.core.figures import Errors, Keys, Lanes, Page, Picture, Stray

WIDTH, LEFT, TOP, BOTTOM = 400, 58, 22, 128  # of a plot, in its own units
# The classes of a slot's two marks: whether it should be seen, and whether it is.
SLOTS = {
    figures.NO_KEY: ("empty", "empty"),
    figures.MASKED: ("masked", "masked"),
    figures.SEEN: ("key", "key"),
    figures.TWICE: ("key", "twice"),
    figures.EXTRA: ("masked", "extra"),
    figures.MISSED: ("key", "missed"),
}
SLOT_WORDS = {
    figures.SEEN: "attended",
    figures.MISSED: "missed",
    figures.EXTRA: "wrongly attended",
    figures.TWICE: "counted more than once",
    figures.MASKED: "masked",
    figures.NO_KEY: "no key",
}
_LEVELS = (0.5, 1, 4, 32)
LEVEL_WORDS = (*(f"≤{level}" for level in _LEVELS), "more")


class Block(NamedTuple):
    x: float
    y: float
    level: int
    value: str
    place: str


class Heat(NamedTuple):
    errors: Errors
    blocks: list[Block]
    width: float  # of a block
    height: float


class Lane(NamedTuple):
    x: float
    y: float | None  # None for NaN or an infinity
    band: tuple[float, float] | None  # its top and its height
    wrong: bool
    words: str


class Profile(NamedTuple):
    source: Lanes
    lanes: list[Lane]
    step: float
    low: str
    high: str


@dataclass(frozen=True)
class Drawing:
    keys: Keys | None = None
    heat: Heat | None = None
    profile: Profile | None = None
    stray: Stray | None = None
    damage: str | None = None


def drawing(stored: dict[str, Any] | None) -> Drawing:
    """A picture that makes no sense costs the finding nothing else."""
    try:
        picture = typed.structure(Picture, stored or {}, "picture")
        if picture.keys and not all(set(page.cells) <= set(SLOTS) for page in picture.keys.pages):
            raise ValueError("a slot has an unknown state")
        heat = _heat(picture.errors) if picture.errors else None
        profile = _profile(picture.lanes) if picture.lanes else None
    except (ValueError, ArithmeticError, LookupError) as error:
        return Drawing(damage=str(error))
    return Drawing(picture.keys, heat, profile, picture.stray)


def keys_of(keys: Keys, page: Page) -> str:
    if page.first is None:
        return "not its own"
    last = min(page.first + keys.page_size, keys.keys) - 1
    return f"keys {page.first:,}..{last:,}" if last > page.first else f"key {last:,}"


def stray_x(stray: Stray) -> int:
    """The buffer lies from 60 to 340. Outside it, the distance is not to scale."""
    if 0 <= stray.offset < stray.size:
        return 60 + 280 * stray.offset // stray.size
    return 30 if stray.offset < 0 else 370


def _heat(errors: Errors) -> Heat:
    rows = [list(map(float, row.split())) for row in errors.rows]
    width = min((WIDTH - LEFT) // len(rows[0]), 56)
    height = max(min((BOTTOM - TOP) // len(rows), 36), 9)
    blocks = [
        Block(
            LEFT + width * column,
            TOP + height * row,
            sum(share > level for level in _LEVELS),
            _share(share, errors.exact),
            f"{_span(errors, 0, row)}, {_span(errors, 1, column)}",
        )
        for row, shares in enumerate(rows)
        for column, share in enumerate(shares)
    ]
    return Heat(errors, blocks, width, height)


def _share(share: float, exact: bool) -> str:
    if exact:
        return "wrong" if share else "right"
    if not math.isfinite(share):
        return "∞"
    return f"{share:.2f}" if share < 10 else f"{share:.0f}" if share < 1e4 else f"{share:.0e}"


def _span(errors: Errors, axis: int, block: int) -> str:
    first = block * errors.steps[axis]
    last = min(first + errors.steps[axis], errors.shape[axis]) - 1
    return f"{errors.axes[axis]} {first}" + (f"..{last}" if last > first else "")


def _profile(source: Lanes) -> Profile:
    got, expected = ([float(x) for x in each.split()] for each in (source.got, source.expected))
    bounds = [float(each) for each in source.bound.split()] or [0.0] * len(got)
    edges = [(x - bound, x + bound) for x, bound in zip(expected, bounds, strict=True)]
    shown = [x for x in (*got, *expected, *(x for edge in edges for x in edge)) if abs(x) < 1e300]
    low, high = min(shown, default=0), max(shown, default=0)
    step = min((WIDTH - LEFT) / len(got), 40)

    def y(value: float) -> float:
        share = (value - low) / (high - low) if high > low else 0.5
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    lanes = []
    for index, (value, right, (least, most)) in enumerate(zip(got, expected, edges, strict=True)):
        drawable = abs(least) + abs(most) < 1e300
        height = max(y(least) - y(most), 2) if drawable else 0
        margin = f" ± {bounds[index]:.2g}" if source.bound else ""
        lanes.append(
            Lane(
                round(LEFT + step * (index + 0.5), 1),
                y(value) if abs(value) < 1e300 else None,
                (round(y(right) - height / 2, 1), round(height, 1)) if drawable else None,
                not (repr(value) == repr(right) or (bool(source.bound) and least <= value <= most)),
                f"{source.first + index}: {value:.6g}, expected {right:.6g}{margin}",
            )
        )
    ends = (f"{0 if abs(end) < (high - low) / 1e4 else end:.3g}" for end in (low, high))
    return Profile(source, lanes, round(step, 2), *ends)
