"""The recipe of one attention call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from oracle.core.case import MAX_ELEMENTS, require, require_range
from oracle.core.paged.case import FILLS, MAX_SEQUENCES, PagedCase
from oracle.declare import choose
from oracle.ops.attention.masks.causal import Causal
from oracle.ops.attention.masks.mask import Mask
from oracle.ops.attention.masks.window import Window

MAX_LOGIT = 2e4
MAX_PAIRS = 2**42  # of a query head and a key
PADDING_TAILS = ("repeated", "ones", "stale")
PER_HEAD = ("alibi_slopes", "sinks")  # the features with a value for each query head
MASKS = (Causal, Window)  # those that any form of attention may name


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
    softcap: float | None = None
    alibi_slopes: tuple[float, ...] | None = None
    sinks: tuple[float, ...] | None = None
    q_scale: float | None = None  # set when q is in the cache's dtype
    outside_window: str | None = None  # replaces the tokens that have left every window
    variety: int = 0  # if set, sequences of one length take turns with this many contents
    padding_seqs: int = 0  # past num_seqs
    padding_rows: int = 0
    padding_tail: str = "repeated"  # what query_start holds past num_seqs

    @property
    def masks(self) -> list[Mask]:
        """A query sees the keys that all of these show."""
        return [Causal(self.causal), Window(self.window)]

    @property
    def ordinary(self) -> bool:
        """Whether the values are a caller's own, and not a probe."""
        return self.probe == "recorded"

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale

    @property
    def v_lanes(self) -> int:
        """The size of a value, and of a head of the output."""
        return self.head_size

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
        firsts = {(new, n): self.span(n - new, n).start for new, n in set(self.lengths) if new}
        return [firsts.get(pair, 0) for pair in self.lengths]

    @property
    def steps(self) -> list[int]:
        """The lengths at whose multiples something changes."""
        return [self.page_size, *(step for mask in self.masks for step in mask.steps())]

    def span(self, position: int, keys: int, queries: int = 1) -> range:
        """The keys outside of which the queries from this position on see nothing."""
        start = max(0, *(mask.oldest(position) for mask in self.masks))
        return range(start, min(mask.stop(position + queries - 1, keys) for mask in self.masks))

    def validate(self) -> None:
        super().validate()
        require(any(new and total for new, total in self.lengths), "no query has a key")
        require_range("peak", self.peak, 0, MAX_LOGIT)
        for name in ("k_gain", "v_gain", "scale", "softcap", "q_scale"):
            if (value := getattr(self, name)) is not None:
                require_range(name, value, 2.0**-100, 2.0**100)
        for name in PER_HEAD:
            values = getattr(self, name)
            require(values is None or len(values) == self.q_heads, f"{name} needs one a query head")
        choose("fill outside the window", self.outside_window or "large", FILLS)
        choose("padding tail", self.padding_tail, PADDING_TAILS)
        require_range("variety", self.variety, 0, MAX_SEQUENCES)
        require_range("padding_seqs", self.padding_seqs, 0, MAX_SEQUENCES)
        require_range("padding_rows", self.padding_rows, 0, MAX_SEQUENCES)
        require_range("the size of q", self.rows * self.q_heads * self.head_size, 0, MAX_ELEMENTS)
        pairs = self.q_heads * sum(new * total for new, total in self.lengths)
        require_range("the number of logits", pairs, 0, MAX_PAIRS)
        for mask in self.masks:
            mask.validate(self)


A = TypeVar("A", bound=AttentionCase)
