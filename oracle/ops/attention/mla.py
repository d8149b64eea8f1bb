"""`mla_attention`: one cache for all heads, whose rows are the keys and begin with the values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from oracle.core.case import require, require_range
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config
from oracle.core.paged.formats.rows import ROWS, VALUE_LANES
from oracle.core.paged.forms import number
from oracle.core.paged.pool import Pool
from oracle.core.sizes import Size, chance, edgy
from oracle.core.views import ROW_VIEWS
from oracle.declare import UsageError
from oracle.ops.attention.adopt import Outline, by_position
from oracle.ops.attention.arguments import arguments, fill
from oracle.ops.attention.batch import Batch, build
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.masks.mask import Mask
from oracle.ops.attention.masks.selection import MODELS_TOPK, LatentSelection, Selection
from oracle.ops.attention.masks.spans import Row
from oracle.ops.attention.op import UNPAGED, PagedAttention, without
from oracle.ops.attention.probes import PROBES, Canvas, Probe, normal_values
from oracle.reference.layouts import Layout
from oracle.spec.definition import op

_LISTS = Selection.argument_names()
_WIDTHS = (48, 80, 96, 96, 160, 192, 288, 320, 576, 576)
_Q_HEADS = (1, 2, 2, 3, 4, 4, 5, 8, 16, 16, 20, 32, 40, 128)


@dataclass(frozen=True, kw_only=True)
class MlaCase(AttentionCase):
    """`head_size` is the cache's width. One cache has one scale, so `v_scale` follows `k_scale`."""

    topk: int | None = None  # set for sparse MLA
    sparser: bool = False
    holes: bool = False
    unsorted: bool = False
    empty_rows: bool = False

    latent = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "v_scale", self.k_scale)
        object.__setattr__(self, "v_gain", self.k_gain)

    def masks_with(self, spans: Row) -> list[Mask]:
        if self.topk is None:
            return super().masks_with(spans)
        rows = self.topk, self.sparser, self.holes, self.unsorted
        selection = LatentSelection(*rows, not self.causal, bool(self.window), self.empty_rows)
        return [*super().masks_with(spans), selection]

    @property
    def v_lanes(self) -> int:
        """By default, the largest power of two below the width."""
        if self.cache_dtype in ROWS:
            return VALUE_LANES
        return self.value_size or 1 << (self.head_size - 1).bit_length() >> 1

    def validate(self) -> None:
        super().validate()
        require(self.kv_heads == 1, "an MLA cache has one KV head")
        require_range(
            "value_size", self.v_lanes, 1, self.head_size - (self.cache_dtype not in ROWS)
        )


def latent_layout(value_size: int) -> Layout:
    return Layout(
        lambda pages, page_size, _, width, *rest: [(pages, page_size, width)],
        lambda _, cache: (cache[:, :, None], cache[:, :, None, :value_size]),
    )


@op
class MlaAttention(PagedAttention[MlaCase]):
    name = "mla_attention"
    case_type = MlaCase
    layouts = (*PagedAttention.layouts, *ROWS)
    takes_scales = False
    features = (*PagedAttention.features, Selection.name)
    arguments = (*without(PagedAttention.arguments, (*UNPAGED, "k_cache", "v_cache")), *_LISTS)
    token_views = {**PagedAttention.token_views, **dict.fromkeys(_LISTS, ROW_VIEWS)}  # noqa: RUF012

    @property
    def sparse(self) -> bool:
        return self.kernel.names(*_LISTS)

    @property
    def layout(self) -> Layout:
        return latent_layout(0)

    @property
    def cache_views(self) -> Sequence[str]:
        return super().cache_views if self.has_rows else ("fused", "spaced", "padded")

    def validate(self) -> None:
        named = f"omit `layout`, or choose from {', '.join(ROWS)}"
        require(
            self.options.layout in ("nhd", *ROWS), f"an MLA cache is [pages, page, width]: {named}"
        )
        require(1 not in self.options.head_sizes, "`head_sizes` are widths, of at least 2")
        for name in filter(self.kernel.names, Selection.excludes if self.sparse else ()):
            raise UsageError(f"a selection of keys never comes with `{name}`: declare two kernels")
        super().validate()

    def facts(self) -> tuple[str, ...]:
        return (*without(super().facts(), _LISTS), "topk")

    def named_features(self) -> list[str]:
        """Either scale is the cache's."""
        named = super().named_features()
        scales = ["k_scale", "v_scale"] if {"k_scale", "v_scale"} & set(named) else []
        return list(dict.fromkeys([*named, *scales, *[Selection.name] * self.sparse]))

    def value_sizes(self) -> Sequence[int]:
        return self.options.value_sizes  # or else `generate` draws some to suit the width

    def axes(self) -> Mapping[str, Sequence[object]]:
        q_heads = [q for q, _ in self.options.heads] or _Q_HEADS
        least = min(self.options.value_sizes, default=0)
        widths = self.options.head_sizes or [n for n in _WIDTHS if n > least] or [least + 64]
        return {**super().axes(), "head_size": widths, "heads": [(q, 1) for q in q_heads]}

    def allows(self, config: Config) -> bool:
        return super().allows(config) and config.get("value_size") != config["head_size"]

    def mismatch(self, case: MlaCase) -> str | None:
        if self.sparse and case.topk is None:
            return "the kernel takes a selection of keys, and the case has none"
        if self.kernel.names("topk_slots") and case.first_page * case.page_size >= 2**30:
            return "the case's slots do not fit in int32"
        return super().mismatch(case)

    def blank(self, rng: Random, config: Config, size: Size) -> MlaCase:
        case = super().blank(rng, config, size)
        if not self.sparse:
            return case
        # A model's full row must be reached with any heads. The kernel reads no more than it.
        roomy = size.tokens > 2 * MODELS_TOPK and size.extreme in ("reach", "context")
        if roomy and case.max_seq_len <= MODELS_TOPK and chance(rng, 0.5):
            new = config.get("query_len") or 1
            total = max(MODELS_TOPK + edgy(rng, 600), new)
            if not self.ragged or "no_prefix" not in self.waived:
                case = case.with_lengths([(new, total)])
        return case.but(topk=1)

    def generate(self, rng: Random, config: Config, size: Size) -> MlaCase:
        case = super().generate(rng, config, size)
        others = [
            case.head_size - rotary for rotary in (16, 32, 64, 128) if 2 * rotary <= case.head_size
        ]
        free = self.kernel.names("value_size") and not (case.value_size or self.has_rows)
        if others and free and chance(rng, 0.25):
            return case.but(value_size=rng.choice(others))
        return case

    def reached(self, case: MlaCase) -> set[str]:
        return super().reached(case) | ({"v_scale"} if case.k_scale != 1 else set())

    def conditions(self, case: MlaCase) -> Iterator[Condition[MlaCase]]:
        return (each for each in super().conditions(case) if each.name != "v_scale")

    def build(self, case: MlaCase) -> Batch:
        batch = build(case, _latent(PROBES[case.probe]))
        sequences = [each._replace(v=each.k[..., : case.v_lanes]) for each in batch.sequences]
        return replace(batch, sequences=sequences)

    def pack(self, inputs: Batch, memory: Memory) -> Mapping[str, object]:
        case = inputs.case
        fill(Pool(memory, latent_layout(case.v_lanes), case, inputs.placement), inputs)
        return arguments(inputs, self.waived)

    def own_fields(self, arguments: Mapping[str, object]) -> dict[str, object]:
        scales = {
            number(arguments, name, 1) for name in ("k_scale", "v_scale") if name in arguments
        }
        require(len(scales) < 2, "an MLA cache has one scale, but k_scale and v_scale differ")
        lanes = int(number(arguments, "value_size", 0))
        topk = 1 if arguments.get(Selection.name) is not None else None
        return {"k_scale": max(scales, default=1.0), "value_size": lanes or None, "topk": topk}

    def outline(self, q: Tensor, k: Tensor, v: Tensor, arguments: Mapping[str, object]) -> Outline:
        if arguments.get("topk_slots") is None or arguments.get(Selection.name) is not None:
            return super().outline(q, k, v, arguments)
        pool, slots = k.shape[:2].numel(), self.given(arguments, "topk_slots", 2)
        rows = torch.empty(pool, 1, *k.shape[2:], dtype=k.dtype, device="meta")
        return super().outline(q, rows, rows, by_position(arguments, slots, pool))


def _latent(probe: Probe) -> Probe:
    """Where a probe has values of its own, they take the first lanes and its keys the rest."""

    def parted(canvas: Canvas) -> Canvas:
        """A row that is all value still has keys in its last 64 lanes."""
        width, lanes = canvas.case.head_size, canvas.case.v_lanes
        lanes -= 64 * (lanes == width)
        case = canvas.case.but(cache_dtype="auto", head_size=width - lanes, value_size=lanes)
        return canvas._replace(case=case)

    def keys(canvas: Canvas) -> Tensor:
        return torch.cat([probe.values(parted(canvas)), probe.keys(parted(canvas))], 2)

    def queries(canvas: Canvas, k: Tensor) -> Tensor:
        lanes = parted(canvas).case.v_lanes
        return torch.nn.functional.pad(probe.queries(parted(canvas), k[..., lanes:]), (lanes, 0))

    def unused(canvas: Canvas) -> Tensor:
        return torch.zeros(canvas.keys, 1, 0)

    if probe.values is normal_values:
        return Probe(probe.keys, probe.queries, unused)
    return Probe(keys, queries, unused)
