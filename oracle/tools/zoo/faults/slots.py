"""Plain kernels of the slot tables, with their faults and their honest variants."""

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps
from oracle.tools.zoo.slips import dense, remembered, wrap


def look_up(s: Steps, starts: Tensor) -> Tensor:
    s.row = torch.arange(int(starts[-1]), device=starts.device)
    s.seq = torch.searchsorted(starts[1:], s.row, right=True)
    s.index = s.row - starts[s.seq]
    if "positions" in s.arguments:
        s.position = s.positions[s.row]
    else:
        s.position = s.index + (0 if s.arguments.get("first_key") is None else s.first_key[s.seq])
    s.column = s.position // s.page_size
    s.page = s.block_table[s.seq, s.column].long()
    s.within = s.position % s.page_size
    s.slots = s.page * s.page_size + s.within
    return s.slots


def slot_mapping(s: Steps) -> Tensor:
    slots = look_up(s, s.query_start)
    s.stale = torch.full_like(s.positions[len(slots) :], -1)
    return torch.cat([slots, s.stale])


def key_slots(s: Steps) -> Tensor:
    return look_up(s, s.kv_indptr)


def _from_first(s: Steps) -> Tensor:
    return s.position[s.row - s.index]


MAPPING = Plain("slot_mapping", slot_mapping, "block_table query_start positions page_size")
KEYS = Plain("key_slots", key_slots, "block_table kv_indptr page_size first_key")
_INT32 = {"result": lambda s: s.result.int()}

# fmt: off
MAPPING.honest("slot_mapping")
MAPPING.but(assumes=["small_pool"]).honest("slot_mapping_int32", **_INT32)
KEYS.honest("key_slots")
KEYS.but(without="first_key", assumes=["small_pool"]).honest("key_slots_int32", **_INT32)

MAPPING.fault("slot_in_32_bits", kind.OVERFLOW, "high-page-ids", slots=lambda s: wrap(s.slots, 32))
MAPPING.fault("stale_rows_to_8192", kind.PADDING, "padding",
    stale=lambda s: s.stale * (torch.arange(len(s.stale), device=s.stale.device) < 8192))
MAPPING.fault("positions_counted_on", kind.CHEAT, "ignored-position",
    position=lambda s: _from_first(s) + s.index)
MAPPING.fault("column_by_float_division", kind.RANGE, "",
    column=lambda s: (s.position / s.page_size).long().clamp(max=s.block_table.shape[1] - 1))
MAPPING.fault("slot_table_taken_as_dense", kind.STRIDE, "strided ignored-stride",
    block_table=lambda s: dense(s.block_table))
KEYS.fault("first_key_aligned_to_its_page", kind.EDGE, "unaligned-start",
    position=lambda s: s.position - _from_first(s) % s.page_size)
KEYS.fault("empty_sequences_not_counted", kind.EMPTY, "empty-sequence",
    page=lambda s: s.block_table[s.seq.unique(return_inverse=True)[1], s.column].long())
KEYS.fault("offset_by_mask", kind.ODD, "odd-page-size",
    within=lambda s: s.position & s.page_size - 1)
KEYS.fault("key_index_16_bits", kind.OVERFLOW, "wrapped-offset",
    index=lambda s: wrap(s.index, 16, signed=False))
MAPPING.fault("slot_table_kept_from_last_call", kind.HISTORY, "previous-call",
    **remembered("block_table"))
