"""A benchmark as panels of bars, each against the ceiling of its shape."""

from __future__ import annotations

from typing import NamedTuple

from oracle.report.timings import Benchmark, Shape

_COLOURS = 8


class Panel(NamedTuple):
    title: str
    shapes: list[Shape]
    colours: dict[str, int]  # by kernel
    full: float  # the share of the ceiling that fills a bar's track


def panels(benchmark: Benchmark) -> list[Panel]:
    """One for each piece of work on each model. A kernel keeps its colour within a work."""
    groups: dict[tuple[str, str], list[Shape]] = {}
    labels: dict[str, dict[str, int]] = {}
    for shape in benchmark.shapes:
        groups.setdefault((shape.work, shape.model), []).append(shape)
        seen = labels.setdefault(shape.work, {})
        for timing in shape.timings:
            seen.setdefault(timing.label, len(seen) % _COLOURS)
    found = []
    for (work, model), shapes in groups.items():
        timings = [timing for shape in shapes for timing in shape.timings]
        colours = {timing.label: labels[work][timing.label] for timing in timings}
        full = max([1, *(timing.ceiling_share or 0 for timing in timings)])
        found.append(Panel(f"{work}: {model}", shapes, colours, full))
    return found
