"""The table that ends a check under `--model`."""

from __future__ import annotations

from oracle.core.results import Report


def layers_text(report: Report) -> str:
    return "\n".join(
        f"{each.layer}: {', '.join(each.kernels) or 'no kernel covered it'}"
        for each in report.layers
    )
