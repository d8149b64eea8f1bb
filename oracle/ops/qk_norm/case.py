"""The recipe of one QK norm, and the tensors that it builds."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, require_range
from oracle.core.formats import torch_dtype
from oracle.core.stream import Stream
from oracle.ops.rowwise import probes
from oracle.ops.rowwise.case import HeadsCase


@dataclass(frozen=True, kw_only=True)
class NormCase(HeadsCase):
    eps: float = 1e-6
    k_eps: float | None = None

    def validate(self) -> None:
        super().validate()
        elements = self.tokens * sum(self.heads) * self.head_size
        require_range("the size of q and k", elements, 0, MAX_ELEMENTS)
        require_range("eps", self.eps, 0, 1e6)
        require_range("k_eps", self.k_eps or 0, 0, 1e6)


@dataclass(frozen=True)
class Norm:
    case: NormCase
    q: Tensor
    k: Tensor
    q_weight: Tensor
    k_weight: Tensor


def build(case: NormCase) -> Norm:
    dtype, width = torch_dtype(case.dtype), case.head_size
    q, k = (
        probes.rows(
            Stream(case.seed, name), case.probe, case.exponents, dtype, case.tokens, n, width
        )
        for name, n in zip("qk", case.heads, strict=True)
    )
    stream = Stream(case.seed, "weights")
    return Norm(
        case, q, k, probes.weight(stream, dtype, width), probes.weight(stream, dtype, width)
    )
