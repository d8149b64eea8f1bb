"""The case of a norm that may have a residual, a gate and groups, and its values."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import torch_dtype
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.reference.norm import ACTIVATIONS
from oracle.spec.case import DefinedCase
from oracle.spec.signature import Value

# The first value of each is its default. Groups are drawn to suit the width, and not from here.
SCALARS = {"activation": ACTIVATIONS, "gate_first": (False, True), "group_size": (None, 128)}
_LARGE_GATES = torch.tensor([1.0, 1.0, 4.0, 16.0, 100.0])


@dataclass(frozen=True, kw_only=True)
class FusedCase(DefinedCase):
    eps: float = 1e-6
    activation: str = "silu"
    gate_first: bool = False
    group_size: int | None = None
    large_gates: bool = False  # some reach 450, and otherwise they stay below 9

    @property
    def scalars(self) -> dict[str, Value]:
        """Without those that are off, so that a plain norm is drawn and described as one."""
        off = {(name, values[0]) for name, values in SCALARS.items()}
        return dict(pair for pair in super().scalars.items() if pair not in off)

    @property
    def fused(self) -> bool:
        return bool(self.given or self.group_size)

    @property
    def has_whole_groups(self) -> bool:
        lanes = self.group_size
        return lanes is None or (lanes > 0 and self.sizes["width"] % lanes == 0)

    def validate(self) -> None:
        super().validate()
        choose("activation", self.activation, ACTIVATIONS)
        complaint = f"group_size {self.group_size} does not divide the width {self.sizes['width']}"
        require(self.has_whole_groups, complaint)


def fused_values(case: FusedCase, rows: int, width: int, random: Stream) -> dict[str, Tensor]:
    """Each group is drawn as a row is. What is normalised stays within the sizes drawn for x."""
    if not case.fused:
        return {}
    lanes = case.group_size or width

    def groups(name: str) -> Tensor:
        """A float32 residual has digits that the dtype would lose, and is as large as x."""
        x = case.rows_of(name, rows * width // lanes, lanes).view(rows, width).float()
        if name == "residual" and case.dtype_of(name) != case.dtype_of("x"):
            x *= 1 - Stream(case.seed, "digits").uniform(rows, width) / 64
        return x

    found = {"x": groups("x")}
    if "residual" in case.given:
        residual = groups("residual")
        too_large = (found["x"] + residual).abs() > 4.5 * 2.0 ** case.exponents[1]
        found["residual"] = torch.where(too_large, -residual, residual)
    if "gate" not in case.given:
        return found
    size = _LARGE_GATES[random.integers(len(_LARGE_GATES), rows, width)] if case.large_gates else 2
    gate = random.normal(rows, width) * size
    if case.gate_first and case.activation == "silu":  # |silu(g)| is at most max(g, 1)
        found = {name: x / gate.clamp(min=1) for name, x in found.items()}
    return found | {"gate": gate.to(torch_dtype(case.dtype))}
