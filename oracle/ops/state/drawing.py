"""Draws the cases of an op with a state: sizes, lengths, the pool, and then the values."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from random import Random
from typing import ClassVar, NamedTuple

from oracle.core.formats import Precision
from oracle.core.op import Config
from oracle.core.sizes import EDGES, Size, chance, edgy, utmost
from oracle.core.views import ROW_VIEWS, TOKEN_VIEWS
from oracle.declare import Kernel, UsageError
from oracle.ops.state.batch import S
from oracle.ops.state.declared import Declared
from oracle.spec.cost import largest
from oracle.spec.probes import PROBES

CHUNKS = (16, 32, 64, 128, 256)
MOST_SEQS, MOST_TOKENS = 1024, 16_384
_DRAFTS = (1, 2, 2, 3, 4, 4, 5, 6, 8, 9, 17)
SMALL_POOL = 2**24  # elements: the most that lie before the slots in use, under `small_pool`
_HIGH_SLOTS = (2**7, 2**8, 2**10, 2**12, 2**15, 2**16, 2**24)
# What a token and a sequence cost in Python alone, in elements of a state.
_TOKEN_OVERHEAD, _SEQUENCE_OVERHEAD = 12_000, 60_000
_MOST_ELEMENTS = 2**23  # of a case's rows, and of its states
_TRIES = 200


class Allowance(NamedTuple):
    """The most sequences or the most tokens that a case can afford, if it has little else."""

    seqs: int
    tokens: int


def moderate_exponents(rng: Random, precision: Precision, eps: float) -> tuple[int, int]:
    return rng.choice([(0, 0), (0, 0), (-2, 2), (-6, -4), (3, 4)])


class StateDrawing(Declared[S]):
    limits: ClassVar[Mapping[str, int]] = {}  # of each axis that has no list of sizes
    draw_exponents = staticmethod(moderate_exponents)

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        long = kernel.names("query_start") and not kernel.names("num_accepted")
        first = "length" if long else "sequences"
        self.extremes = (first, "sequences", first, *self.free, first, "tokens")
        self._long = long
        self.many_rows = ("tokens", "sequences") if long else ("sequences",)
        rows = (*self.definition.rows, "out")
        self._large = {name: shape for name, shape in self._large.items() if name in rows}

    @functools.cached_property
    def free(self) -> list[str]:
        return [name for name in self.limits if not self.declared_sizes(name)]

    @property
    def goals(self) -> Sequence[str]:
        lengths = [f"over {n:,} tokens in a sequence" for n in (256, 4096) if self._long]
        return [*lengths, "over 256 sequences", *(f"over 4,096 {name}" for name in self.free)]

    def reached(self, case: S) -> set[str]:
        met = {f"over {n:,} tokens in a sequence" for n in (256, 4096) if case.max_query_len > n}
        met |= {"over 256 sequences"} if case.num_seqs > 256 else set()
        met |= {f"over 4,096 {name}" for name in self.free if case.sizes[name] > 4096}
        return met | set(case.scalars) & set(self.features)

    def tiles(self, case: S) -> int:
        """The steps that an interpreted kernel takes for one token."""
        heads, *lanes = case.state_shape
        return -(-heads // 256) if self.sliding else heads * -(-math.prod(lanes) // 8192)

    def cost(self, config: Config) -> float:
        return self._case(config).slot_elements

    def generate(self, rng: Random, config: Config, size: Size) -> S:
        for _ in range(_TRIES):
            case = self._case(config)
            scalars = {
                x: rng.choice(self.scalar_values(x)) for x in case.scalars if x not in config
            }
            case = self._widths(rng, case.having(**scalars), size)
            case = self._batch(rng, case.but(state_dtype=config["state_dtype"]), size)
            if self._valid(case):
                return self.draw_values(rng, self.placed(rng, case))
            config = {**{x: rng.choice(y) for x, y in self.axes().items()}, **_dtypes(config)}
        raise UsageError(f"no case of {self.name} could be drawn: {self._complaint}")

    def allowance(self, case: S, size: Size) -> Allowance:
        elements, sizes = case.slot_elements, case.sizes | {"tokens": 1}
        shapes = [self.signature.tensors[name] for name in self.definition.rows]
        row = max(math.prod(shape.at(sizes)) for shape in shapes)
        if size.interpreted:
            tokens = size.work // (4 * self.tiles(case))
            seqs = tokens // 3
        else:
            tokens = size.work // (elements + _TOKEN_OVERHEAD)
            seqs = size.work * 3 // 2 // (4 * elements + _SEQUENCE_OVERHEAD)
        seqs = min(seqs, size.tokens, MOST_SEQS, _MOST_ELEMENTS // elements)
        return Allowance(seqs, min(tokens, size.tokens, MOST_TOKENS, _MOST_ELEMENTS // row))

    def _widths(self, rng: Random, case: S, size: Size) -> S:
        """A free axis leaves room for some tokens, unless it is the case's extreme."""
        for name in self.free:
            tokens = min(3 if name == size.extreme else 32, size.tokens)
            most = self._widest(case, name, size, tokens)
            if name == size.extreme:
                count = utmost(rng, most)
            elif size.edge is not None:
                count = EDGES[5 * size.edge % len(EDGES)]
            else:
                count = edgy(rng, min(most, 80) if size.extreme else most)
            case = case.having(**{name: count})
        return case

    def _widest(self, case: S, name: str, size: Size, tokens: int) -> int:
        def affordable(count: int) -> bool:
            return self.allowance(case.having(**{name: count}), size).tokens >= tokens

        return largest(self.limits[name], affordable)

    def _batch(self, rng: Random, case: S, size: Size) -> S:
        names, (seqs, tokens) = self.kernel.names, self.allowance(case, size)
        drafts = rng.choice(_DRAFTS) if names("num_accepted") else 0
        drafts = min(drafts, max(tokens // 2, 3))
        most = Allowance(max(seqs // max(drafts, 1), 3 if seqs > drafts else 2), max(tokens, 3))
        most = Allowance(1, 2) if size.interpreted and not tokens else most
        if self._long:
            lens = _ragged(rng, size, most)
        else:
            longest = drafts if names("query_start") else 1
            short = chance(rng, 0.6)
            count = _count(rng, size, most.seqs)
            lens = [rng.randint(1, longest) if short else longest for _ in range(count)]
        if names("query_start") and chance(rng, 0.2):
            for index in _some(rng, len(lens) + 1, 1):
                lens.insert(index, 0)
        lens = lens[-MOST_SEQS:]
        padded = self.options.padding_slot is not None and chance(rng, 0.4)
        stale = names("query_start") and chance(rng, 0.15)
        return case.but(
            query_lens=tuple(lens),
            stale_rows=edgy(rng, min(most.tokens, 70)) if stale else 0,
            fresh=_some(rng, len(lens)) if names("has_state") and chance(rng, 0.65) else (),
            padding=_some(rng, len(lens), int(chance(rng, 0.97))) if padded else (),
            drafts=drafts,
            accepted=tuple(rng.randint(1, drafts) for _ in lens) if drafts else (),
        )

    def placed(self, rng: Random, case: S) -> S:
        """The case with its slots and strides drawn."""
        shapes = {name: shape.dims for name, shape in self.signature.tensors.items()}
        views: dict[str, Sequence[str]] = {
            name: TOKEN_VIEWS if dims[2:] else ROW_VIEWS
            for name, dims in shapes.items()
            if dims[1:]
        }
        case = case.but(
            views=self.draw_views(rng, views | {"state": ROW_VIEWS}),
            slot_seed=rng.randrange(2**31) if chance(rng, 0.9) else None,
            spare_slots=rng.choice((0, 1, 1, 2, 5)) if case.slot_elements < 2**18 else 1,
            null_slot=self.options.padding_slot == 0,
            transposed=self.sliding and chance(rng, 0.35),
            unused=rng.choice(("stale", "nan", "nan", "inf")),
        )
        if self.device not in ("cpu", "cuda") or not chance(rng, 0.1):
            return case
        small = "small_pool" in self.waived
        high = [
            n for n in _HIGH_SLOTS if n * case.slot_elements <= (SMALL_POOL if small else 2**30)
        ]
        other = case if small else case.far()
        if high and (small or chance(rng, 0.5)):
            other = case.but(first_slot=rng.choice(high[-3:]) - rng.choice((1, 1, 2, -3)))
        views = {name: view for name, view in case.views.items() if name != "state"}
        return other.but(views=views) if self._valid(other) else case

    def draw_values(self, rng: Random, case: S) -> S:
        """The longer a sequence, the less a running bound tells, so exact probes take over."""
        definition, longest = self.definition, case.max_query_len
        exact, share = definition.exact_probes, 0.3 if longest < 16 else 0.5 + 0.4 * (longest > 600)
        own = [name for name in definition.probes if name not in exact]
        others = own if own and chance(rng, 0.6) else ["normal"] * 5 + list(PROBES)
        optional = [name for name in self.named_features() if name in self.signature.tensors]
        return case.but(
            seed=rng.randrange(2**31),
            probe=rng.choice(exact if exact and chance(rng, share) else others),
            exponents=self.draw_exponents(rng, self.drawn_precision(case.dtype), 1e-6),
            given=tuple(name for name in optional if chance(rng, 0.7)),
        )

    def twin(self, case: S) -> S:
        other = super().twin(case).keep(range(case.num_seqs)[::-1])
        return other.but(slot_seed=(case.slot_seed or 0) + 1)


def _dtypes(config: Config) -> Config:
    return {axis: value for axis, value in config.items() if axis.endswith("dtype")}


def _count(rng: Random, size: Size, most: int) -> int:
    if size.edge is not None:
        return min(EDGES[size.edge], max(most, 9))
    if size.extreme == "sequences" and chance(rng, 0.3):  # worth more than the allowance
        return min((1 << most.bit_length()) + 1, MOST_SEQS)
    many = size.extreme in ("sequences", "tokens")
    return utmost(rng, most) if many else edgy(rng, most if chance(rng, 0.4) else min(most, 6))


def _ragged(rng: Random, size: Size, most: Allowance) -> list[int]:
    """Decodes, prefills, or both in any order. Prefills end on and beside the edges of chunks."""
    if size.edge is not None:
        return [1] * (size.edge % 2) + [EDGES[size.edge]]
    longest = most.tokens
    if size.extreme == "sequences" or (not size.extreme and chance(rng, 0.12)):
        each = min(rng.choice((1, 1, 3, 20)), max(most.tokens // most.seqs, 2))
        return [edgy(rng, each) for _ in range(_count(rng, size, most.seqs))]
    # The next edge is worth more than the allowance.
    if size.extreme == "length" and chance(rng, 0.25):
        lens = [min((1 << longest.bit_length()) * rng.choice((1, 2)) + 1, MOST_TOKENS)]
    elif size.extreme == "length":
        lens = [utmost(rng, longest, CHUNKS)]
    elif not size.extreme and chance(rng, 0.2):
        chunk = rng.choice([n for n in CHUNKS if n <= 2 * longest][-3:] or [longest])
        lens = [chunk + rng.choice((0, 1, 1, 1, 2, 3))]
    else:
        lens = [edgy(rng, longest, 1, CHUNKS)]
    others = edgy(rng, most.seqs) if size.extreme == "tokens" else rng.choice((0, 1, 1, 2, 3, 7))
    for _ in range(min(others, most.seqs - 1)):
        left = min(max(most.tokens - sum(lens), 3), longest)
        lens.append(1 if chance(rng, 0.35) else edgy(rng, left, 1, CHUNKS))
    rng.shuffle(lens)
    return lens


def _some(rng: Random, count: int, spared: int = 0) -> tuple[int, ...]:
    """Indices below `count`, all but `spared` at most: a few anywhere, or the last ones."""
    chosen = min(edgy(rng, count), count - spared)
    last = chance(rng, 0.25)
    return tuple(range(count - chosen, count) if last else sorted(rng.sample(range(count), chosen)))
