"""The table that ends a check under `--model`."""

from __future__ import annotations

import itertools

from oracle.core.layers import LEFT_OUT, LayerCoverage
from oracle.core.results import Report
from oracle.report.text import printable


def layers_text(report: Report) -> str:
    """Each kind of layer, and for each of its parts the kernels that covered it."""
    if not report.layers:
        return ""
    lines = [f"Layers of {report.scope}"]
    width = max(len(each.part) for each in report.layers)
    for layer, parts in itertools.groupby(report.layers, lambda each: each.layer):
        lines.append(f"  {layer}")
        for each in parts:
            start = f"    {each.part:{width}}  {_verdict(each)} "
            rest = [", ".join(each.kernels)] if each.kernels else each.reasons
            if each.sizes:
                rest = [*rest, f"(needs {each.sizes})"]
            lines.append(start + f"\n{'':{len(start)}}".join(rest))
    return printable("\n".join(lines))


def _verdict(part: LayerCoverage) -> str:
    if part.kernels:
        return "covered by"
    if part.layer == LEFT_OUT:
        return "left out:"
    return "NOT COVERED:" if part.mixes else "not covered:"
