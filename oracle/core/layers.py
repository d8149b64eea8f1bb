"""What a check under `--model` covered of each kind of layer. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field

LEFT_OUT = "kernels that it has no use for"  # stands for the layer, with a kernel as the part


@dataclass
class LayerCoverage:
    """One part of a kind of layer: the kernels that passed on it, or else why none did."""

    layer: str
    kernels: list[str] = field(default_factory=list)
    part: str = ""
    reasons: list[str] = field(default_factory=list)
    mixes: bool = False  # the part is how the layer mixes tokens: attention or recurrence
    required: bool = False  # the run does not pass without it
    sizes: str = ""  # what the part needs, where the layer's title does not say it

    @property
    def missed(self) -> bool:
        return self.required and not self.kernels


def in_short(parts: list[LayerCoverage]) -> str:
    """The end of a run's last line. A kind counts once its attention or recurrence is covered."""
    kinds = {each.layer for each in parts if each.mixes}
    missed = {each.layer for each in parts if each.mixes and not each.kernels}
    if not kinds:
        return ""
    covered = f"{len(kinds) - len(missed)} of {len(kinds)}"
    return f"; kinds of layer covered: {covered}" + ", so NOT the whole model" * bool(missed)
