"""Lays a batch out as a kernel's arguments."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from oracle.core.formats import bits
from oracle.core.paged.forms import forms, int32, scalar, starts
from oracle.core.paged.pool import Pool, cache_garbage, garbage
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.case import PER_HEAD, AttentionCase
from oracle.ops.attention.masks.mask import Packing

_TABLE_TOKENS = 128  # a padded table covers a multiple of this


def fill(pool: Pool, batch: Batch, stops: list[int] | None = None) -> None:
    """Store each sequence's tokens, up to `stops`. What no query can see is garbage."""
    case, placement = batch.case, batch.placement
    zeros, stops = [0] * case.num_seqs, stops or list(case.seq_lens)
    firsts = case.forgotten if case.outside_window else zeros
    # Garbage goes in first, as another sequence may share these pages and see them.
    if case.outside_window and any(firsts):
        pool.store(placement.slots(zeros, firsts), *cache_garbage(case, case.outside_window))
    parts = [(x, slice(*ends)) for x, *ends in zip(batch.sequences, firsts, stops, strict=True)]
    k, v = joined([x.k[part] for x, part in parts]), joined([x.v[part] for x, part in parts])
    slots = placement.slots(firsts, stops)
    if case.outside_mask and batch.tables:
        seen = torch.cat([x.table.any(0)[part] for x, part in parts if x.table is not None])
        pool.store(slots[~seen], *cache_garbage(case, case.outside_mask))
        slots, k, v = slots[seen], bits(k)[seen].view(k.dtype), bits(v)[seen].view(v.dtype)
    pool.store(slots, k, v)


def arguments(batch: Batch, waived: Collection[str] = ()) -> dict[str, object]:
    """Everything but the cache, for a kernel that has `waived` these hazards."""
    case = batch.case
    if "padded_table" in waived:
        table = batch.placement.table
        unit = math.lcm(_TABLE_TOKENS, case.page_size) // case.page_size
        table = torch.nn.functional.pad(table, (0, -table.shape[1] % unit))
        batch = replace(batch, placement=replace(batch.placement, table=table))
    group = case.q_heads // case.kv_heads
    packing = Packing(batch.tables, batch.placement, case.padding_seqs)
    return _padded_forms(batch) | {
        "q": lambda: padded_rows(batch, [tokens.q for tokens in batch.sequences]),
        "k": lambda: joined([tokens.k for tokens in batch.sequences]),
        "v": lambda: joined([tokens.v for tokens in batch.sequences]),
        "key_start": lambda: starts([*case.seq_lens, *[0] * case.padding_seqs]),
        "scale": case.softmax_scale,
        **{name: x for mask in case.masks for name, x in mask.arguments(case, packing).items()},
        "value_size": case.v_lanes,
        "softcap": case.softcap,
        "output_scale": case.output_scale,
        **{name: _per_head(case, name) for name in PER_HEAD},
        "q_scale": case.given_scale("q_scale"),
        "q_scale_tensor": lambda: scalar(case.given_scale("q_scale")),
        "num_seqs": case.num_seqs,
        "num_seqs_tensor": lambda: int32([case.num_seqs]),
        "num_decodes": case.query_lens.count(1),
        "kv_head_mapping": lambda: int32(head // group for head in range(case.q_heads)),
        "dtype": case.dtype,
    }


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([bits(p) for p in parts]).view(parts[0].dtype)


def padded_rows(batch: Batch, parts: list[Tensor]) -> Tensor:
    """The sequences' rows end to end, and then the padding rows, which hold garbage."""
    case, first = batch.case, parts[0]
    padding = garbage(case.unused, first.dtype).expand(case.padding_rows, *first.shape[1:])
    return joined([*parts, padding.to(first.device)])


def _padded_forms(batch: Batch) -> dict[str, object]:
    """The metadata, with what an earlier and larger batch could have left past `num_seqs`."""
    case, table, extra = batch.case, batch.placement.table, batch.case.padding_seqs
    if not extra:
        return forms(case, batch.placement)
    stale = [(0, case.max_seq_len * (s % 2 == 0)) for s in range(extra)]
    table = torch.cat([table, table[-1:].expand(extra, -1)])
    offered = forms(case.with_lengths(case.lengths + stale), replace(batch.placement, table=table))
    query_start, tokens = starts([*case.query_lens, *[0] * extra]), sum(case.query_lens)
    if case.padding_tail == "ones":
        query_start[-extra:] = 1
    elif case.padding_tail == "stale":
        query_start[-extra:] = torch.arange(extra).clamp(max=tokens)
    return offered | {"query_start": query_start, "subsequence_begins": query_start}


def _per_head(case: AttentionCase, name: str) -> Tensor | None:
    values = getattr(case, name)
    return None if values is None else torch.tensor(values, dtype=case.kept_in(name, "float32"))
