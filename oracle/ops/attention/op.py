"""The `paged_attention` op."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import cast

from torch import Tensor

from oracle.core.caller import Caller, match_results
from oracle.core.case import require
from oracle.core.figures import Keys
from oracle.core.formats import as_float32
from oracle.core.memory import Memory
from oracle.core.op import SWITCH, Condition, Config, Explanation, Law, Outputs
from oracle.core.paged.forms import FORMS, number, table_form
from oracle.core.paged.op import CACHES, POOL_GOALS, heads_in_words
from oracle.core.paged.placement import place
from oracle.core.paged.pool import Pool, cache_names
from oracle.core.sizes import Size, chance, counted
from oracle.core.views import TOKEN_VIEWS
from oracle.core.violation import Violation
from oracle.declare import QUANTISED, choose
from oracle.ops.attention import adopt, generate, laws, shrink
from oracle.ops.attention.arguments import arguments, fill
from oracle.ops.attention.batch import Batch, build
from oracle.ops.attention.case import MASKS, PER_HEAD, A, AttentionCase
from oracle.ops.attention.explain import explain
from oracle.ops.attention.lengths import PALETTE, Batcher
from oracle.ops.attention.picture import keys_seen
from oracle.ops.attention.probes import PROBES
from oracle.ops.attention.roles import AttentionRoles
from oracle.spec.definition import op

UNPAGED = ("k", "v", "key_start")
# The features that a configuration chooses, with those that are on or off first.
_SWITCHES = ("softcap", *PER_HEAD, *(name for mask in MASKS for name in mask.switches))
_CHOSEN = {mask.name: mask.axis for mask in MASKS} | dict.fromkeys(_SWITCHES, SWITCH)
_CHOSEN = dict(sorted(_CHOSEN.items(), key=lambda item: item[1] is not SWITCH))
_GOALS = {
    "over 512 keys": lambda case: case.max_seq_len > 512,
    "over 4,096 keys": lambda case: case.max_seq_len > 4096,
    "positions past 2^15": lambda case: case.max_seq_len > 2**15,
    "over 64 sequences": lambda case: case.num_seqs > 64,
    "over 256 sequences": lambda case: case.num_seqs > 256,
    "over 128 queries in a sequence": lambda case: case.max_query_len > 128,
    "over 1,024 queries in a sequence": lambda case: case.max_query_len > 1024,
}


@op
class PagedAttention(AttentionRoles[A]):
    name = "paged_attention"
    case_type: type = AttentionCase
    features: tuple[str, ...] = (
        *("scale", "query_start", *_CHOSEN),
        *("q_scale", "k_scale", "v_scale", "num_seqs", "output_scale"),
    )
    arguments: tuple[str, ...] = tuple(
        dict.fromkeys(
            (
                *("q", *CACHES, *FORMS, *features, "out", "lse", *UNPAGED),
                *("q_scale_tensor", "num_seqs_tensor", "num_decodes", "kv_head_mapping", "dtype"),
                *("value_size", *(name for mask in MASKS for name in mask.forms)),
            )
        )
    )
    token_views: Mapping[str, Sequence[str]] = dict.fromkeys(
        ("q", "k", "v", "key", "value"), TOKEN_VIEWS
    )
    stretches = True
    extremes: tuple[str, ...] = ("reach", "queries", "sequences", "context", "queries", "context")

    @property
    def goals(self) -> Sequence[str]:
        return [goal for goal in (*_GOALS, *POOL_GOALS) if self.ragged or "queries" not in goal]

    def validate(self) -> None:
        super().validate()
        needs = [(name, x.name) for x in MASKS for name in (*x.switches, *x.forms)]
        for name, needed in (*needs, ("window_cuts_spans", "window")):
            lacking = self.kernel.names(name) and not self.kernel.names(needed)
            require(not lacking, f"`{name}` means nothing without `{needed}`: take that too")

    def facts(self) -> tuple[str, ...]:
        return tuple(name for name in super().facts() if name != "query_start")

    def axes(self) -> Mapping[str, Sequence[object]]:
        named = self.named_features()
        counts = {"query_len": self.options.query_lens} if self.options.query_lens else {}
        return {**super().axes(), **counts, **{x: y for x, y in _CHOSEN.items() if x in named}}

    def config(self, case: A) -> Config:
        config = super().config(case)
        return {
            **config,
            **{name: bool(getattr(case, name)) for name in _SWITCHES if name in config},
        }

    def allows(self, config: Config) -> bool:
        return super().allows(config) and all(mask.allows(config) for mask in MASKS)

    def mismatch(self, case: A) -> str | None:
        counts = self.options.query_lens or (1,)
        rows = case.max_query_len * (case.num_seqs + case.padding_seqs)
        if not self.ragged and (case.query_len not in counts or case.rows != rows):
            if self.options.query_lens:
                return "the case's sequences do not all have one of the kernel's `query_lens`"
            return "the case needs query_start, which the kernel does not name"
        if reason := next(filter(None, (mask.refusal() for mask in case.masks)), None):
            return reason
        if self.kernel.names("num_decodes") and case.lengths != _decodes_first(case.lengths):
            return "the kernel names num_decodes, and the case's decodes do not come first"
        if self.ragged and "no_prefix" in self.waived and case.query_lens != case.seq_lens:
            return "the case has a cached prefix, and the kernel assumes no_prefix"
        if (1, 0) in case.lengths and not self.takes_keyless_rows(case.lengths):
            return "the case has a query without keys, which this batch cannot express"
        if case.quantised and not case.q_scale and self._always_quantises_q:
            return "the kernel names q_scale, and the case's q is not quantised"
        return super().mismatch(case)

    @property
    def _always_quantises_q(self) -> bool:
        """Beside a quantised cache."""
        return "q_scale" in self.named_features() and "q_scale" not in self.options.ignored_scales

    def takes_keyless_rows(self, lengths: Sequence[tuple[int, int]]) -> bool:
        """Engines pad batches of decodes with rows that have no keys."""
        return not self.kernel.names("past_lens") and all(new <= 1 for new, _ in lengths)

    def blank(self, rng: Random, config: Config, size: Size) -> A:
        """A case with its sizes and its sequences, and nothing else."""
        batcher = Batcher(rng, config, size, self.ragged)
        lengths = batcher.alike(config["query_len"]) if config.get("query_len") else batcher.draw()
        if self.ragged and "no_prefix" in self.waived:
            lengths = [(new, new) for new, _ in lengths]
        if size.edge is None and chance(rng, 0.2):
            keyless = self.takes_keyless_rows(lengths) and "no_prefix" not in self.waived
            lengths = generate.with_empty_sequences(
                rng, lengths, ragged=self.ragged, keyless_rows=keyless
            )
        if self.kernel.names("num_decodes"):
            lengths = _decodes_first(lengths)
        query_lens, seq_lens = zip(*lengths, strict=True)
        return self.case_type(
            **self.geometry(config),
            query_lens=query_lens,
            seq_lens=seq_lens,
            variety=2 * (len(lengths) > 2 * PALETTE),
        )

    def generate(self, rng: Random, config: Config, size: Size) -> A:
        named = self.named_features()
        case = self.draw_pool(rng, self.blank(rng, config, size), self.token_views)
        if chance(rng, 0.25):
            case = case.but(shared_pages=rng.choice((1, 2, 3, 1000)))
        if "num_seqs" in named and chance(rng, 0.6):
            case = generate.with_padding(rng, case, ragged=self.ragged)
        case = generate.with_features(rng, case, config, "scale" in named)
        case = generate.with_declared(rng, case, self.options.windows, self.options.softcaps)
        case = generate.with_values(rng, case, self.drawn_precision(case.dtype), size)
        case = self.with_head_scales(rng, case, (case.k_gain, case.v_gain))
        case = self.with_mixed_sizes(rng, case)
        if config.get("sinks"):
            case = generate.with_sinks(rng, case)
        if case.quantised and "q_scale" in named and (self._always_quantises_q or chance(rng, 0.5)):
            case = generate.with_quantised_q(rng, case)
        if "output_scale" in named and chance(rng, 0.8):  # the least of these saturates
            share = rng.choice((0.37, 0.031, 0.0043, 0.0007))
            case = case.but(output_scale=as_float32(share * case.v_gain * case.v_scale))
        for mask in case.masks:
            case = mask.draw_last(rng, case, size)
        if case.outside_mask and "finite_unused_slots" in self.waived:  # which these are, too
            case = case.but(outside_mask="large")
        return case

    def twin(self, case: A) -> A:
        """Also other lengths in the same pages, and another order. The longest stays."""
        lengths, longest = case.lengths, case.max_seq_len
        if not case.shared_pages and not case.mask and "no_prefix" not in self.waived:
            lengths = [
                (
                    new,
                    max(new, total - (total - 1) % case.page_size // 2)
                    if 0 < total < longest
                    else total,
                )
                for new, total in lengths
            ]
        order = 1 if self.kernel.names("num_decodes") else -1
        other = super().twin(case).with_lengths(lengths[::order])
        for mask in other.masks:
            other = mask.moved(other)
        return other

    def precursor(self, case: A) -> A | None:
        """The same batch at a quarter of its lengths, in a table and a pool of the same sizes."""
        if case.huge or case.shared_pages or any(mask.irregular for mask in case.masks):
            return None
        early = self.twin(case)
        early = early.with_lengths((new, max(min(new, n), -(-n // 4))) for new, n in early.lengths)
        columns = case.pages(case.max_seq_len) - case.pages(early.max_seq_len)
        if not columns:
            return None
        pages = max(place(case).num_pages - place(early).num_pages, 0)
        return early.but(
            spare_columns=case.spare_columns + columns, min_page=case.first_page + pages
        )

    def reached(self, case: A) -> set[str]:
        met = {goal for goal, test in _GOALS.items() if test(case)}
        ragged = {"query_start"} if case.query_len != 1 or not self.ragged else set()
        return super().reached(case) | met | ragged

    def conditions(self, case: A) -> Iterator[Condition[A]]:
        yield from shrink.hazards(case)
        yield from super().conditions(case)
        yield from shrink.features(case)

    def plainer(self, case: A) -> Iterator[A]:
        return shrink.plainer(case)

    def smaller(self, case: A) -> Iterator[tuple[str, A]]:
        yield from shrink.smaller(case)
        yield from self.smaller_pool(case)

    def reconfigure(self, case: A, axis: str, value: object) -> A:
        if axis == "query_len" and isinstance(value, int):
            case = case.with_lengths((value, max(total, value)) for total in case.seq_lens)
            return case.but(padding_rows=value * case.padding_seqs)
        case = super().reconfigure(case, axis, value)
        return case.but(
            q_scale=case.q_scale if case.cache_dtype in QUANTISED else None,
            alibi_slopes=case.alibi_slopes and (case.alibi_slopes * case.q_heads)[: case.q_heads],
            sinks=case.sinks and (case.sinks * case.q_heads)[: case.q_heads],
        )

    def nearby(self, case: A) -> Iterator[tuple[str, A]]:
        return shrink.nearby(case)

    def describe(self, case: A) -> str:
        sizes = [
            counted(case.num_seqs, "sequence"),
            counted(sum(case.query_lens), "query", "queries"),
            counted(sum(case.seq_lens), "key"),
        ]
        if 1 < case.num_seqs <= 6:
            sizes[2] += f" (as {', '.join(f'{new} on {total}' for new, total in case.lengths)})"
        scalars = {"softcap": case.softcap, "scale": case.scale, "output_scale": case.output_scale}
        features = [word for mask in case.masks for word in mask.words()]
        features += [f"{name} {value:.6g}" for name, value in scalars.items() if value is not None]
        features += [name for name in PER_HEAD if getattr(case, name)]
        if case.peak > 50:
            features.append(f"logits near {case.peak:,.0f}")
        pool = self.describe_pool(case, heads_in_words(*case.heads))
        return ", ".join([*sizes, pool, *features, self.values_in_words(case)])

    def parse(self, recipe: Mapping[str, object]) -> A:
        case = super().parse(recipe)
        choose("probe", case.probe, PROBES)
        return case

    def build(self, case: A) -> Batch:
        return build(case)

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, object]:
        if self.kernel.names(*CACHES):
            fill(Pool(memory, self.layout, inputs.case, inputs.placement), inputs)
        return arguments(inputs, self.waived)

    def laws(self) -> Sequence[Law]:
        chunks = "chunk_invariant", "chunked against whole", laws.chunked_against_whole
        return [
            self.measuring("page_invariant", "pages moved", laws.pages_moved),
            self.measuring("batch_invariant", "alone against batched", laws.alone_against_batched),
            *([self.measuring(*chunks)] if self.ragged else []),
        ]

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        coded = violation.evidence["inputs"].case.output_scale  # too coarse to read weights from
        return None if coded else explain(self, violation, caller)

    def keys_seen(self, violation: Violation, caller: Caller) -> Keys | None:
        coded = violation.evidence["inputs"].case.output_scale
        return None if coded else keys_seen(self, violation, caller)

    def from_arguments(
        self, arguments: Mapping[str, object], returned: object
    ) -> tuple[Batch, Outputs]:
        batch = self.batch_of(arguments)
        outputs = match_results(returned, self.results(batch), {})
        return batch, {name: tensor.cpu() for name, tensor in outputs.items()}

    def batch_of(self, arguments: Mapping[str, object]) -> Batch:
        """The sequences of a caller's own call."""
        q = self.given(arguments, "q", 3)
        caches = [self.given(arguments, name) for name in cache_names(self.layout)]
        k, v = self.adopt_cache(caches, q.shape[2], arguments)
        require(
            q.itemsize > 1 or "dtype" in arguments, "with a quantised q, pass the output's dtype="
        )
        v = v if v.numel() else k  # a latent cache's values are the first lanes of its keys
        outline = self.outline(q, k, v, arguments)
        case = cast(A, outline.case.but(page_size=k.shape[1]))
        return adopt.gathered(outline, q, self.adopt_sides(case, len(k), arguments))

    def outline(
        self, q: Tensor, k: Tensor, v: Tensor, arguments: Mapping[str, object]
    ) -> adopt.Outline:
        """A caller's own call, but for its values. `k` and `v` view the cache."""
        given, lanes = table_form(arguments, k.shape[1]), v.shape[3]
        table, seq_lens = self.given(given, "block_table", 2), self.given(given, "seq_lens", 1)
        if self.options.query_lens:
            given["max_query_len"] = len(q) // len(seq_lens)
        own = {"value_size": None if lanes == q.shape[2] else lanes, **self.own_fields(given)}
        own |= self.format_fields(v, given)
        case, placement = adopt.outline(
            q, k, table, seq_lens, given, lambda **fields: self.case_type(**fields | own)
        )
        stated, lanes = int(number(given, "value_size", 0)), case.v_lanes
        require(stated in (0, lanes), f"value_size is {stated}, but V has heads of {lanes}")
        return adopt.Outline(case, placement, adopt.tables_of(case, given))

    def own_fields(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """The fields that this form adds to the case, from a caller's own call."""
        return {}


def _decodes_first(lengths: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return sorted(lengths, key=lambda pair: pair[0] != 1)


def without(names: Sequence[str], unwanted: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in unwanted)
