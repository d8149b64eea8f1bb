"""`sparse_attention`: paged attention under a selection of keys for each query."""

from __future__ import annotations

from dataclasses import dataclass

from oracle.core.case import require
from oracle.ops.attention.case import MASKS, AttentionCase
from oracle.ops.attention.masks.mask import Mask
from oracle.ops.attention.masks.selection import Selection
from oracle.ops.attention.masks.spans import Row
from oracle.ops.attention.op import PagedAttention, without
from oracle.spec.definition import op

_UNSELECTED = [
    x for mask in MASKS if mask.name in Selection.excludes for x in mask.argument_names()
]


@dataclass(frozen=True, kw_only=True)
class SparseCase(AttentionCase):
    topk: int = 1
    sparser: bool = False
    holes: bool = False
    unsorted: bool = False

    def masks_with(self, spans: Row) -> list[Mask]:
        rows = self.topk, self.sparser, self.holes, self.unsorted
        selection = Selection(*rows, later_keys=not self.causal, own_key=bool(self.window))
        return [*super().masks_with(spans), selection]


@op
class SparseAttention(PagedAttention[SparseCase]):
    name = "sparse_attention"
    case_type = SparseCase
    features = without(PagedAttention.features, _UNSELECTED)
    arguments = (*without(PagedAttention.arguments, _UNSELECTED), Selection.name)
    token_views = {**PagedAttention.token_views, Selection.name: ("fused", "spaced")}  # noqa: RUF012

    def validate(self) -> None:
        super().validate()
        require(self.kernel.names(Selection.name), f"it must take {Selection.name}")

    def facts(self) -> tuple[str, ...]:
        return (*super().facts(), "topk")
