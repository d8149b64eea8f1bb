"""The part of an op that concerns caches with more than one scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from random import Random

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.core.formats import limits
from oracle.core.op import Condition, Config, Inputs
from oracle.core.paged.case import HEAD_SCALES, P
from oracle.core.paged.formats import ROWS, format_of
from oracle.core.paged.formats.by_token import TOKEN_SCALES
from oracle.core.paged.formats.elements import truncated
from oracle.core.paged.formats.nvfp4 import BLOCK_SCALES, NVFP4_LAYOUTS
from oracle.core.paged.formats.rows import ROW_LAYOUT, VALUE_LANES
from oracle.core.paged.op import CACHES, PagedOp
from oracle.core.paged.pool import cache_results
from oracle.core.sizes import chance
from oracle.declare import FOUR_BITS, QUANTISED, Kernel, dtype_name
from oracle.reference.layouts import Layout

SCALE_CACHES = (*TOKEN_SCALES, *BLOCK_SCALES)
SCALE_ARGUMENTS = (*HEAD_SCALES, *SCALE_CACHES, "rotation_signs")
_NVFP4 = ("nvfp4", "nvfp4_4over6")
# The arguments that go together, and the cache dtypes that they are for.
_USES = {
    HEAD_SCALES: QUANTISED,
    TOKEN_SCALES: (*QUANTISED, "int4"),
    BLOCK_SCALES: _NVFP4,
    ("rotation_signs",): ("int4",),
}
_HEAD_SCALE_BITS = 14  # few enough that a code times 0.75 of a scale is exact in float32


class ScaledOp(PagedOp[P, Inputs]):
    """A kernel chooses its cache's format by the scales that it names, its dtypes and layout."""

    takes_scales = True  # whether the op has `SCALE_ARGUMENTS`
    reads_its_write = False  # then every right write of its tokens must store the same values
    hints = (*PagedOp.hints, "cache_dtype")

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        if self.takes_scales:
            self.arguments = (*self.arguments, *SCALE_ARGUMENTS)
        if rows := ROWS.get(name := self.options.layout):  # which says all that there is to say
            self.options = replace(
                self.options, cache_dtypes=(name,), head_sizes=(rows.lanes,), value_sizes=()
            )

    @property
    def has_rows(self) -> bool:
        """Whether the cache has DeepSeek's rows."""
        return self.options.layout in ROWS

    @property
    def layout(self) -> Layout:
        return ROW_LAYOUT if self.has_rows else super().layout

    @property
    def cache_views(self) -> Sequence[str]:
        return ("fused", "spaced") if self.has_rows else super().cache_views

    def validate(self) -> None:
        super().validate()
        names, dtypes = self.kernel.names, self.axes()["cache_dtype"]
        for group, uses in _USES.items():
            both = " and ".join(group)
            if names(*group):
                require(all(map(names, group)), f"take both {both}")
                require(names(*CACHES), f"take the cache that has {both}")
                needed = f"{both}: `cache_dtypes` lists none of {', '.join(uses)}"
                require(any(dtype in uses for dtype in dtypes), f"no cache would have {needed}")
            for dtype in set(FOUR_BITS).intersection(uses, dtypes) if group[1:] else ():
                require(names(*group), f"a cache of {dtype} needs {both}")
        by_both = names(*HEAD_SCALES) and names(*TOKEN_SCALES)
        require(not by_both, "scales are by head or by token and head: take only one kind")
        if names(*BLOCK_SCALES):
            known = ", ".join(NVFP4_LAYOUTS)
            require(self.options.layout in NVFP4_LAYOUTS, f"the layouts of NVFP4 are {known}")
        if "q_scale" in self.named_features():
            packed = any(dtype in (*FOUR_BITS, *ROWS) for dtype in dtypes)
            require(not packed, "q_scale gives q the cache's dtype, which must then have 8 bits")
        if self.has_rows:
            layout, (lanes,) = self.options.layout, self.options.head_sizes
            declared = self.kernel.options.head_sizes
            require(set(declared) <= {lanes}, f"a row of {layout} has {lanes} lanes: no other size")
            values = set(self.kernel.options.value_sizes) <= {VALUE_LANES}
            require(values, f"a row of {layout} has a value of {VALUE_LANES} lanes: no other size")
        for dtype in set(FOUR_BITS).intersection(dtypes):
            require(not self.reads_its_write, f"{self.name} has no caches of {dtype}")
        self._validate_head_sizes()

    def _validate_head_sizes(self) -> None:
        """A size that no cache dtype can hold would never be checked."""
        formats = [format_of(name) for name in self.options.cache_dtypes if name in FOUR_BITS]
        if len(formats) == len(self.options.cache_dtypes):
            for size in (*self.options.head_sizes, *self.options.value_sizes):
                fits = any(each.holds(size) for each in formats)
                require(fits, f"a head of {size} does not fit: int4 needs pairs, and NVFP4 16s")

    def named_features(self) -> list[str]:
        return [*super().named_features(), *filter(self.kernel.names, SCALE_ARGUMENTS)]

    def takes_scale(self, cache_dtype: str) -> bool:
        replaced = self.kernel.names(*HEAD_SCALES, *TOKEN_SCALES)
        return cache_dtype in _NVFP4 or (super().takes_scale(cache_dtype) and not replaced)

    def allows(self, config: Config) -> bool:
        narrow = config.get("value_size", config["head_size"]) != config["head_size"]
        rotated = config["cache_dtype"] == "int4" and self.kernel.names("rotation_signs")
        return super().allows(config) and not (narrow and rotated)

    def mismatch(self, case: P) -> str | None:
        if reason := super().mismatch(case):
            return reason
        own = self.fit_scales(case)
        if case.scaling != own.scaling:
            return f"the case has {case.scaling}, and the kernel takes {own.scaling}"
        return None

    def fit_scales(self, case: P) -> P:
        """The case with the kinds of scale that the kernel takes, in the sizes that it has."""
        eight_bits, names = case.cache_dtype in QUANTISED, self.kernel.names
        by_head = eight_bits and names(*HEAD_SCALES)
        rotated = case.cache_dtype == "int4" and names("rotation_signs")
        heads = {x: _repeated(vars(case)[x] or (1.0,), case.kv_heads) for x in HEAD_SCALES}
        case = case.but(
            **(heads if by_head else dict.fromkeys(HEAD_SCALES)),
            token_scales=eight_bits and names(*TOKEN_SCALES),
            powers_of_two=eight_bits and names(*TOKEN_SCALES) and self.reads_its_write,
            signs=_repeated(case.signs or (1,), case.head_size) if rotated else None,
        )
        case = case.but(mixed_sizes=case.mixed_sizes and not case.formats[0].plain and not by_head)
        return case if self.takes_scale(case.cache_dtype) else case.but(k_scale=1.0, v_scale=1.0)

    def draw_pool(self, rng: Random, case: P, views: Mapping[str, Sequence[str]]) -> P:
        strided = dict.fromkeys(SCALE_CACHES, ("fused", "spaced", "padded"))
        case = self.fit_scales(super().draw_pool(rng, case, {**views, **strided}))
        kept = {
            each.name for each in cache_results(self.layout, case, 1) if case.min_offset < 2**32
        }
        views_kept = {x: y for x, y in case.views.items() if x not in SCALE_CACHES or x in kept}
        signs = case.signs and tuple(rng.choice((1, -1)) for _ in case.signs)
        return case.but(views=views_kept, signs=signs)

    def with_head_scales(self, rng: Random, case: P, sizes: Sequence[float]) -> P:
        """Scales that differ between heads, and under which K and V of about these sizes fit."""
        for name, size in zip(HEAD_SCALES, sizes, strict=True) if case.k_head_scales else ():
            least = 3 * size / min(limits(case.stored)[1], 448)
            factors = [rng.uniform(1, 2) * rng.choice((1, 2, 4)) for _ in range(case.kv_heads)]
            scales = truncated(torch.tensor(factors) * least, _HEAD_SCALE_BITS)
            case = case.but(**{name: tuple(scales.tolist())})
        return case

    def with_mixed_sizes(self, rng: Random, case: P) -> P:
        """Most probes would give every token the same scale, and so hide a wrong index."""
        dynamic = not (case.formats[0].plain or case.k_head_scales)
        return case.but(mixed_sizes=chance(rng, 0.7)) if dynamic else case

    def reconfigure(self, case: P, axis: str, value: object) -> P:
        return self.fit_scales(super().reconfigure(case, axis, value))

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        yield from super().conditions(case)
        for name in HEAD_SCALES:
            if set(vars(case)[name] or ()) - {1}:
                ones = case.but(**{name: (1.0,) * case.kv_heads})
                yield Condition(name, f"{name} other than 1", ones)
        if case.mixed_sizes:
            yield Condition("mixed_sizes", "rows of mixed sizes", case.but(mixed_sizes=False))

    def reached(self, case: P) -> set[str]:
        tensors = {each.name for each in cache_results(self.layout, case, 1)} & {*SCALE_CACHES}
        return super().reached(case) | tensors | ({"rotation_signs"} if case.signs else set())

    # A caller's own cache.

    def adopt_cache(
        self, tensors: Sequence[Tensor], head_size: int, arguments: Mapping[str, object]
    ) -> Sequence[Tensor]:
        name = self._cache_dtype(tensors[0], arguments)
        require(format_of(name).holds(head_size), f"{name} cannot hold heads of {head_size}")
        return super().adopt_cache(tensors, format_of(name).width(head_size), arguments)

    def format_fields(self, v: Tensor, arguments: Mapping[str, object]) -> dict[str, object]:
        """The fields that say how a caller's cache is stored, given V's view of it."""
        name, given = self._cache_dtype(v, arguments), set(arguments)
        fields: dict[str, object] = {}
        if name in (*FOUR_BITS, *ROWS):
            fields = {"cache_dtype": name} | (
                {} if self.has_rows else {"value_size": 2 * v.shape[3]}
            )
        for group, uses in _USES.items():
            if given.intersection(group) and name in uses:
                fields |= self._fields_of(group, arguments)
            elif given.intersection(group):  # a kernel gets ones for a cache without scales
                ones = group == HEAD_SCALES and all(
                    (self.given(arguments, x) == 1).all() for x in group
                )
                require(ones, f"a cache of {name} has no {group[0]}")
        return fields | ({"token_scales": False} if name == "int4" else {})

    def _fields_of(self, group: Sequence[str], given: Mapping[str, object]) -> dict[str, object]:
        if group == HEAD_SCALES:
            return {name: tuple(self.given(given, name, 1).float().tolist()) for name in group}
        if group == ("rotation_signs",):
            signs = self.given(given, group[0], 1)
            require((signs.abs() == 1).all(), "rotation_signs must each be 1 or -1")
            return {"signs": tuple(signs.int().tolist())}
        return {"token_scales": group == TOKEN_SCALES}

    def _cache_dtype(self, cache: Tensor, arguments: Mapping[str, object]) -> str:
        """Bytes are told apart by the layout, and by the scales that come with them."""
        if cache.dtype != torch.uint8:
            require(not self.has_rows, f"a cache in the layout {self.options.layout} is uint8")
            return dtype_name(cache.dtype)
        nvfp4 = next((each for each in self.options.cache_dtypes if each in _NVFP4), "nvfp4")
        usual = nvfp4 if BLOCK_SCALES[0] in arguments else "int4"
        name = self.options.layout if self.has_rows else arguments.get("cache_dtype", usual)
        known = self.has_rows or (name in FOUR_BITS and any(x in arguments for x in SCALE_CACHES))
        require(
            known, "a uint8 cache needs its scales or its layout; view fp8 bytes as their dtype"
        )
        return str(name)


def _repeated(values: Sequence[float], count: int) -> tuple[float, ...]:
    return tuple(islice(cycle(values), count))
