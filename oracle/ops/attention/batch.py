"""The logical tensors of an attention case."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.formats import FORMATS, saturate, torch_dtype
from oracle.core.paged.placement import Placement, place, positions, shared_prefix
from oracle.core.paged.pool import storable
from oracle.core.stream import Stream
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.masks.spans import Row
from oracle.ops.attention.probes import PROBES, Canvas, Probe


class Tokens(NamedTuple):
    """One sequence as it is stored, before any scale. `table` is a mask that is data."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor | None = None  # [queries, keys]: whether each is seen

    @property
    def live(self) -> Tensor:
        """Whether each query has a key."""
        return (
            torch.full((len(self.q),), len(self.k) > 0) if self.table is None else self.table.any(1)
        )


@dataclass(frozen=True)
class Batch:
    case: AttentionCase
    sequences: Sequence[Tokens]
    placement: Placement

    @property
    def row_ranges(self) -> list[slice]:
        """Each sequence's rows of q and of the output."""
        return [slice(*ends) for ends in pairwise(accumulate(self.case.query_lens, initial=0))]

    @property
    def tables(self) -> list[Tensor]:
        return [each.table for each in self.sequences if each.table is not None]

    def alone(self, s: int, tokens: Tokens) -> Batch:
        """Sequence s by itself, or the first tokens of it."""
        batch = self.rebatched([tokens])
        case = batch.case
        for mask in self.case.masks_with(self.case.span_rows[s]):
            case = mask.alone(case, tokens.table)
        return replace(batch, case=case)

    def kept(self) -> Tensor:
        """For every token, end to end: whether its slot holds it, or else garbage."""
        case = self.case
        sequence, position = positions([0] * case.num_seqs, case.seq_lens)
        kept = position >= (torch.tensor(case.forgotten)[sequence] if case.outside_window else 0)
        if case.outside_mask and self.tables:
            kept &= torch.cat([each.any(0) for each in self.tables])
        return kept

    def rebatched(self, sequences: Sequence[Tokens]) -> Batch:
        """These sequences instead, in pages of their own."""
        case = self.case.with_lengths((len(each.q), len(each.k)) for each in sequences)
        case = case.but(shared_pages=0, padding_seqs=0, padding_rows=0)
        return Batch(case, sequences, place(case))


def build(case: AttentionCase, probe: Probe | None = None) -> Batch:
    """A sequence's values depend on its length and not on its place, so they survive shrinking."""
    probe = probe or PROBES[case.probe]
    seen: Counter[int] = Counter()
    names = []
    for queries, keys in case.lengths:
        names.append((queries, keys, seen[keys] % case.variety if case.variety else seen[keys]))
        seen[keys] += 1

    @functools.cache
    def painted(queries: int, keys: int, turn: int) -> tuple[Canvas, Tensor, Tensor]:
        canvas = Canvas(case, Stream(case.seed, keys, turn), queries, keys)
        return canvas, probe.keys(canvas), probe.values(canvas)

    @functools.cache
    def sequence(name: tuple[int, int, int], common: int, spans: Row) -> Tokens:
        canvas, k, v = painted(*name)
        if common:
            _, prefix_k, prefix_v = painted(*names[owner])
            k, v = (
                torch.cat([prefix_k[:common], k[common:]]),
                torch.cat([prefix_v[:common], v[common:]]),
            )
        turn = next(turns)
        tables = (mask.table(case, canvas.queries, canvas.keys, turn) for mask in case.masks)
        table = next((each for each in tables if each is not None), None)
        canvas = canvas._replace(spans=spans, table=table)
        q = probe.queries(canvas, k) if canvas.keys else canvas.stream.normal(*canvas.q_shape)
        return Tokens(*_stored(case, q, k, v), table)

    (owner, shared), turns = shared_prefix(case), count()
    common = [pages * case.page_size for pages in shared]
    sequences = list(map(sequence, names, common, case.span_rows))
    return Batch(case, sequences, place(case))


def _stored(case: AttentionCase, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scale and round the patterns, keeping clear of where a right kernel would overflow."""
    largest = FORMATS[case.dtype].largest / (case.head_size if case.signs else 1)  # once rotated
    q_scale, folded = case.q_scale or 1.0, case.softmax_scale * case.k_scale
    q_dtype = case.stored if case.q_scale else torch_dtype(case.dtype)
    # A kernel may fold its scales and log2(e) into q, in q's dtype.
    q_most = largest / 2 / max(1.0, folded, case.softmax_scale) / q_scale
    q = _clamped(q * (case.peak / (folded * case.k_gain * q_scale)), q_most)
    k = _clamped(k * case.k_gain, 0.75 * largest / case.k_scale)
    v = _clamped(v * case.v_gain, 0.75 * largest / case.v_scale)
    return saturate(q, q_dtype), *storable(case, k, v)


def _clamped(x: Tensor, most: float) -> Tensor:
    most = min(most, FORMATS["float32"].largest)
    return x.clamp_(-most, most)
