"""A write as the TPU's list of slices."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.ops.cache_write.case import Write


def slices(write: Write) -> Tensor:
    """[3, slices]: the slot, the row and the length of each sequence's run within a page."""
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
