"""The logical tensors of an attention case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.formats import FORMATS, saturate, torch_dtype
from oracle.core.paged.placement import Placement, place, shared_prefix
from oracle.core.stream import Stream
from oracle.ops.paged_attention.case import AttentionCase
from oracle.ops.paged_attention.probes import PROBES, Canvas, Probe


class Tokens(NamedTuple):
    """One sequence as it is stored, before any scale. `selected` [queries, keys] hides keys."""

    q: Tensor
    k: Tensor
    v: Tensor
    selected: Tensor | None = None


@dataclass(frozen=True)
class Batch:
    case: AttentionCase
    sequences: Sequence[Tokens]
    placement: Placement

    @property
    def row_ranges(self) -> list[slice]:
        """Each sequence's rows of q and of the output."""
        return [slice(*ends) for ends in pairwise(accumulate(self.case.query_lens, initial=0))]

    def rebatched(self, sequences: Sequence[Tokens]) -> Batch:
        """These sequences instead, in pages of their own."""
        case = self.case.with_lengths((len(each.q), len(each.k)) for each in sequences)
        case = case.but(shared_pages=0, padding_seqs=0, padding_rows=0)
        return Batch(case, sequences, place(case))


def build(case: AttentionCase, probe: Probe | None = None) -> Batch:
    """A sequence's values depend on its length and not on its place, so they survive shrinking."""
    probe = probe or PROBES[case.probe]
    seen: Counter[int] = Counter()
    canvases = []
    for queries, keys in case.lengths:
        canvases.append(Canvas(case, Stream(case.seed, keys, seen[keys]), queries, keys))
        seen[keys] += 1
    keys_values = [(probe.keys(canvas), probe.values(canvas)) for canvas in canvases]
    owner, shared = shared_prefix(case)
    sequences = []
    for canvas, (k, v), pages in zip(canvases, keys_values, shared, strict=True):
        if common := pages * case.page_size:
            k, v = (
                torch.cat([prefix[:common], own[common:]])
                for prefix, own in zip(keys_values[owner], (k, v), strict=True)
            )
        q = probe.queries(canvas, k) if canvas.keys else canvas.stream.normal(*canvas.q_shape)
        sequences.append(_stored(case, q, k, v))
    return Batch(case, sequences, place(case))


def _stored(case: AttentionCase, q: Tensor, k: Tensor, v: Tensor) -> Tokens:
    """Scale and round the patterns, keeping clear of where a right kernel would overflow."""
    largest = FORMATS[case.dtype].largest
    q_scale, folded = case.q_scale or 1.0, case.softmax_scale * case.k_scale
    q_dtype = case.stored if case.q_scale else torch_dtype(case.dtype)
    # A kernel may fold its scales and log2(e) into q, in q's dtype.
    q_most = largest / 2 / max(1.0, folded, case.softmax_scale) / q_scale
    return Tokens(
        _rounded(q * (case.peak / (folded * case.k_gain * q_scale)), q_most, q_dtype),
        _rounded(k * case.k_gain, 0.75 * largest / case.k_scale, case.stored),
        _rounded(v * case.v_gain, 0.75 * largest / case.v_scale, case.stored),
    )


def _rounded(x: Tensor, most: float, dtype: torch.dtype) -> Tensor:
    most = min(most, FORMATS["float32"].largest)
    return saturate(x.clamp_(-most, most), dtype)
