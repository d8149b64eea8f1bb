"""A benchmark as plain text."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from oracle.report.timings import FASTEST_PEER, Benchmark, Shape, Timing

_STATUS = {"wrong": "WRONG", "refused": "REFUSED", "not_timed": "NOT TIMED"}


def shape_text(shape: Shape, out: Path, python: str | None = None) -> str:
    """A row for each time, and a line for each reason to have none."""
    amounts = {"MB": shape.bytes / 1e6, "GFLOP": shape.flops / 1e9}
    cost = ", ".join(f"{amount:,.4g} {unit}" for unit, amount in amounts.items() if amount)
    facts = "; ".join(filter(None, (shape.description, cost)))
    lines = [f"{shape.work}  {shape.model}  {shape.size}  ({facts})"]
    timed = [timing for timing in shape.timings if timing.status == "timed"]
    columns = _columns(list(dict.fromkeys(timing.peer for timing in timed if timing.peer)))
    several = len({timing.device for timing in timed}) > 1
    rows = [
        [
            f"{timing.label} {columns[timing.peer]}" if timing.peer else timing.label,
            *(f"{timing.microseconds:,.1f}", f"{timing.spread:.1%}"),
            f"{timing.ceiling_share:.0%} of {timing.limit}" if timing.limit else "",
            *(_ratio(timing.speed_over.get(peer)) for peer in columns),
            (timing.method or "").partition(",")[0] + f", {timing.device}" * several,
        ]
        for timing in timed
    ]
    head = ["kernel", "microseconds", "spread", "ceiling", *_over(columns), "timed as"]
    lines += _table([head, *rows]) if rows else []
    alike: dict[tuple, list[Timing]] = {}
    for timing in (each for each in shape.timings if each.status != "timed"):
        if _of_refusing_peer(timing):
            continue
        alike.setdefault((timing.status, timing.reason, timing.case_file), []).append(timing)
    return "\n".join([*lines, *(_untimed(each, out, python) for each in alike.values())])


def summary_text(benchmark: Benchmark) -> str:
    lines = []
    for group in dict.fromkeys((m.work, m.model) for m in benchmark.means if m.shapes > 1):
        means = [mean for mean in benchmark.means if (mean.work, mean.model) == group]
        rows = [[m.kernel, m.peer, str(m.shapes), _ratio(m.speed_over)] for m in means]
        if len({mean.peer for mean in means}) == 2:  # the one peer is the fastest
            rows = [row for row in rows if row[1] != FASTEST_PEER]
        lines += ["{}  {}  geometric means".format(*group)]
        lines += [*_table([["kernel", "peer", "shapes", "speed over it"], *rows], left=2), ""]
    for each in benchmark.ceilings:
        products = (f"{rate:,.4g} TFLOP/s in {dtype}" for dtype, rate in each.teraflops.items())
        rates = ", ".join([f"{each.gigabytes_per_second:,.4g} GB/s", *products])
        lines.append(f"Ceilings of {each.device}: {rates}")
    if benchmark.left_out:
        kernels = ", ".join(f"{kernel} ({op})" for kernel, op in benchmark.left_out.items())
        lines.append(f"Left out, as no shape is theirs: {kernels}")
    lines += _refusing_peers(benchmark)
    lines += [f"ERROR  {label}: {reason}" for label, reason in benchmark.not_loaded.items()]
    statuses = [timing.status for shape in benchmark.shapes for timing in shape.timings]
    counts = [f"{statuses.count(s)} {s.replace('_', ' ')}" for s in _STATUS if s in statuses]
    counts += ["interrupted"] * benchmark.interrupted
    tally = ", ".join([f"{statuses.count('timed')} timed", *counts])
    return "\n".join([*lines, f"{tally}, in {benchmark.seconds:.1f} s"])


def _of_refusing_peer(timing: Timing) -> bool:
    return bool(timing.peer) and timing.status == "refused"


def _refusing_peers(benchmark: Benchmark) -> Iterator[str]:
    """One line for each peer, however many shapes its kernels refused."""
    timings = [x for shape in benchmark.shapes for x in shape.timings if _of_refusing_peer(x)]
    for peer in dict.fromkeys(each.peer for each in timings):
        own = [each for each in timings if each.peer == peer]
        counts = Counter(each.name for each in own)
        kernels = (f"{name} on {n} shape{'s' * (n > 1)}" for name, n in counts.items())
        first, *others = dict.fromkeys(each.reason for each in own)
        more = " (bench.json has the other reasons)" * bool(others)
        yield f"REFUSED  {peer} ({', '.join(kernels)}): {first}{more}"


def _columns(peers: Sequence[str]) -> dict[str, str]:
    """A short mark for each peer."""
    marks = {peer: f"[{number}]" for number, peer in enumerate(peers, 1)}
    return marks | ({FASTEST_PEER: "fastest"} if len(marks) > 1 else {})


def _over(columns: dict[str, str]) -> list[str]:
    return [f"over {mark}" for mark in columns.values()]


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"


def _table(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The first columns are set to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "".join(
            f"  {cell:{'<' if index < left else '>'}{width}}"
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def _untimed(alike: Sequence[Timing], out: Path, python: str | None) -> str:
    timing, labels = alike[0], ", ".join(dict.fromkeys(each.label for each in alike))
    lines = [f"{_STATUS[timing.status]}  {labels}: {timing.reason}"]
    if timing.case_file:
        there = ["--python", python] if python else []
        replay = shlex.join(["oracle", "replay", str(out / timing.case_file), *there])
        check = shlex.join(["oracle", "check", "--target", timing.label, *there])
        lines += [f"  Replay: {replay}", f"  For its smallest case and the cause: {check}"]
    return textwrap.indent("\n".join(lines), "  ")
