"""The `cache_write` op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from oracle.core.caller import Caller, match_results
from oracle.core.case import require
from oracle.core.expectations import Expectations
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Law, Outputs, Result
from oracle.core.paged.case import smaller_batches
from oracle.core.paged.formats.rows import ROWS, SPARE
from oracle.core.paged.forms import FORMS, forms, int32, number, table_form
from oracle.core.paged.op import CACHES, POOL_GOALS
from oracle.core.paged.placement import Placement
from oracle.core.paged.pool import Pool, cache_names, cache_results
from oracle.core.paged.scales import SCALE_CACHES, ScaledOp
from oracle.core.sizes import Size, chance, counted, edgy, goals_past, sublists, token_count
from oracle.core.views import TOKEN_VIEWS, Activation
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.cache_write.case import Write, WriteCase, build, padded_slices, slices
from oracle.ops.cache_write.explain import explain
from oracle.ops.cache_write.judge import STORED, expect_written, stored_by_caller
from oracle.ops.cache_write.probes import PROBES
from oracle.spec.definition import op

_KV_HEADS = (1, 1, 2, 2, 3, 4, 4, 5, 8, 8, 10, 16, 32, 40)
_PER_ROW = ("key", "value", "slots", "sequence", "position")


@op
class CacheWrite(ScaledOp[WriteCase, Write]):
    judge_name = "exact"
    name = "cache_write"
    many_rows = ("tokens",)
    case_type = WriteCase
    layouts = (*ScaledOp.layouts, *ROWS)
    features: tuple[str, ...] = ("k_scale", "v_scale")
    arguments: tuple[str, ...] = (
        *("key", "value", *CACHES, "slots", *FORMS),
        *("batch_indices", "positions", "slices", "num_slices", "num_slices_tensor", "value_size"),
    )

    @property
    def goals(self) -> Sequence[str]:
        return [*goals_past("tokens"), *POOL_GOALS]

    @property
    def by_slot(self) -> bool:
        """Whether the kernel knows of the tokens only their slots."""
        ordered = ("slices", "query_start", "subsequence_begins", "batch_indices", "positions")
        return not self.kernel.names(*ordered)

    def validate(self) -> None:
        super().validate()
        caches = cache_names(self.layout)
        require(all(map(self.kernel.names, caches)), f"a write must take {' and '.join(caches)}")
        if self.has_rows:
            alone = not (self.kernel.names("value", "value_size") or self.options.value_sizes)
            require(alone, "a latent row is its own value: take only `key`, [tokens, 1, lanes]")

    def axes(self) -> Mapping[str, Sequence[object]]:
        heads = self.options.heads or [(n, n) for n in _KV_HEADS]
        return {**super().axes(), "heads": [(1, 1)] if self.has_rows else heads}

    def mismatch(self, case: WriteCase) -> str | None:
        trailing = self.kernel.names("slices") and min(case.padding, default=0) >= sum(
            case.query_lens
        )
        if not self.by_slot and (case.scattered or (case.padding and not trailing)):
            return "the case's order of tokens can be given only as `slots`"
        return super().mismatch(case)

    def generate(self, rng: Random, config: Config, size: Size) -> WriteCase:
        page, row = config["page_size"], config["heads"][1] * config["head_size"]
        # Scales that are found from the data double the cost of judging, and so does a rotation.
        found = self.has_rows or self.kernel.names(*SCALE_CACHES)
        cost = 12 * (1 + found) * (1 + self.kernel.names("rotation_signs"))
        tokens = token_count(rng, size, cost * row, [page])
        most = max(min(tokens, size.work // (page * row) if not size.interpreted else 8), 1)
        count = min(rng.choice((1, 2, 3, 4, 8, edgy(rng, 300), tokens)), most, 2000)
        cuts = sorted(rng.sample(range(1, tokens), count - 1))
        news = [stop - start for start, stop in zip([0, *cuts], [*cuts, tokens], strict=True)]
        if size.edge is None and chance(rng, 0.1):
            news.insert(rng.randint(0, count), 0)
        longest = 3 * page if count > 8 or not chance(rng, 0.2) else max(2**18 // row, page)
        pasts = [rng.choice((0, edgy(rng, longest, 1, [page]))) for _ in news]
        case = self.case_type(
            **self.geometry(config),
            query_lens=tuple(news),
            seq_lens=tuple(map(sum, zip(news, pasts, strict=True))),
            probe=rng.choice(list(PROBES)),
            scattered=self.by_slot and chance(rng, 0.4),
            padding=self._padding(rng, tokens) if chance(rng, 0.4) else (),
        )
        if size.edge is None and not size.extreme and chance(rng, 0.02):  # nothing to write
            case = case.but(query_lens=(0,) * len(news))
        case = self.draw_pool(rng, case, dict.fromkeys(("key", "value"), TOKEN_VIEWS))
        return self.with_head_scales(rng, case, (4.0, 12.0))

    def _padding(self, rng: Random, tokens: int) -> tuple[int, ...]:
        count = edgy(rng, min(tokens + 2, 70))
        if self.by_slot and chance(rng, 0.6):
            return tuple(sorted(rng.choice((0, rng.randint(0, tokens))) for _ in range(count)))
        return (tokens,) * count if self.by_slot or self.kernel.names("slices") else ()

    def activations(self, case: WriteCase) -> Mapping[str, Activation]:
        lanes = {"key": case.head_size, "value": case.v_lanes}
        return {name: Activation((case.rows, case.kv_heads, n)) for name, n in lanes.items()}

    def reached(self, case: WriteCase) -> set[str]:
        return super().reached(case) | set(goals_past("tokens", case.rows))

    def conditions(self, case: WriteCase) -> Iterator[Condition[WriteCase]]:
        only_padding = self.by_slot and case.padding and len(case.seq_lens) == 1
        if 0 in case.query_lens and not only_padding:
            full = case.with_lengths(pair if pair[0] else (1, 1) for pair in case.lengths)
            phrase = "a sequence without new tokens" if any(case.query_lens) else "nothing to write"
            yield Condition("empty_sequence", phrase, full, "no_empty_sequences")
        if case.padding:  # made real rather than dropped, so the batch keeps its size
            *others, (new, total) = case.lengths
            extra = len(case.padding)
            real = case.with_lengths([*others, (new + extra, total + extra)]).but(padding=())
            yield Condition("padding_slot", "a slot of -1", real, "no_padding_slots")
        yield from super().conditions(case)
        if case.scattered:
            yield Condition("scattered", "tokens out of order", case.but(scattered=False))

    def plainer(self, case: WriteCase) -> Iterator[WriteCase]:
        names = list(PROBES)
        return (case.but(probe=probe) for probe in names[: names.index(case.probe)])

    def smaller(self, case: WriteCase) -> Iterator[tuple[str, WriteCase]]:
        if self.by_slot and case.padding:
            yield "tokens", case.with_lengths([(0, 0)])
        for name, lengths in smaller_batches(case.lengths, [case.page_size]):
            yield name, case.with_lengths(lengths)
        for padding in sublists(case.padding):
            yield "padding", case.but(padding=tuple(padding))
        yield from self.smaller_pool(case)

    def nearby(self, case: WriteCase) -> Iterator[tuple[str, WriteCase]]:
        if len(case.seq_lens) == 1:
            ((new, total),) = case.lengths
            for step in (-1, 1) if new > 1 else (1,):
                yield counted(new + step, "token"), case.with_lengths([(new + step, total + step)])

    def describe(self, case: WriteCase) -> str:
        parts = [counted(sum(case.query_lens), "token")]
        if len(case.seq_lens) > 1:
            parts[0] += f" of {len(case.seq_lens):,} sequences"
        elif case.past_lens[0]:
            parts[0] += f" after {case.past_lens[0]:,} cached"
        if case.padding:
            parts.append(counted(len(case.padding), "padding row"))
        pool = self.describe_pool(case, counted(case.kv_heads, "head"))
        return ", ".join([*parts, pool, self.values_in_words(case)])

    def build(self, case: WriteCase) -> Write:
        return build(case)

    def pack(self, inputs: Write, memory: Memory) -> Mapping[str, object]:
        case, slots = inputs.case, inputs.slots
        pool = Pool(memory, self.layout, case, inputs.placement)
        pool.store(inputs.old_slots, inputs.old[0], inputs.old[1][..., : case.v_lanes])
        pool.writable(STORED, slots[slots >= 0])
        if "scratch_page_tail" in self.waived:
            pool.spare_tails(case, inputs.placement)
        counted_slices = self.kernel.names("num_slices", "num_slices_tensor")
        return forms(case, inputs.placement) | {
            "key": inputs.key,
            "value": inputs.value,
            "value_size": case.v_lanes,
            "slots": slots,
            "batch_indices": inputs.sequence.int,
            "positions": inputs.position.int,
            "slices": lambda: padded_slices(inputs, counted_slices),
            "num_slices": lambda: slices(inputs).shape[1],
            "num_slices_tensor": lambda: int32([slices(inputs).shape[1]]),
        }

    def results(self, inputs: Write) -> Sequence[Result]:
        return cache_results(self.layout, inputs.case, inputs.placement.num_pages)

    def defined(self, inputs: Write, outputs: Outputs) -> Outputs:
        sides = zip(STORED, inputs.case.formats, strict=True)
        names = [name + part for name, stored in sides for part in stored.parts if part != SPARE]
        return {name: outputs[name] for name in names}

    def expectations(self, inputs: Write) -> Expectations:
        real = inputs.slots >= 0
        return expect_written(inputs.case, inputs.key[real], inputs.value[real])

    def laws(self) -> Sequence[Law]:
        return [self.measuring("batch_invariant", "alone against batched", _alone_against_batched)]

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return explain(self, violation, caller)

    def from_arguments(
        self, arguments: Mapping[str, object], returned: object
    ) -> tuple[Write, Outputs]:
        arguments = table_form(arguments, 1)
        key = self.given(arguments, "key", 3).cpu()
        value = key[..., :0] if self.has_rows else self.given(arguments, "value", 3).cpu()
        slots = self.given(arguments, "slots", 1).long().cpu()
        matching = key.shape[:2] == value.shape[:2] and len(key) == len(slots)
        require(matching, "key, value and slots must match")
        caches = [self.given(arguments, name) for name in cache_names(self.layout)]
        k, v = self.adopt_cache(caches, key.shape[2], arguments)
        (pages, page_size, kv_heads), real = k.shape[:3], slots[slots >= 0]
        require(kv_heads == key.shape[1], f"key has {key.shape[1]} heads, and the cache {kv_heads}")
        case = WriteCase(
            dtype=dtype_name(key.dtype),
            cache_dtype=dtype_name(k.dtype),
            heads=(kv_heads, kv_heads),
            head_size=key.shape[2],
            value_size=v.shape[3] or None,
            page_size=page_size,
            query_lens=(len(real),),
            seq_lens=(len(real),),
            k_scale=number(arguments, "k_scale"),
            v_scale=number(arguments, "v_scale"),
        ).but(**self.format_fields(v, arguments))
        case.validate()
        lanes, fits = value.shape[2], self.has_rows or value.shape[2] == case.v_lanes
        require(fits, f"value has heads of {lanes}, and the cache of {case.v_lanes}")
        placement = Placement(slots[None, :0], page_size, pages)
        write = Write(case, key, value, slots, slots * 0, slots, placement, slots[:0], key[:0])
        after = match_results(returned, self.results(write), {})
        return write, stored_by_caller(self, case, placement, arguments, after, real)


def _alone_against_batched(caller: Caller, case: WriteCase) -> None:
    """The first sequence alone is stored as it is in the batch."""
    write: Write = caller.op.build(case)
    together = caller.call(write)
    first = case.with_lengths(case.lengths[:1]).but(padding=())
    if caller.op.refusal(first) or first == case:
        return
    rows = write.sequence == 0
    placement = replace(write.placement, table=write.placement.table[:1])
    own = {name: getattr(write, name)[rows] for name in _PER_ROW}
    alone = caller.call(replace(write, case=first, placement=placement, **own))
    kept, stored = rows[write.slots >= 0], caller.op.defined(write, together)
    caller.agree(
        "batch_invariant", alone, {name: bits(x)[kept].view(x.dtype) for name, x in stored.items()}
    )
