"""The part of an op that concerns its pool: sizes, layout, scales, pages and their hazards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from random import Random

from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import as_float32
from oracle.core.op import Condition, Config, Inputs, Op
from oracle.core.paged.case import P, PagedCase
from oracle.core.paged.formats import format_of
from oracle.core.paged.forms import ALIASES, number
from oracle.core.paged.placement import shared_prefix
from oracle.core.paged.pool import Side, cache_names, cache_results, sides
from oracle.core.sizes import HEAD_SIZES, HEADS, PAGE_SIZES, Size, chance, counted
from oracle.declare import FOUR_BITS, MAX_HEADS, QUANTISED, SCALES, UsageError, choose, dtype_name
from oracle.reference.layouts import LAYOUTS, CacheShape, Layout

CACHES = ("k_cache", "v_cache", "kv_cache")
POOL_GOALS = ("page ids past 2^16", "offsets past 2^31", "offsets past 2^32")
_HIGH_PAGE_POOL = 2**28
_VALUE_SIZES = (16, 32, 32, 48, 64, 64, 96, 128, 128, 128)


class PagedOp(Op[P, Inputs]):
    """An op on a paged cache. If it has the argument `value_size`, V may be narrower than K."""

    @property
    def layout(self) -> Layout:
        return LAYOUTS[choose("layout", self.options.layout, LAYOUTS)]

    @property
    def cache_views(self) -> Sequence[str]:
        """Engines space the pages of any layout, and slice or transpose only the plain ones."""
        plain = self.options.layout in ("nhd", "hnd", "hnd_fused", "nhd_fused")
        return ("fused", "fused", "spaced", *(("padded", "permuted") if plain else ()))

    def validate(self) -> None:
        super().validate()
        names = cache_names(self.layout)
        for name in set(CACHES) - set(names):
            complaint = f"the layout {self.options.layout!r} has no `{name}`"
            remedy = f"take {' and '.join(names)}, or declare another layout"
            require(not self.kernel.names(name), f"{complaint}: {remedy}")
        for dtype in set(FOUR_BITS).intersection(self.options.cache_dtypes):
            require("k_block_scales" in self.arguments, f"{self.name} has no caches of {dtype}")
        if self.options.value_sizes:
            self._validate_value_sizes()

    def _validate_value_sizes(self) -> None:
        """Each size of K that is declared needs one of V, and each of V one of K."""
        require("value_size" in self.arguments, f"{self.name} has no option `value_sizes`")
        heads, values = self.axes()["head_size"], self.options.value_sizes
        plain = {"dtype": "float32", "cache_dtype": "auto", "page_size": 16}
        sizes = [plain | {"head_size": k, "value_size": v} for k in heads for v in values]
        possible = [each for each in sizes if self.allows(each)]
        for axis, wanted in (("value_size", values), ("head_size", self.options.head_sizes)):
            for size in wanted:
                require(
                    any(each[axis] == size for each in possible),
                    f"the {axis} {size} goes with no size of the other head: V may not be wider"
                    " than K, nor narrower in a layout that stacks or interleaves them",
                )

    def facts(self) -> tuple[str, ...]:
        sizes = ("q_heads", "kv_heads", "head_size", "page_size", "max_query_len", "max_seq_len")
        return (*sizes, "value_size", "cache_dtype", *super().facts())

    def fact(self, case: P, name: str) -> object:
        resolved = case.but(cache_dtype=case.stored_as, value_size=case.v_lanes)
        return super().fact(resolved, name)

    def named_features(self) -> list[str]:
        named = {ALIASES.get(name, name) for name in self.kernel.wants}
        return [feature for feature in self.features if feature in named]

    def untested(self) -> list[str]:
        named, ignored = self.named_features(), self.options.ignored_scales
        unscaled = [name for name in self._idle_scales() if name in named and name not in ignored]
        mixed = "q_scale" in named and "q_scale" not in (*ignored, *unscaled)
        return super().untested() + unscaled + ["ignored_scales"] * mixed

    def ignorable_scales(self) -> Sequence[str]:
        return [name for name in SCALES if name in self.named_features()]

    def axes(self) -> Mapping[str, Sequence[object]]:
        options, values = self.options, self.value_sizes()
        least = min(options.value_sizes, default=0)
        return {
            "dtype": options.dtypes,
            "cache_dtype": options.cache_dtypes,
            "head_size": options.head_sizes or [n for n in HEAD_SIZES if n >= least] or [least],
            "page_size": options.page_sizes or PAGE_SIZES,
            "heads": options.heads or HEADS,
            **({"value_size": values} if values else {}),
        }

    def value_sizes(self) -> Sequence[int]:
        """The sizes of V to draw. There are none unless the kernel declares or names them."""
        if self.options.value_sizes or not self.kernel.names("value_size"):
            return self.options.value_sizes
        heads = self.options.head_sizes or HEAD_SIZES
        return [*(size for size in _VALUE_SIZES if size <= max(heads)), *dict.fromkeys(heads)]

    def config(self, case: P) -> Config:
        return super().config(case.but(value_size=case.v_lanes))

    def allows(self, config: Config) -> bool:
        dtype, cache_dtype = config["dtype"], config["cache_dtype"]
        if cache_dtype in self.options.dtypes and cache_dtype != dtype:
            return False  # the name of one of the kernel's dtypes stands for "not quantised"
        stored, k = format_of(dtype if cache_dtype == "auto" else cache_dtype), config["head_size"]
        v, itemsize = config.get("value_size") or k, stored.dtype.itemsize
        try:
            self.layout.shapes(
                1, config["page_size"], 1, stored.width(k), itemsize, stored.width(v)
            )
        except ValueError:
            return False
        return v <= k and stored.holds(k) and (stored.holds(v) or cache_dtype not in FOUR_BITS)

    def mismatch(self, case: P) -> str | None:
        listed = self.options.cache_dtypes
        if case.stored_as == case.dtype:  # either spelling of "not quantised"
            case = case.but(cache_dtype="auto" if "auto" in listed else case.dtype)
        usual = case.v_lanes == case.but(value_size=None).v_lanes
        if not (usual or self.options.value_sizes or self.kernel.names("value_size")):
            return "the case uses value_size, which the kernel does not name"
        if not self.allows(self.config(case)):
            return f"the layout {self.options.layout!r} cannot hold the case's heads and dtype"
        for name in filter(case.is_idle, case.idle_scales.keys() - self.options.ignored_scales):
            return f"the case has a {name} to ignore, which `ignored_scales` does not list"
        return super().mismatch(case)

    def cost(self, config: Config) -> float:
        return sum(config["heads"]) * config["head_size"]

    def geometry(self, config: Config) -> Config:
        """The fields of a case that a configuration fixes."""
        return {axis: config[axis] for axis in PagedOp.axes(self)}

    def draw(self, rng: Random, config: Config, size: Size) -> P:
        case = super().draw(rng, config, size)
        idle = [x for x in self.options.ignored_scales if case.is_idle(x) and chance(rng, 0.8)]
        sizes = {name: rng.uniform(1, 2) * 2.0 ** rng.choice((-7, -5, -3, 2)) for name in idle}
        return case.but(idle_scales={name: as_float32(x) for name, x in sizes.items()})

    def draw_pool(self, rng: Random, case: P, views: Mapping[str, Sequence[str]]) -> P:
        """The case with its pages, scales and strides drawn. `views` are those of its tokens."""
        choices = {
            **views,
            **dict.fromkeys(CACHES, self.cache_views),
            "block_table": ["fused", "spaced"],
        }
        # A plain kernel gathers the whole table, once for each query head.
        widest = 2**22 // (len(case.seq_lens) * case.page_size * case.q_heads * case.head_size) + 1
        case = case.but(
            seed=rng.randrange(2**31),
            views=self.draw_views(rng, choices),
            unused=rng.choice(("large", "nan", "nan", "nan", "inf")),
            page_seed=rng.randrange(2**31) if chance(rng, 0.85) else None,
            spare_columns=rng.choice([n for n in (0, 0, 1, 2, 5, 16, 70) if n <= widest]),
            **{name: self.draw_scale(rng, case, name) for name in ("k_scale", "v_scale")},
        )
        if self.device not in ("cpu", "cuda") or not chance(rng, 0.12):
            return case
        if chance(rng, 0.4):
            ids = [
                n for n in (300, 2**15, 2**16, 2**17) if n * case.page_elements <= _HIGH_PAGE_POOL
            ]
            return case.but(min_page=rng.choice(ids[-2:] + ids)) if ids else case
        if self.device == "cuda" and chance(rng, 0.6):  # real gigabytes, one case at a time
            return case
        if chance(rng, 0.25):  # dense, to keep to 20 GB on a GPU
            dense = {name: view for name, view in case.views.items() if name not in CACHES}
            return case.but(min_offset=2**32, views=dense)
        return case.but(min_offset=2**31)

    def draw_scale(self, rng: Random, case: P, name: str) -> float:
        """Mostly a scale for which ignoring, swapping or rounding it changes the answer."""
        named = self.takes_scale(case.cache_dtype) and name in self.named_features()
        if not named or not chance(rng, 0.9):
            return 1.0
        if chance(rng, 0.2):
            return 2.0 ** rng.randint(-4, 2)
        return as_float32(rng.uniform(1, 2) * 2.0 ** rng.randint(-7, 1))

    def reconfigure(self, case: P, axis: str, value: object) -> P:
        case = super().reconfigure(case, axis, value)
        if axis == "head_size" and case.v_lanes > case.head_size:
            case = case.but(value_size=case.head_size)
        if case.cache_dtype in self.options.dtypes:
            case = case.but(cache_dtype=case.dtype)
        return case if self.takes_scale(case.cache_dtype) else case.but(k_scale=1.0, v_scale=1.0)

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if case.unused != "large" and case.formats[0].holds_nan:
            phrase = f"{'NaN' if case.unused == 'nan' else 'infinity'} in the unused slots"
            yield Condition("stale_slots", phrase, case.but(unused="large"), "finite_unused_slots")
        if case.min_offset:
            phrase = f"pages past element 2^{case.min_offset.bit_length() - 1} of the pool"
            yield Condition("big_pool", phrase, case.but(min_offset=0), "small_pool")
        if case.min_page:
            waiver = "small_pool" if case.sparse_pool or case.min_page >= 2**15 else None
            phrase = f"page ids from {case.min_page:,} on"
            yield Condition("high_pages", phrase, case.but(min_page=0), waiver)
        yield from super().conditions(case)
        if case.v_lanes != (usual := case.but(value_size=None).v_lanes):
            phrase = f"a value_size other than {usual}"
            yield Condition("value_size", phrase, case.but(value_size=usual))
        if any(shared_prefix(case)[1]):
            phrase = "pages that sequences share"
            yield Condition("shared_pages", phrase, case.but(shared_pages=0), "no_prefix")
        if case.spare_columns:
            yield Condition("wide_table", "a table wider than needed", case.but(spare_columns=0))
        if case.page_seed is not None:
            yield Condition("shuffled_pages", "pages out of order", case.but(page_seed=None))
        for name in ("k_scale", "v_scale"):
            if getattr(case, name) != 1:
                yield Condition(name, f"a {name} other than 1", case.but(**{name: 1.0}))
        for name in filter(case.is_idle, case.idle_scales):
            phrase = f"a {name} other than 1 beside a {name[0]} that is not quantised"
            rest = {other: x for other, x in case.idle_scales.items() if other != name}
            yield Condition(f"idle_{name}", phrase, case.but(idle_scales=rest))

    def smaller_pool(self, case: P) -> Iterator[tuple[str, P]]:
        if case.min_offset > 2**31:
            yield "pool", case.but(min_offset=2**31)
        for min_page in (1, 2**7, 2**8, 2**15, 2**16):
            # What fails far into the pool may need only a high id, at which no offset overflows.
            near = min_page < case.first_page and min_page * case.page_elements < 2**28
            if near or min_page < case.min_page:
                yield "pool", case.but(min_page=min_page, min_offset=0)
        for name in ("spare_columns", "shared_pages"):
            if getattr(case, name) > 1:
                yield name, case.but(**{name: 1})
        if case.unused == "inf":
            yield "unused", case.but(unused="nan")

    def twin(self, case: P) -> P:
        return super().twin(case).but(page_seed=(case.page_seed or 0) + 1)

    def reached(self, case: P) -> set[str]:
        offset = case.unused_elements
        met = (case.first_page >= 2**16, offset >= 2**31, offset >= 2**32)
        goals = {goal for goal, reached in zip(POOL_GOALS, met, strict=True) if reached}
        return {*goals, *self._idle_scales(), *filter(case.is_idle, case.idle_scales)}

    def takes_scale(self, cache_dtype: str) -> bool:
        """Whether `k_scale` and `v_scale` apply to such a cache."""
        return cache_dtype in QUANTISED

    def _idle_scales(self) -> list[str]:
        """Those that can only be 1, in the caches that the kernel takes."""
        dtypes = self.options.cache_dtypes
        of_q = [] if any(dtype in QUANTISED for dtype in dtypes) else ["q_scale"]
        return of_q + ([] if any(map(self.takes_scale, dtypes)) else ["k_scale", "v_scale"])

    def describe_pool(self, case: P, heads: str) -> str:
        cache = f", {case.stored_as} cache" if case.stored_as != case.dtype else ""
        cache += (
            f" with {case.scaling}" if case.k_head_scales or case.token_scales or case.signs else ""
        )
        values = f" and values of {case.v_lanes}" if case.v_lanes != case.head_size else ""
        return f"page {case.page_size}, {heads} of {case.head_size}{values}, {case.dtype}{cache}"

    def adopt_cache(
        self, tensors: Sequence[Tensor], head_size: int, arguments: Mapping[str, object]
    ) -> Sequence[Tensor]:
        """K and V of a caller's cache, as `Layout.views` gives them."""
        page_size = int(number(arguments, "page_size"))
        kv_heads = int(number(arguments, "kv_heads", MAX_HEADS))
        itemsize, shapes = tensors[0].itemsize, [tuple(tensor.shape) for tensor in tensors]
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            hint = CacheShape(
                len(tensors[0]) // page_size, page_size, kv_heads, head_size, itemsize
            )
            k, v = self.layout.views(hint, *tensors)
            narrow = v.shape[3] if "value_size" in self.arguments else None
            if self.layout.shapes(*k.shape[:3], head_size, itemsize, narrow) == shapes:
                return k, v
        raise UsageError(
            f"a cache of shapes {shapes} is not in the layout {self.options.layout!r} with heads"
            f" of {head_size}; pass layout= to name another"
        )

    def adopt_sides(
        self, case: PagedCase, pages: int, arguments: Mapping[str, object]
    ) -> Sequence[Side]:
        """K and V of a caller's cache, with their scales."""
        tensors = {}
        for name, shape, dtype, *_ in cache_results(self.layout, case, pages):
            tensor = tensors[name] = self.given(arguments, name)
            wanted = f"{dtype_name(dtype)} {list(shape)}"
            found = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
            require(wanted == found, f"{name} should be {wanted}, not {found}")
        return sides(self.layout, case, pages, tensors)


def heads_in_words(q_heads: int, kv_heads: int) -> str:
    if q_heads == kv_heads:
        return counted(q_heads, "head")
    return f"{q_heads} query and {counted(kv_heads, 'KV head')}"
