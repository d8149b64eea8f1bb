"""The recipe of one attention call."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import torch

from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.paged.case import FILLS, MAX_SEQUENCES, Lengths, PagedCase
from oracle.declare import choose
from oracle.ops.attention.masks.causal import Causal
from oracle.ops.attention.masks.chunks import Chunks
from oracle.ops.attention.masks.custom import CustomMask
from oracle.ops.attention.masks.mask import Mask
from oracle.ops.attention.masks.spans import Row, Spans, carried
from oracle.ops.attention.masks.window import Window

MAX_LOGIT = 2e4
MAX_PAIRS = 2**42  # of a query head and a key
PADDING_TAILS = ("repeated", "ones", "stale")
PER_HEAD = ("alibi_slopes", "sinks")  # the features with a value for each query head
MASKS = (Causal, Window, Spans, Chunks, CustomMask)  # those that a kernel may name


@dataclass(frozen=True, kw_only=True)
class AttentionCase(PagedCase):
    """`probe` shapes q, K and V. Logits are about `peak` in size, stored K and V their gains."""

    probe: str = "census"
    peak: float = 1.0
    k_gain: float = 1.0
    v_gain: float = 1.0
    scale: float | None = None
    causal: bool = True
    window: int | None = None
    spans: tuple[Row, ...] | None = None  # a row for each sequence
    window_cuts_spans: bool = False
    chunk_size: int | None = None
    lookback: int = 0
    mask: str | None = None  # the pattern of a custom mask
    mask_hides_prefix: bool = False
    mask_shows_later: bool = False
    softcap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    sinks: tuple[float, ...] | None = None
    q_scale: float | None = None  # set when q is in the cache's dtype
    output_scale: float | None = None  # set when `out` holds e4m3 codes
    outside_window: str | None = None  # replaces the tokens that have left every window or chunk
    outside_mask: str | None = None  # replaces those that a table hides from every query
    variety: int = 0  # if set, sequences of one length take turns with this many contents
    padding_seqs: int = 0  # past num_seqs
    padding_rows: int = 0
    padding_tail: str = "repeated"  # what query_start holds past num_seqs

    latent: ClassVar[bool] = False  # the values are the first lanes of the keys

    def __post_init__(self) -> None:
        if self.window_cuts_spans and (self.spans is None or self.window is None):
            object.__setattr__(self, "window_cuts_spans", False)
        if self.lookback and self.chunk_size is None:
            object.__setattr__(self, "lookback", 0)
        for name in PER_HEAD:  # the reference takes them as the kernel does
            if name in self.other_dtypes and (values := getattr(self, name)):
                kept = torch.tensor(values).to(self.kept_in(name))
                object.__setattr__(self, name, tuple(kept.tolist()))

    def is_idle(self, scale: str) -> bool:
        return self.q_scale is None if scale == "q_scale" else super().is_idle(scale)

    @property
    def masks(self) -> list[Mask]:
        return self.masks_with(())

    def masks_with(self, spans: Row) -> list[Mask]:
        """The masks of a sequence that has these spans."""
        return [
            Causal(self.causal, replaced=self.mask is not None),
            Window(self.window),
            Spans(self.spans, spans, self.window, self.window_cuts_spans),
            Chunks(self.chunk_size, self.lookback, self.causal),
            CustomMask(self.mask, self.mask_hides_prefix, self.mask_shows_later),
        ]

    @property
    def span_rows(self) -> tuple[Row, ...]:
        """Each sequence's spans."""
        return self.spans or ((),) * self.num_seqs

    @property
    def hides_any_slot(self) -> bool:
        """Whether a table may hide a key from every query of its sequence."""
        return any(mask.hides_slots(self) for mask in self.masks)

    @property
    def query_len(self) -> int | None:
        """The number of queries, if every sequence has the same."""
        return self.query_lens[0] if len(set(self.query_lens)) == 1 else None

    @property
    def ordinary(self) -> bool:
        """Whether the values are a caller's own, and not a probe. int4 has only its own bound."""
        return self.probe == "recorded" and self.cache_dtype != "int4"

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    @property
    def key_size(self) -> float:
        return self.k_gain

    @property
    def num_seqs(self) -> int:
        return len(self.seq_lens)

    @property
    def rows(self) -> int:
        return sum(self.query_lens) + self.padding_rows

    @property
    def forgotten(self) -> list[int]:
        """For each sequence, how many of its first tokens no query can see any longer."""
        kinds = list(zip(self.query_lens, self.seq_lens, self.span_rows, strict=True))
        firsts = {
            (new, total, spans): self.key_range(total - new, total, new, spans).start
            for new, total, spans in set(kinds)
            if new
        }
        return [firsts.get(kind, 0) for kind in kinds]

    @property
    def steps(self) -> list[int]:
        """The lengths at whose multiples something changes."""
        return [self.page_size, *(step for mask in self.masks for step in mask.steps())]

    def key_range(self, position: int, keys: int, queries: int = 1, spans: Row = ()) -> range:
        """The keys outside of which the queries from this position on see nothing."""
        masks, asking = self.masks_with(spans), range(position, position + queries)
        start = max(0, *(mask.oldest(position) for mask in masks))
        seen = range(start, min(mask.stop(asking.stop - 1, keys) for mask in masks))
        for mask in masks:
            seen = mask.widened(seen, asking, keys)
        return seen

    def with_lengths(self, lengths: Iterable[Lengths]) -> Self:
        other = super().with_lengths(lengths)
        if self.spans is None:
            return other
        return other.but(spans=carried(self.spans, self.lengths, other.lengths))

    def validate(self) -> None:
        super().validate()
        require(any(new and total for new, total in self.lengths), "no query has a key")
        require_range("peak", self.peak, 0, MAX_LOGIT)
        for name in ("k_gain", "v_gain", "scale", "softcap", "q_scale", "output_scale"):
            if (value := getattr(self, name)) is not None:
                require_range(name, value, 2.0**-100, 2.0**100)
        for name in PER_HEAD:
            values = getattr(self, name)
            require(values is None or len(values) == self.q_heads, f"{name} needs one a query head")
        choose("fill outside the window", self.outside_window or "large", FILLS)
        choose("fill outside the mask", self.outside_mask or "large", FILLS)
        choose("padding tail", self.padding_tail, PADDING_TAILS)
        require_range("variety", self.variety, 0, MAX_SEQUENCES)
        require_range("padding_seqs", self.padding_seqs, 0, MAX_SEQUENCES)
        require_range("padding_rows", self.padding_rows, 0, MAX_SEQUENCES)
        require_range("the size of q", self.rows * self.q_heads * self.head_size, 0, MAX_ELEMENTS)
        pairs = self.q_heads * sum(new * total for new, total in self.lengths)
        require_range("the number of logits", pairs, 0, MAX_PAIRS)
        for mask in self.masks:
            mask.validate(self)
            for other in mask.excludes if mask.irregular else ():
                require(getattr(self, other) is None, f"{mask.name} cannot be used with {other}")


A = TypeVar("A", bound=AttentionCase)
