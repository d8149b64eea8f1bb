"""The further cases on which rival hypotheses of an attention failure part ways."""

from __future__ import annotations

import math
from collections.abc import Iterator

from oracle.core.formats import as_float32
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.explain.query import Query

TILES = (16, 32, 64, 128, 256)
_LONG = 2048


def other_values(query: Query) -> Iterator[AttentionCase]:
    """A new seed would change which keys a sparse query picks, so there it stays."""
    case, reseed = query.case, query.tokens.selected is None
    probes = [(case.probe, case.peak), ("census", 1.0), ("weights", 1.5), ("ladder", 4.0)]
    probes += [("normal", 2.0), *([("weights", case.softcap)] if case.softcap else [])]
    for step, (probe, peak) in enumerate(probes, 1):
        yield case.but(probe=probe, peak=peak, seed=case.seed + step * reseed)


def other_sizes(query: Query) -> Iterator[AttentionCase]:
    """The query's sequence, longer by a key, by a page, by half a tile and by more than any."""
    case, new, total = query.case, len(query.tokens.q), query.keys
    page, half = case.page_size, 1 << total.bit_length() >> 2
    steps = [(0, 1), (0, page), (0, half or 2), (2, 2), (5, page + 7)]
    steps += [(0, total + page + 3), (0, page + TILES[-1] + 37)] if total < _LONG else []
    for queries, keys in dict.fromkeys(steps):
        yield _resized(query, case, new + queries, total + keys)
    larger = [size for size in query.op.axes()["page_size"] if size >= 16]
    if page == 1 and larger and total < _LONG:  # in pages of 1, every key is a page's last
        paged = query.op.reconfigure(case, "page_size", size := min(larger))
        for keys in (0, 5):
            yield _resized(query, paged, new, (paged.pages(total) + 1) * size + keys)


def _resized(query: Query, case: AttentionCase, new: int, total: int) -> AttentionCase:
    pair = (total if query.op.ragged and "no_prefix" in query.op.waived else new, total)
    lengths = [pair if s == query.sequence else own for s, own in enumerate(case.lengths)]
    return (case if case.probe == "census" else _readable(case, total)).with_lengths(lengths)


def other_arguments(query: Query) -> Iterator[AttentionCase]:
    """Other values of each scalar, on enough keys for the logits to matter."""
    case, named = query.case, query.op.named_features()
    grown = [(new, total + 6 * (0 < total < 7)) for new, total in case.lengths]
    if "no_prefix" in query.op.waived and query.op.ragged:
        grown = [(total, total) for _, total in grown]
    for step, factor in enumerate((0.6, 1.7)):
        other = _readable(case, step).with_lengths(grown)
        if "scale" in named:
            other = other.but(scale=as_float32(case.softmax_scale * factor))
        for name, scale in (("k_scale", factor), ("v_scale", factor**-2)):
            if case.quantised and name in named:
                other = other.but(**{name: as_float32(scale)})
        crowd = math.log(min(query.keys + 6, case.window or math.inf))
        heads = [factor * (1 + head / case.q_heads) for head in range(case.q_heads)]
        yield other.but(
            window=case.window and case.window + 2 * step,
            softcap=case.softcap and as_float32(2 * factor),
            peak=2.0,
            alibi_slopes=case.alibi_slopes and tuple(as_float32(each / 8) for each in heads),
            sinks=case.sinks and tuple(as_float32(crowd + each) for each in heads),
        )


def _readable(case: AttentionCase, step: int) -> AttentionCase:
    peak = min(case.softcap or 1.0, 3.0)
    return case.but(probe="weights", peak=peak, seed=case.seed + 11 + step)
