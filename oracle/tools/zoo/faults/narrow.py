"""Faults that random cases meet only by luck: a plan kept by shape, a band of lengths, a threshold.

The numbers of a band are text, so steering cannot read them, as with a kernel that comes compiled.
"""

from typing import Any

import torch
from torch import Tensor

from oracle.tools.zoo import attention, caches, rows
from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.slips import changed, shapes

fault = attention.ATTENTION.fault
_PLANS: dict[str, Any] = {}


def within(count: int, band: str) -> bool:
    least, most = map(int, band.split("-"))
    return least <= count <= most


def planned_strides(name: str, *also_by: str) -> dict[str, Any]:
    """A hook that reads an argument with the strides that it first had at these shapes."""

    def read(s: Steps) -> Tensor:
        given = s.arguments[name]
        key = f"{name} {shapes(s)} {[s.arguments[each].stride() for each in also_by]}"
        strides = _PLANS.setdefault(key, given.stride())
        fits = max(strides) <= max(given.stride())
        return given.as_strided(given.shape, strides) if fits else torch.zeros_like(given)

    return {name: read}


def planned_dtype(name: str) -> dict[str, Any]:
    """A hook that reads an argument in the dtype that it first had at these shapes and widths."""

    def read(s: Steps) -> Tensor:
        given = s.arguments[name]
        key = f"{name} {[(shape, dtype.itemsize) for shape, dtype in shapes(s)]}"
        return given.view(_PLANS.setdefault(key, given.dtype)).to(given.dtype)

    return {name: read}


def loses_last_key(s: Steps) -> Tensor:
    return s.visible & (s.j < s.length - 1)


# fmt: off
fault("q_strides_planned_once", kind.HISTORY, "previous-call", **planned_strides("q"))
fault("plan_keyed_by_strides_of_q_and_k", kind.HISTORY, "previous-call",
    **planned_strides("v_cache", "q", "k_cache"))
fault("plan_keyed_by_width_of_dtype", kind.HISTORY, "previous-call", **planned_dtype("q"))
caches.WRITE.fault("value_strides_planned_once", kind.HISTORY, "previous-call",
    when=lambda s: len(s.slots) > 8, **planned_strides("value"))
rows.MERGE.fault("merge_strides_planned_once", kind.HISTORY, "previous-call",
    when=lambda s: len(s.out_a) > 8, **planned_strides("out_b"))

fault("half_group_6_band_of_keys", kind.EDGE, "missed-key", 57, visible=loses_last_key,
    when=lambda s: s.q.dtype == torch.float16 and s.q.shape[1] == 6 * s.k_cache.shape[2]
    and within(s.length, "57-60"))
fault("bfloat16_group_8_band_of_queries", kind.EDGE, "missed-key", 25, visible=loses_last_key,
    when=lambda s: s.q.dtype == torch.bfloat16 and s.q.shape[1] == 8 * s.k_cache.shape[2]
    and within(s.count, "25-30"))
fault("half_group_16_band_in_decode", kind.EDGE, "missed-key", 113, visible=loses_last_key,
    when=lambda s: s.q.dtype == torch.float16 and s.q.shape[1] == 16 * s.k_cache.shape[2]
    and s.count == 1 and within(s.length, "113-120"))
fault("bfloat16_group_5_band_of_longest", kind.EDGE, "missed-key", 41, visible=loses_last_key,
    when=lambda s: s.q.dtype == torch.bfloat16 and s.q.shape[1] == 5 * s.k_cache.shape[2]
    and within(int(s.seq_lens.max()), "41-60"))
rows.NORM.fault("half_group_4_band_of_tokens", kind.EDGE, "unwritten-output", 37,
    when=lambda s: s.q.dtype == torch.float16 and s.q.shape[1] == 4 * s.k.shape[1]
    and within(len(s.q), "37-46"), y=lambda s: changed(s.y, -1, s.given[-1]))
rows.RMS.fault("bfloat16_band_of_rows", kind.EDGE, "unwritten-output", 106,
    when=lambda s: s.given.dtype == torch.bfloat16 and within(len(s.given), "106-109"),
    y=lambda s: changed(s.y, -1))

fault("neither_path_takes_6000_keys", kind.EDGE, "missed-key", 6000, visible=loses_last_key,
    when=lambda s: s.length == 6000)
fault("lone_query_past_tiles_of_88", kind.EDGE, "missed-key", 89, visible=loses_last_key,
    when=lambda s: s.count > 1 and s.count % 88 == 1)
fault("group_3_band_past_200_keys", kind.EDGE, "missed-key", 201, visible=loses_last_key,
    when=lambda s: s.q.dtype == torch.float16 and s.q.shape[1] == 3 * s.k_cache.shape[2]
    and 200 < s.length < 204)
rows.RMS.fault("neither_path_takes_rows_of_5000", kind.EDGE, "unwritten-output", 1,
    when=lambda s: s.width == 5000, y=lambda s: changed(s.y, (..., -1)))
caches.WRITE.fault("token_past_grid_of_1500", kind.EDGE, "unwritten-output", 1501,
    when=lambda s: len(s.slots) == 1501, token=lambda s: s.token[s.token < 1500])
