"""Recorded attention. A file holds q, each distinct key and value once, and each token's row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import as_float32, bits, limits, torch_dtype
from oracle.core.op import Condition, Config
from oracle.core.paged.forms import starts, table_form, vector
from oracle.core.paged.op import CACHES
from oracle.core.paged.placement import Placement, place, positions
from oracle.core.paged.pool import storable
from oracle.core.recorded.arrays import Call
from oracle.core.recorded.excerpt import Excerpt, Tensors, converted, pick
from oracle.core.recorded.op import Fields
from oracle.core.recorded.paged import (
    POOLS,
    Cache,
    PagedExcerpt,
    RecordedPaged,
    Stretch,
    pool_fields,
)
from oracle.core.sizes import Size, chance, edgy
from oracle.declare import dtype_name
from oracle.ops.attention import adopt, generate
from oracle.ops.attention.arguments import joined
from oracle.ops.attention.batch import Batch, Tokens
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.masks.mask import HIDDEN_FILLS
from oracle.ops.attention.op import PagedAttention

_USUAL_PAGE = 16  # for a call that had no pages
_SPARE_COLUMNS = 16  # of a table that is wider than the call needs, at most
_PART_ELEMENTS = 2**22  # of K, in a batch that is drawn from a recording
_DECODES, _DECODE_KEYS = 8, 1500  # that share a batch with it, and the most keys of each


@dataclass(frozen=True, kw_only=True)
class AttentionExcerpt(PagedExcerpt, AttentionCase):
    shared: bool = False  # full pages of the same recorded keys are one page
    tabled: bool = False  # the file also has a mask that is data

    def with_heads(self, q_heads: Sequence[int], kv_heads: Sequence[int]) -> Self:
        per_head = {name: vars(self)[name] for name in ("alibi_slopes", "sinks")}
        kept = {name: x and tuple(x[head] for head in q_heads) for name, x in per_head.items()}
        return super().with_heads(q_heads, kv_heads).but(**kept)


class Read(NamedTuple):
    outline: adopt.Outline
    key_rows: Tensor  # each visible token's row of K and V
    pool: Fields
    k: Tensor
    v: Tensor


A = AttentionExcerpt


class RecordedAttention(
    RecordedPaged[A, Batch], PagedAttention[A], records=["paged_attention", "partitioned_decode"]
):
    excerpt_type: ClassVar[type[Excerpt]] = AttentionExcerpt
    family: ClassVar[str | None] = "attention"
    unread = (*POOLS, "out", "lse", "exp_sums", "max_logits", "tmp_output")
    scaled = ("k", "v")

    def holds(self, case: A) -> Mapping[str, int]:
        table = {"table": 2, "key_positions": 1} if case.tabled else {}
        return {"q": 3, "key_rows": 1, **table} | dict.fromkeys(self.scaled, 3)

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        q = self.given(call.given, "q", 3)
        reader = self._paged if self.kernel.names(*CACHES) else self._unpaged
        outline, slots, pool, k, v = reader(call, q)
        case, _, tables = outline
        mapping, group = call.given.get("kv_head_mapping"), case.q_heads // case.kv_heads
        usual = mapping is None or mapping.tolist() == [h // group for h in range(case.q_heads)]
        require(usual, "its kv_head_mapping does not give adjacent query heads one KV head")
        # One more row, of zeros, stands for the tokens that no query sees.
        key_rows = torch.full((sum(case.seq_lens),), len(k))
        key_rows[_seen(outline)] = slots
        keyless = torch.tensor(case.seq_lens).repeat_interleave(torch.tensor(case.query_lens)) == 0
        tensors = {
            "q": bits(q)[: len(keyless)].masked_fill(keyless[:, None, None], 0).view(q.dtype),
            "k": joined([k, k.new_zeros(1, *k.shape[1:])]),
            "v": joined([v, v.new_zeros(1, *v.shape[1:])]),
            "key_rows": key_rows,
        }
        if tables:
            call.afford(len(keyless) * case.max_seq_len)
            tensors |= _table_tensors(tables)
        plain = math.isclose(case.softmax_scale, case.head_size**-0.5, rel_tol=1e-7)
        fields = {"scale": None if plain else as_float32(case.softmax_scale), **pool}
        return vars(case) | fields | {
            "shared": len(k) < len(slots),
            "tabled": bool(tables),
        }, tensors

    def _outline(self, q: Tensor, k: Tensor, v: Tensor, given: Fields) -> adopt.Outline:
        out = given.get("out")
        dtype = dtype_name(out.dtype) if isinstance(out, Tensor) else self.options.dtypes[0]
        given = {"dtype": dtype, **table_form(given, k.shape[1])}
        outline, seq_lens = self.outline(q, k, v, given), vector(given, "seq_lens")
        padding = 0 if seq_lens is None else len(seq_lens) - outline.case.num_seqs
        return outline._replace(case=outline.case.but(padding_seqs=padding))

    def _paged(self, call: Call, q: Tensor) -> Read:
        cache = Cache(self, call, q.shape[2], self._hints(call, q))
        case, placement, _ = outline = self._outline(q, cache.k, cache.v, call.given)
        firsts, size, slots = case.forgotten, case.page_size, _seen_slots(outline)
        used, rows = slots.unique(return_inverse=True)

        def fill(starts: Sequence[int], stops: Sequence[int]) -> str:
            """Only the kind of what no query sees is kept: it may be another request's."""
            stale = cache.rows(case, placement.slots(starts, stops))
            return "large" if all(each.float().isfinite().all() for each in stale) else "nan"

        real = case.but(page_size=cache.page_size)  # `topk_slots` are read in pages of 1
        pool = pool_fields(slots // real.page_size, real.page_elements)
        pool["page_size"] = real.page_size
        pool["unused"] = fill(case.seq_lens, [case.pages(total) * size for total in case.seq_lens])
        spare = placement.table.shape[1] - case.pages(case.max_seq_len)
        pool["spare_columns"] = min(spare, _SPARE_COLUMNS) if "block_table" in call.given else 0
        if any(firsts):
            pool["outside_window"] = fill([first - first % size for first in firsts], firsts)
        return Read(outline, rows, pool, *cache.rows(case, used))

    def _hints(self, call: Call, q: Tensor) -> dict[str, int]:
        """Some layouts do not tell their page size, or pad their heads."""
        hints = {"page_size": int(call.given["page_size"])} if "page_size" in call.given else {}
        counts = {kv_heads for q_heads, kv_heads in self.options.heads if q_heads == q.shape[1]}
        if "key" in call.given:
            counts = {call.given["key"].shape[1]}
        elif "kv_head_mapping" in call.given:
            counts = {int(call.given["kv_head_mapping"].max()) + 1}
        padded = self.options.layout == "tpu_packed" and len(counts) == 1
        return hints | ({"kv_heads": counts.pop()} if padded else {})

    def _unpaged(self, call: Call, q: Tensor) -> Read:
        """As `_paged`, with K and V taken for a pool of pages of one token."""
        given = {name: x for name, x in call.given.items() if name != "block_table"}
        k, v = (self.given(given, name, 3) for name in "kv")
        begins = given.get("key_start")
        begins = starts(self.given(given, "seq_lens", 1).tolist()) if begins is None else begins
        table = {"kv_indptr": begins, "kv_indices": torch.arange(len(k)), "seq_lens": begins.diff()}
        outline = self._outline(q, k[:, None], v[:, None], given | table)
        used, rows = _seen_slots(outline).unique(return_inverse=True)
        pool: Fields = {"page_size": _USUAL_PAGE}
        pool["outside_window"] = "large" if outline.case.window else None
        return Read(outline, rows, pool, pick(k, used), pick(v, used))

    def select(self, case: A, tensors: Tensors) -> Tensors:
        rows, keys = case.entries()
        used, key_rows = pick(tensors["key_rows"], keys).unique(return_inverse=True)
        q = pick(tensors["q"], rows, case.head_ids(0), case.head_size)
        q_dtype = case.stored if case.q_scale else torch_dtype(case.dtype)
        selected = {"q": converted(q, q_dtype, case.q_scale or 1.0), "key_rows": key_rows.int()}
        lanes = case.head_size, case.head_size if case.latent else case.v_lanes
        for name, size, scale in zip(self.scaled, lanes, (case.k_scale, case.v_scale), strict=True):
            values = pick(tensors[name], used, case.head_ids(1), size)
            selected[name] = _as_kept(case, values, scale)
        if case.tabled:
            columns = pick(tensors["key_positions"], keys).split(list(case.seq_lens))
            parts = zip(rows.split(list(case.query_lens)), columns, strict=True)
            selected |= _table_tensors([pick(tensors["table"], *part) for part in parts])
        return selected

    def assemble(self, case: A, tensors: Tensors) -> Batch:
        k, v = (tensors[name] for name in self.scaled)
        if not case.formats[0].plain:
            k, v = storable(case, k / case.k_scale, v / case.v_scale)
            v = k if case.latent else v
        queries, key_rows = tensors["q"].split(list(case.query_lens)), tensors["key_rows"]
        sequences = [
            Tokens(q, pick(k, rows), pick(v, rows)[..., : case.v_lanes])
            for q, rows in zip(queries, key_rows.split(list(case.seq_lens)), strict=True)
        ]
        for s, table in enumerate(
            tensors["table"].split(list(case.query_lens)) if case.tabled else ()
        ):
            fitted = (mask.fitted(table[:, : case.seq_lens[s]]) for mask in case.masks)
            sequences[s] = sequences[s]._replace(
                table=next((x for x in fitted if x is not None), None)
            )
        placement = place(case.but(shared_pages=0))
        if case.shared:
            placement = _shared(placement, case, key_rows, self.shareable(case))
        return Batch(case, sequences, placement)

    def shareable(self, case: A) -> Sequence[int]:
        """How many of each sequence's first tokens may lie in another's pages."""
        return case.seq_lens

    def conditions(self, case: A) -> Iterator[Condition[A]]:
        yield from super().conditions(case)
        if case.shared and case.recorded:
            phrase = "pages that sequences share"
            yield Condition("shared_pages", phrase, case.but(shared=False), "no_prefix")

    def plainer(self, case: A) -> Iterator[A]:
        fills = {"outside_window": case.outside_window, "outside_mask": case.outside_mask}
        for other in PagedAttention.plainer(self, case):
            if not case.recorded or other.but(**fills) == case:
                yield other

    def adapted(self, case: A) -> A:
        case, named = super().adapted(case), self.named_features()
        if "num_seqs" not in named:
            case = case.but(padding_seqs=0, padding_rows=0)
        elif not self.ragged:
            case = case.but(padding_rows=case.padding_seqs * (case.query_len or 1))
        if "window" not in named and (case.window or 0) >= case.max_seq_len:
            case = case.but(window=None)
        batch = case.stretches
        if not self.ragged or "no_empty_sequences" in self.waived:
            batch = [each for each in batch if each.new]
        if not self.takes_keyless_rows(case.lengths) or "no_empty_sequences" in self.waived:
            batch = [each for each in batch if each.total or not each.new]
        if self.kernel.names("num_decodes"):
            batch.sort(key=lambda each: each.new != 1)
        return case.with_stretches(batch)

    def part(self, rng: Random, case: A, size: Size | None) -> A:
        """Prefills and decodes that an engine could run on these values."""
        if size:
            case = self._served_otherwise(rng, case, size)
            on_the_way = not size.extreme and chance(rng, 0.35)
            case = (self._on_the_way if on_the_way else self._any_batch)(rng, case, size)
        batch = case.stretches
        if counts := self.options.query_lens:
            new = case.query_len if case.query_len in counts else rng.choice(counts)
            batch = [x.resized(new, max(x.total, new)) for x in batch if x.new]
        elif not self.ragged:
            batch = [each.last_new(min(each.new, 1)) for each in batch]
        elif "no_prefix" in self.waived:
            batch = [each.last_keys(min(each.new, each.total)) for each in batch]
        return case.with_stretches(batch)

    def _served_otherwise(self, rng: Random, case: A, size: Size) -> A:
        """Perhaps as one tensor-parallel rank, with another scale, or without the causal mask."""
        named, group = self.named_features(), case.q_heads // case.kv_heads
        if not self.options.heads and chance(rng, 0.8 if size.extreme else 0.3):
            kept = rng.randrange(case.kv_heads)
            case = case.with_heads(range(kept * group, (kept + 1) * group), [kept])
        if "scale" in named and chance(rng, 0.4):
            factor = rng.choice((rng.uniform(0.5, 2), case.head_size**0.5))
            case = case.but(scale=as_float32(case.softmax_scale * factor))
        directed = case.window or case.alibi_slopes or any(x.irregular for x in case.masks)
        if "causal" in named and not directed and chance(rng, 0.25):
            case = case.but(causal=False)
        return case

    def _on_the_way(self, rng: Random, case: A, size: Size) -> A:
        """A few steps that lead up to the recorded call."""
        live, page = [each for each in case.stretches if each.new and each.total], [case.page_size]
        room = _PART_ELEMENTS // (case.max_seq_len * case.kv_heads * case.head_size)
        count = rng.randint(1, max(min(3 if size.interpreted else 8, room), 1))
        batch = [x.ending(edgy(rng, x.new, 1, page)) for x in rng.choices(live, k=count)]
        most = 40 if size.interpreted else 160
        news = [rng.choice((1, edgy(rng, min(each.new, most), 1, page))) for each in batch]
        batch = list(map(Stretch.last_new, batch, news))
        if chance(rng, 0.2):
            batch.insert(rng.randint(0, count), Stretch(0, 0, 0, 0))
        return case.but(shared=chance(rng, 0.5)).with_stretches(batch)

    def _any_batch(self, rng: Random, case: A, size: Size) -> A:
        """The lengths of any check. A sequence that outgrows the recording goes round it again."""
        live = [each for each in case.stretches if each.new and each.total]
        lengths = self.blank(rng, self.config(case), size._replace(edge=None)).lengths
        if not (size.extreme or size.interpreted) and chance(rng, 0.7):  # among others' decodes
            room = _PART_ELEMENTS // (_DECODES * case.kv_heads * case.head_size)
            most = min(max(room, 2), _DECODE_KEYS)
            lengths += [(1, edgy(rng, most, 1, [case.page_size])) for _ in range(_DECODES)]
            rng.shuffle(lengths)
        batch = [rng.choice(live).resized(new, total) for new, total in lengths]
        return case.but(shared=False).with_stretches(batch)

    def arranged(self, rng: Random, case: A, config: Config) -> A:
        case, named = super().arranged(rng, case, config), self.named_features()
        if case.quantised and "q_scale" in named and not case.q_scale:
            case = case.but(q_scale=self.calibrated(rng, case, "q_scale", "q"))
        if self.kernel.names("partition_size"):  # small enough that a short context has several
            pages = max(rng.choice((32, 64, 128, 512)) // case.page_size, 1)
            case = case.but(partition_size=pages * case.page_size)
        if any(x.irregular for x in case.masks) and "finite_unused_slots" not in self.waived:
            case = case.but(outside_mask=rng.choice(HIDDEN_FILLS))
        if case.window or case.chunk_size:
            case = case.but(outside_window=rng.choice(("large", "nan", "nan", "inf")))
        if "num_seqs" in named and chance(rng, 0.6):
            case = generate.with_padding(rng, case, ragged=self.ragged)
        return case


class RecordedWriteAttention(RecordedAttention, records=["write_attention"]):
    """It is kept as the attention after the write."""

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        fields, tensors = super().read(call)
        case = self.case_type(**fields).opened()
        keys = torch.tensor(
            [x.key + x.total - n for x in case.stretches for n in range(x.new, 0, -1)]
        )
        require(min(case.past_lens) >= 0, "a new token has no slot")
        for name, given, scale in (("k", "key", case.k_scale), ("v", "value", case.v_scale)):
            new = _as_kept(case, self.given(call.given, given, 3)[: len(keys)], scale)
            bits(tensors[name])[tensors["key_rows"][keys]] = bits(new)
        return fields, tensors

    def shareable(self, case: A) -> Sequence[int]:
        return [max(past, 0) for past in case.past_lens]


class RecordedMla(RecordedAttention, records=["mla_attention"]):
    """The values are the first lanes of the keys."""

    family = None
    scaled = ("k", "k")


class RecordedSparse(RecordedAttention, records=["sparse_attention"]):
    family = None


def _as_kept(case: A, values: Tensor, scale: float) -> Tensor:
    """A file has a plain cache's codes, and the real values of any other."""
    if case.formats[0].plain:
        return converted(values, case.stored, scale)
    most = limits(torch_dtype(case.dtype))[1] / 4
    return values.float().clamp(-most, most)


def _seen(outline: adopt.Outline) -> Tensor:
    """For every token, end to end: whether some query sees it."""
    case, _, tables = outline
    sequence, position = positions([0] * case.num_seqs, case.seq_lens)
    seen = position >= torch.tensor(case.forgotten)[sequence]
    return seen & torch.cat([each.any(0) for each in tables]) if tables else seen


def _seen_slots(outline: adopt.Outline) -> Tensor:
    case, placement, _ = outline
    return placement.slots([0] * case.num_seqs, case.seq_lens)[_seen(outline)]


def _table_tensors(tables: Sequence[Tensor]) -> Tensors:
    """The sequences' tables as one, [rows, longest], and each key's column in it."""
    keys = [each.shape[1] for each in tables]
    rows = [torch.nn.functional.pad(each, (0, max(keys) - each.shape[1])) for each in tables]
    return {"table": torch.cat(rows), "key_positions": positions([0] * len(keys), keys)[1].int()}


def _shared(placement: Placement, case: A, key_rows: Tensor, stops: Sequence[int]) -> Placement:
    """The placement, with one page for all the full pages that hold the same recorded keys."""
    size = case.page_size
    sequence, column = positions([0] * len(stops), [stop // size for stop in stops])
    if not len(sequence):
        return placement
    first = starts(case.seq_lens)[sequence] + column * size
    _, kind = key_rows[first[:, None] + torch.arange(size)].unique(dim=0, return_inverse=True)
    table = placement.table.clone()
    pages = table[sequence, column]
    table[sequence, column] = pages.scatter_reduce(0, kind, pages, "amax", include_self=False)[kind]
    return replace(placement, table=table)
