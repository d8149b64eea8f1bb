"""What a check under `--model` covered of each kind of layer. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class LayerCoverage:
    """One kind of layer, and the kernels that passed on its sizes."""

    layer: str
    kernels: list[str] = field(default_factory=list)
