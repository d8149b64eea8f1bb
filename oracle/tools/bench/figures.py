"""From samples to medians, shares of a ceiling, ratios and their means."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence

from oracle.report.timings import FASTEST_PEER, Ceilings, Mean, Shape, Timing


def record(timing: Timing, samples: Sequence[float], method: str) -> None:
    """`samples` are seconds."""
    timing.samples = [rounded(1e6 * each) for each in samples]
    low, middle, high = statistics.quantiles(timing.samples, method="inclusive")
    timing.status, timing.reason, timing.method = "timed", None, method
    timing.microseconds, timing.spread = rounded(middle), rounded((high - low) / middle)


def compare(shape: Shape, ceilings: Sequence[Ceilings]) -> None:
    """Set each time against its device's ceilings, and each target's against each peer's best."""
    timed = [(timing, timing.microseconds) for timing in shape.timings if timing.microseconds]
    peers: dict[str, float] = {}
    for timing, time in timed:
        if timing.peer:
            peers[timing.peer] = min(time, peers.get(timing.peer, time))
    if peers:
        peers[FASTEST_PEER] = min(peers.values())
    for timing, time in timed:
        if not timing.peer:
            timing.speed_over = {label: rounded(theirs / time) for label, theirs in peers.items()}
        for most in ceilings:
            if most.device != timing.device or shape.case["dtype"] not in most.teraflops:
                continue
            moving = shape.bytes / most.gigabytes_per_second / 1e3
            computing = shape.flops / most.teraflops[shape.case["dtype"]] / 1e6
            timing.limit = "flops" if computing > moving else "bandwidth"
            timing.ceiling_share = rounded(max(moving, computing) / time)


def means(shapes: Sequence[Shape]) -> list[Mean]:
    ratios: defaultdict[tuple[str, str, str, str], list[float]] = defaultdict(list)
    for shape in shapes:
        for timing in shape.timings:
            for peer, ratio in timing.speed_over.items():
                ratios[shape.work, shape.model, timing.label, peer].append(ratio)
    return [
        Mean(*key, rounded(statistics.geometric_mean(each)), len(each))
        for key, each in ratios.items()
    ]


def rounded(value: float) -> float:
    return float(f"{value:.5g}")
