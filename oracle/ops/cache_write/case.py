"""The recipe of one cache write, and the tensors that it builds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.formats import saturate
from oracle.core.paged.case import MAX_SEQUENCES, PagedCase
from oracle.core.paged.placement import Placement, place, positions
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.ops.cache_write.probes import PROBES, paint


@dataclass(frozen=True, kw_only=True)
class WriteCase(PagedCase):
    """Each sequence's new tokens are written. A padding row precedes each token in `padding`."""

    probe: str = "positions"
    padding: tuple[int, ...] = ()
    scattered: bool = False  # the tokens come in any order

    @property
    def rows(self) -> int:
        return sum(self.query_lens) + len(self.padding)

    def validate(self) -> None:
        super().validate()
        choose("probe", self.probe, PROBES)
        require(min(self.past_lens) >= 0, "a sequence has more new tokens than tokens")
        require(min(self.padding, default=0) >= 0, "padding names a negative token")
        require_range("the number of padding rows", len(self.padding), 0, MAX_SEQUENCES)


@dataclass(frozen=True)
class Write:
    """Row t of `key` and `value` goes to `slots[t]`. `old` is what the `old_slots` hold already."""

    case: WriteCase
    key: Tensor
    value: Tensor
    slots: Tensor
    sequence: Tensor
    position: Tensor
    placement: Placement
    old_slots: Tensor
    old: Tensor  # K and V, of which V uses its first lanes


def build(case: WriteCase) -> Write:
    stream, placement = Stream(case.seed), place(case)
    sequence, position = positions(case.past_lens, case.seq_lens)
    slots = placement.slots(case.past_lens, case.seq_lens)

    count = len(slots)
    order = stream.permutation(count) if case.scattered else torch.arange(count)
    padding = torch.tensor(sorted(case.padding), dtype=torch.int64).clamp(max=count)
    real = torch.ones(case.rows, dtype=torch.bool)
    real[padding + torch.arange(len(padding))] = False
    indices = torch.full((3, case.rows), -1)
    indices[:, real] = torch.stack([slots, sequence, position])[:, order]

    shape = (case.rows, case.kv_heads, case.head_size)
    key, value = (
        paint(case.probe, Stream(case.seed, name), (*shape[:2], lanes), case, stored)
        for name, lanes, stored in zip(
            ("key", "value"), (case.head_size, case.v_lanes), case.formats, strict=True
        )
    )
    recent = [max(past - case.page_size - 1, 0) for past in case.past_lens]
    old_slots = placement.slots(recent, case.past_lens)
    old = saturate(8 * stream.normal(2, len(old_slots), *shape[1:]), case.formats[0].value_dtype)
    return Write(case, key, value, indices[0], indices[1], indices[2], placement, old_slots, old)


def slices(write: Write) -> Tensor:
    """The TPU's form, [3, slices]: the slot, row and length of each sequence's run in a page."""
    rows = torch.nonzero(write.slots >= 0)[:, 0]
    slots, sequence = write.slots[rows], write.sequence[rows]
    begins = (slots % write.case.page_size == 0) | (sequence != sequence.roll(1))
    begins[:1] = True
    first = torch.nonzero(begins)[:, 0]
    return torch.stack([slots[first], rows[first], first.diff(append=torch.tensor([len(rows)]))])


def padded_slices(write: Write, counted: bool) -> Tensor:
    """Padding is zero or, if the kernel gets a count, a stale slice that must be ignored."""
    case = write.case
    padding = torch.zeros(3, len(case.seq_lens) % 4 + 1, dtype=torch.int64)
    if counted and case.rows:
        padding[0], padding[2] = write.old_slots[0] if len(write.old_slots) else 0, 1
    return torch.cat([slices(write), padding], 1).int()
