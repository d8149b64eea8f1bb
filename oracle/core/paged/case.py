"""A batch of sequences in a pool of pages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self, TypeVar

import torch

from oracle.core.case import MAX_ELEMENTS, Case, require, require_range
from oracle.core.paged.formats import ROWS, CacheFormat, format_of
from oracle.core.paged.formats.rows import Absent
from oracle.core.sizes import fewer, sublists
from oracle.declare import (
    DTYPES,
    FOUR_BITS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_PAGE_SIZE,
    QUANTISED,
    SCALES,
    choose,
)

MAX_SEQUENCES = 2**20
MAX_SEQ_LEN = 2**24
MAX_POOL_ELEMENTS = 2**35
FILLS = ("large", "nan", "inf")
HEAD_SCALES = ("k_head_scales", "v_head_scales")
PACKED = (*FOUR_BITS, *ROWS)  # the cache dtypes whose tensors are bytes
_FEW = 6  # sequences that are shortened one by one

Lengths = tuple[int, int]  # a sequence's new tokens, and all its tokens


@dataclass(frozen=True, kw_only=True)
class PagedCase(Case):
    """Sequence s has `seq_lens[s]` tokens, of which the last `query_lens[s]` are new."""

    heads: tuple[int, int]
    head_size: int
    page_size: int
    query_lens: tuple[int, ...]
    seq_lens: tuple[int, ...]
    value_size: int | None = None  # of a head of V, unless it is the usual one
    cache_dtype: str = "auto"
    k_scale: float = 1.0
    v_scale: float = 1.0
    idle_scales: dict[str, float] = field(default_factory=dict)  # given, and to be ignored
    k_head_scales: tuple[float, ...] | None = None
    v_head_scales: tuple[float, ...] | None = None
    token_scales: bool = False  # an 8-bit cache has a scale for each token and head
    powers_of_two: bool = False  # those scales are, so that the dtype holds every cached value
    signs: tuple[int, ...] | None = None  # of an int4 cache's rotation
    mixed_sizes: bool = False  # the cached rows, or their blocks, differ in size
    unused: str = "large"  # what the slots without a token hold
    page_seed: int | None = None  # shuffles the pages
    shared_pages: int = 0  # of a common prefix
    spare_columns: int = 0  # of the table
    min_page: int = 0  # most pages in use have at least this id...
    min_offset: int = 0  # ...and start at least this many elements into the pool

    @property
    def q_heads(self) -> int:
        return self.heads[0]

    @property
    def kv_heads(self) -> int:
        return self.heads[1]

    @property
    def v_lanes(self) -> int:
        """The size of a head of V."""
        return self.value_size or self.head_size

    @property
    def stored_as(self) -> str:
        """The cache dtype, with "auto" spelt out."""
        return self.dtype if self.cache_dtype == "auto" else self.cache_dtype

    @property
    def formats(self) -> tuple[CacheFormat, CacheFormat]:
        """Those of K and of V."""
        name, both = self.stored_as, (self.token_scales, self.powers_of_two, self.signs)
        k = format_of(name, self.k_scale, self.k_head_scales, *both)
        return k, Absent() if name in ROWS else format_of(
            name, self.v_scale, self.v_head_scales, *both
        )

    @property
    def scaling(self) -> str:
        """In words, what its cache dtype leaves open of its format."""
        if self.k_head_scales:
            return "scales by head"
        if self.token_scales:
            return "scales by token and head"
        return "a rotation" if self.signs else "a plain cache"

    @property
    def stored(self) -> torch.dtype:
        """The dtype of the cache's tensors."""
        return format_of(self.stored_as).dtype

    @property
    def quantised(self) -> bool:
        return self.cache_dtype not in ("auto", *DTYPES)

    def is_idle(self, scale: str) -> bool:
        """Whether the tensor that has this scale is not quantised."""
        return not self.quantised

    def given_scale(self, scale: str) -> float:
        """What a kernel gets."""
        own = getattr(self, scale) or 1.0
        return self.idle_scales.get(scale, own) if self.is_idle(scale) else own

    @property
    def key_size(self) -> float:
        """About how large the stored keys are."""
        return 1.0

    @property
    def lengths(self) -> list[Lengths]:
        return list(zip(self.query_lens, self.seq_lens, strict=True))

    @property
    def rows(self) -> int:
        """The rows of the tensors that have one for each new token, padding included."""
        return sum(self.query_lens)

    @property
    def past_lens(self) -> list[int]:
        return [total - new for new, total in self.lengths]

    @property
    def max_query_len(self) -> int:
        return max(self.query_lens)

    @property
    def max_seq_len(self) -> int:
        return max(self.seq_lens)

    @property
    def page_elements(self) -> int:
        return self.page_size * self.kv_heads * format_of(self.stored_as).width(self.head_size)

    @property
    def first_page(self) -> int:
        return max(self.min_page, -(-self.min_offset // self.page_elements))

    @property
    def unused_elements(self) -> int:
        return self.first_page * self.page_elements

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def with_lengths(self, lengths: Iterable[Lengths]) -> Self:
        query_lens, seq_lens = zip(*lengths, strict=True)
        return self.but(query_lens=query_lens, seq_lens=seq_lens)

    def validate(self) -> None:
        super().validate()
        choose("cache dtype", self.cache_dtype, ("auto", *DTYPES, *QUANTISED, *PACKED))
        choose("fill of unused slots", self.unused, FILLS)
        require_range("the number of query heads", self.q_heads, 1, MAX_HEADS)
        require_range("the number of KV heads", self.kv_heads, 1, MAX_HEADS)
        require(self.q_heads % self.kv_heads == 0, "the KV heads must divide the query heads")
        require_range("head_size", self.head_size, 1, MAX_HEAD_SIZE)
        if self.value_size is not None:
            require_range("value_size", self.value_size, 1, self.head_size)
        require_range("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        require_range("the number of sequences", len(self.seq_lens), 1, MAX_SEQUENCES)
        require(len(self.query_lens) == len(self.seq_lens), "query_lens must match seq_lens")
        for query_len, seq_len in set(self.lengths):
            require_range("a sequence's length", seq_len, 0, MAX_SEQ_LEN)
            require_range("a sequence's number of new tokens", query_len, 0, max(seq_len, 1))
        self._validate_format()
        for name in ("shared_pages", "spare_columns", "min_page", "min_offset"):
            require_range(name, getattr(self, name), 0, MAX_POOL_ELEMENTS)
        used = sum(map(self.pages, self.seq_lens))
        table = len(self.seq_lens) * (self.pages(self.max_seq_len) + self.spare_columns)
        require_range("the size of the table", table, 0, MAX_ELEMENTS // 16)
        require_range("the size of the pages in use", used * self.page_elements, 0, MAX_ELEMENTS)
        require_range("the last page's id", self.first_page + used, 0, 2**31 - 8)
        pool = (self.first_page + used) * self.page_elements
        require_range("the size of the pool", pool, 0, MAX_POOL_ELEMENTS)

    def _validate_format(self) -> None:
        name, by_head = self.stored_as, self.k_head_scales or self.v_head_scales
        for scale in ("k_scale", "v_scale"):
            require_range(scale, getattr(self, scale), 2.0**-100, 2.0**100)
        for scale, value in self.idle_scales.items():
            require_range(choose("scale", scale, SCALES), value, 2.0**-100, 2.0**100)
        for side in HEAD_SCALES if by_head else ():
            scales = getattr(self, side) or ()
            require(len(scales) == self.kv_heads, f"{side} needs one scale for each KV head")
            for each in scales:
                require_range(side, each, 2.0**-100, 2.0**100)
        if by_head or self.token_scales:
            require(name in QUANTISED, f"a cache of {name} cannot have {self.scaling}")
        alone = (self.k_scale, self.v_scale) == (1, 1) and not (by_head and self.token_scales)
        one_kind = self.formats[0].plain or name.startswith("nvfp4") or alone
        require(one_kind, f"this cache of {name} has scales of its own, and takes no others")
        for each, lanes in zip(self.formats, (self.head_size, self.v_lanes), strict=True):
            require(each.holds(lanes), f"{name} cannot hold heads of {lanes}")
        require(name not in ROWS or self.kv_heads == 1, f"{name} has one KV head")
        if self.signs:
            fits = name == "int4" and len(self.signs) == self.head_size == self.v_lanes
            require(fits, "a rotation needs an int4 cache, and a sign for each lane of K and of V")
            require(set(self.signs) <= {1, -1}, "a sign must be 1 or -1")


P = TypeVar("P", bound=PagedCase)


def smaller_batches(
    lengths: list[Lengths], steps: list[int]
) -> Iterator[tuple[str, list[Lengths]]]:
    """Fewer sequences, fewer new tokens and fewer tokens, each under the name of what shrank."""
    for batch in sublists(lengths):
        yield "sequences", batch
    longest = sorted(range(len(lengths)), key=lambda s: -lengths[s][1])
    if len(lengths) > 1:
        news = sum(new for new, _ in lengths)
        yield "sequences", [(news, max(news, lengths[longest[0]][1]))]
        for most in (1, 2, *steps):
            short = [(min(new, most), min(total, most)) for new, total in lengths]
            for batch in (short, _with(short, longest[0], lengths[longest[0]])):
                if batch != lengths:
                    yield "all sequences", batch
    for s in sorted(longest[:_FEW]):
        new, total = lengths[s]
        for count in fewer(new, 1, steps):
            yield f"new tokens of {s}", _with(lengths, s, (count, total))
        for count in fewer(total, min(new, 1), [*steps, *(new + step for step in (0, *steps))]):
            yield f"tokens of {s}", _with(lengths, s, (min(new, count), count))


def _with(lengths: list[Lengths], s: int, replacement: Lengths) -> list[Lengths]:
    return [*lengths[:s], replacement, *lengths[s + 1 :]]
