"""Draws the cases of a defined op, within what its kernel declares."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar

from oracle.core.formats import Precision
from oracle.core.op import OPTIONS, Config, Op
from oracle.core.sizes import EDGES, Size, chance, edgy, utmost
from oracle.core.views import ROW_VIEWS, TOKEN_VIEWS, Activation
from oracle.declare import Kernel, UsageError
from oracle.spec import roles
from oracle.spec import signature as signatures
from oracle.spec.case import D, DefinedCase, Tensors
from oracle.spec.cost import Cost, Steps, largest
from oracle.spec.magnitudes import draw_sizes, moderate
from oracle.spec.probes import PROBES
from oracle.spec.signature import Signature, Value
from oracle.spec.values import build

if TYPE_CHECKING:
    from oracle.spec.definition import Definition

ELEMENTS = "all axes"  # the extreme of a case that is large on every axis at once
_TRIES = 500
_BULK = 5 * 2**23  # the work of a case with many wide rows: some millions of elements
_SPREAD_COST = 6  # how much more a case costs when its judge is the spread
_PAST_ALLOWANCE = 5
_TILE = 4096  # the elements that one program of an interpreted kernel takes


class Drawing(Op[D, Tensors[D]]):
    definition: ClassVar[Definition]
    signature: ClassVar[Signature]
    stretches = True
    usual_dtypes: ClassVar[tuple[str, ...]] = ()  # if they are not those of the option `dtypes`
    draw_exponents = staticmethod(draw_sizes)

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        self.field_of = self.case_type.field_of
        self.extremes = (*self.signature.free_axes * 3, ELEMENTS)
        self._large = roles.large(self.signature)
        firsts = [shape.axes[0] for shape in self._large.values() if shape.axes]
        free = [axis for axis in dict.fromkeys(firsts) if axis in self.signature.free_axes]
        self.many_rows = free or [None] * bool(firsts)

    @abstractmethod
    def steps(self, case: D) -> Steps | None:
        """The size of each step of the reference. None if a value overflows."""

    @abstractmethod
    def scalars(self, case: D) -> dict[str, object]:
        """The sizes, and every scalar: drawn, declared or at its default."""

    # What the kernel declares.

    def keywords(self) -> Collection[str]:
        return self.definition.keywords

    def declared_sizes(self, name: str) -> Sequence[Any]:
        axis = self.signature.axes[name]
        if name in self.options.own:
            return signatures.sizes(name, self.options.own[name], len(axis.of.split()))
        option = OPTIONS.get(self.field_of[name])
        return getattr(self.options, option) if option else ()

    def usual(self, name: str) -> Value:
        """A scalar's value for a kernel that does not take it as an argument."""
        if name in self.options.own:
            return signatures.listed(name, self.options.own[name])[0]
        if hasattr(self.options, name) and self.options.declares(name):
            return getattr(self.options, name)
        return self.signature.scalars[name].default

    def scalar_values(self, name: str) -> Sequence[Value]:
        """Unless it has a default or is declared, it is drawn even for a kernel that ignores it."""
        values, _, required = self.signature.scalars[name]
        if not self.kernel.names(name) and (not required or name in self.options.own):
            return [self.usual(name)]
        own = self.options.own
        return signatures.listed(name, own[name]) if name in own else values

    def listed(self, name: str) -> Sequence[object]:
        return self.scalar_values(name) if name in self.signature.scalars else ()

    def declared(self) -> Mapping[str, Sequence[Any]]:
        sizes = {self._key(name): self.declared_sizes(name) for name in self.signature.axes}
        dtypes = {"dtype": self.axes()["dtype"]} if self.options.declares("dtypes") else {}
        return dtypes | {key: values for key, values in sizes.items() if values}

    def mismatch(self, case: D) -> str | None:
        for name in self.signature.axes.keys() & self.options.own.keys():
            if case.value(name) not in self.declared_sizes(name):
                return f"the case has {name} {case.value(name)}, which the kernel does not list"
        return super().mismatch(case)

    def _key(self, name: str) -> str:
        """An axis with a closed list of sizes goes by its field, as its option does."""
        listed = self.signature.axes[name].values or self.declared_sizes(name)
        return self.field_of[name] if listed or name in dir(DefinedCase) else name

    @functools.cached_property
    def _axes(self) -> dict[str, tuple[str, Sequence[Any]]]:
        """The name behind each key of a configuration, and its values."""
        found = {}
        for name, axis in self.signature.axes.items():
            if values := self.declared_sizes(name) or axis.listed:
                found[self._key(name)] = name, values
        for name in filter(self.field_of.__contains__, self.signature.scalars):
            if not any(type(each) is float for each in self.signature.scalars[name].values):
                found[self.field_of[name]] = name, self.scalar_values(name)
        return found

    def axes(self) -> Mapping[str, Sequence[Any]]:
        shapes = (*self.signature.tensors.values(), *self.signature.results.values())
        named = {shape.dtype_name for shape in shapes}
        fixed = next((x for x in ("bfloat16", "float16") if x in named), "float32")
        usual = () if self.options.declares("dtypes") else self.usual_dtypes
        dtypes = (usual or self.options.dtypes) if None in named else (fixed,)
        return {"dtype": dtypes} | {key: values for key, (_, values) in self._axes.items()}

    def sized(self) -> Sequence[str]:
        closed = [key for key, (name, _) in self._axes.items() if key == self.field_of[name]]
        return [*(key for key in closed if self._axes[key][0] in self.signature.axes), "dtype"]

    def config(self, case: D) -> Config:
        return {"dtype": case.dtype} | {key: case.value(x) for key, (x, _) in self._axes.items()}

    def facts(self) -> tuple[str, ...]:
        names = ("dtype", *self.signature.size_names, *self.field_of.values(), *self.features)
        return tuple(dict.fromkeys(names))

    def fact(self, case: D, name: str) -> Any:
        known = {**case.sizes, **case.scalars}
        known |= {each: each in case.given for each in self.signature.tensors}
        return known[name] if name in known and name != "dtype" else super().fact(case, name)

    @functools.cached_property
    def free(self) -> list[str]:
        return [name for name in self.signature.free_axes if not self.declared_sizes(name)]

    def has(self, case: D, name: str) -> bool:
        return name in case.given or not self._is_optional(name)

    def activations(self, case: D) -> Mapping[str, Activation]:
        return {
            name: roles.activation(self.signature, name, shape, case.sizes)
            for name, shape in self._large.items()
            if self.has(case, name)
        }

    def row_axes(self, case: D) -> Mapping[str, int]:
        axis, shapes = roles.batch_axis(self.signature), self.signature.tensors
        shapes = shapes | self.signature.results
        return {name: x.dims.index(axis) for name, x in shapes.items() if axis in x.dims}

    def moderated(self, case: D, precision: Precision) -> D:
        return case.but(exponents=moderate(case.exponents, precision))

    # Drawing.

    def _case(self, config: Config, sizes: Mapping[str, int] | None = None) -> D:
        """A case with the usual scalars, and by default with 1 for each free size."""
        scalars = {name: self.usual(name) for name in self.signature.scalars}
        chosen = {name: config[key] for key, (name, _) in self._axes.items()}
        sizes = sizes or dict.fromkeys(self.free, 1)
        return self.case_type.of(config["dtype"], {**sizes, **scalars, **chosen})

    def _valid(self, case: D) -> D | None:
        """The case, with enough slots in its pools, unless it is invalid."""
        for name, below in self.signature.indices.items():
            count = math.prod(self.signature.tensors[name].at(sizes := case.sizes))
            if below.distinct and below.limit in self.free and sizes[below.limit] < count:
                case = case.having(**{below.limit: count + sizes[below.limit] - 1})
        try:
            case.validate()
        except UsageError as error:
            self._complaint = str(error)
            return None
        return case

    @functools.cached_property
    def _cost(self) -> Cost:
        """Measured around a small case. This is also where a faulty reference first shows."""
        base = self._small_case()
        steps = self.steps(base)
        assert steps is not None
        others = {}
        for name, axis in self.signature.axes.items():
            size = base.value(name)
            sizes = sorted(set(axis.values) - {size}, key=str) if axis.values else []
            candidates = sizes or ([] if axis.values else [2 * size])  # type: ignore[operator]
            valid = filter(None, (self._valid(base.having(**{name: n})) for n in candidates))
            other = min(valid, key=lambda case: math.prod(case.sizes.values()), default=None)
            if other and (changed := self.steps(other)):
                members = [x for x in axis.of.split() or [name] if other.sizes[x] != base.sizes[x]]
                others[members[0]] = other.sizes, changed
        return Cost(base.sizes, steps, others)

    def _small_case(self) -> D:
        rng, axes = Random(0), self.axes()
        for attempt in range(_TRIES):
            config = {
                key: rng.choice(values)
                if attempt > 20 or key == "dtype"
                else min(values, key=_bulk)
                for key, values in axes.items()
            }
            # The sizes differ, so that a result with two axes swapped is noticed.
            sizes = {x: 4 + i + rng.randrange(1 + 4 * attempt) for i, x in enumerate(self.free)}
            if case := self._valid(self._case(config, sizes)):
                return case.but(given=tuple(filter(self._is_optional, self.features)))
        raise UsageError(f"no case of {self.name} could be drawn: {self._complaint}")

    def _is_optional(self, name: str) -> bool:
        return name in self.signature.tensors and self.signature.tensors[name].optional

    def cost(self, config: Config) -> float:
        return self._cost(self._case(config).sizes)

    def generate(self, rng: Random, config: Config, size: Size) -> D:
        if size.extreme == ELEMENTS and self.device == "cpu" and not size.interpreted:
            others = [{x: rng.choice(y) for x, y in self.axes().items()} for _ in range(5)]
            config = max([config, *others], key=self.cost)
            bulky = self.definition.derived_bound and size.tokens > 2**16
            size = size._replace(work=max(_BULK, size.work)) if bulky else size
        for attempt in range(_TRIES):
            if attempt > _TRIES // 10:  # the configuration itself may break a condition
                config = {axis: rng.choice(values) for axis, values in self.axes().items()}
            floats = {x: rng.choice(self.scalar_values(x)) for x in self._case(config).scalars}
            floats = {x: y for x, y in floats.items() if self.field_of[x] not in config}
            case = self._case(config).having(**floats)
            sized = self.draw_shape(rng, case, size._replace(edge=None) if attempt else size)
            if valid := self._valid(sized):
                return self._in_range(self.draw_values(rng, valid))
        raise UsageError(f"no case of {self.name} could be drawn: {self._complaint}")

    def draw_shape(self, rng: Random, case: D, size: Size) -> D:
        """The axes take turns, and each has what the earlier ones left of the allowance."""
        sizes, order = case.sizes, rng.sample(self.free, len(self.free))
        order.sort(key=lambda name: name != size.extreme)

        def affordable(name: str, count: int, share: float) -> bool:
            return self._work(sizes | {name: count}, size) <= share * size.work

        for turn, name in enumerate(order):
            share, axis = 1.0, self.signature.axes[name]
            if name == size.extreme and size.tokens > 2**16 and chance(rng, 0.7):
                # Passing 2^16 is worth more than the allowance, though not without limit.
                past = 2**16 + rng.choice((1, 1, 2, 16, 65, edgy(rng, 1400)))
                past = rng.choice((axis.most, min(past, axis.most))) if axis.most else past
                if affordable(name, past, _PAST_ALLOWANCE):
                    sizes[name] = past
                    continue
            if size.extreme == ELEMENTS and (left := len(order) - turn) > 1:
                share = (self._work(sizes, size) / size.work) ** (1 - 1 / left)
            most = size.tokens * (1 if turn or size.extreme else rng.choice((1, 1, 1, 8)))
            if name == size.extreme and size.interpreted:  # one program may take a long row
                most = min(8 * most, 70_000)
            most = max(largest(most, functools.partial(affordable, name, share=share)), 3)
            most = min(most, axis.most or most)
            if size.edge is not None:
                sizes[name] = min(EDGES[size.edge * (2 * self.free.index(name) + 1) % 16], most)
            elif size.extreme in (name, ELEMENTS):
                sizes[name] = utmost(rng, most >> rng.choice((0, 0, 1, 2)) or 1)
            elif axis.batch and not size.extreme and chance(rng, 0.02):
                sizes[name] = 0
            else:
                sizes[name] = edgy(rng, most)
        return case.having(**{name: sizes[name] for name in order})

    def _work(self, sizes: Mapping[str, int], size: Size) -> float:
        """The spread of a reference takes several runs of it. An interpreter takes its programs."""
        work = self._cost(sizes) * (1 if self.definition.derived_bound else _SPREAD_COST)
        if not size.interpreted:
            return work
        shapes = [x.at(sizes) or (1,) for x in self.signature.results.values()]
        shapes += [x.at(sizes) or (1,) for x in self.signature.tensors.values()]
        rows = max(math.prod(shape[:-1]) * (1 + shape[-1] / _TILE) for shape in shapes)
        return max(4 * rows, work / (4 * _TILE))

    @functools.cached_property
    def probed_tensors(self) -> list[str]:
        """The floating-point tensors that no preparation makes by itself."""
        case, drawn = self._small_case(), list[str]()
        build(case, self.scalars(case), drawn)
        return [name for name, x in self.signature.tensors.items() if x.floating and name in drawn]

    def draw_values(self, rng: Random, case: D) -> D:
        """The case with its probe, magnitudes, strides and hazards drawn."""
        tensors, own = self.signature.tensors, list(self.definition.probes)
        floats = self.probed_tensors
        views = {
            name: TOKEN_VIEWS if len(shape.dims) > 2 else ROW_VIEWS
            for name, shape in tensors.items()
            if len(shape.dims) > 1
        }
        # Some rows are as small as the root of a scalar such as eps, so that it matters.
        small = [x for x in case.scalars.values() if isinstance(x, float) and 0 <= x < 1]
        optional = filter(self._is_optional, self.named_features())
        probed = rng.choice(floats) if floats and chance(rng, 0.4) else next(iter(floats), "")
        case = case.but(
            seed=rng.randrange(2**31),
            views=self.draw_views(rng, views),
            probe=rng.choice(own if own and chance(rng, 0.4) else ["normal", "normal", *PROBES]),
            exponents=self.draw_exponents(
                rng, self.drawn_precision(case.dtype), rng.choice(small or [1.0])
            ),
            plain=tuple(name for name in floats if name != probed and chance(rng, 0.6)),
            given=tuple(name for name in optional if chance(rng, 0.7)),
            hazards=tuple(name for name in self.definition.hazards if chance(rng, 0.3)),
        )
        if self.signature.pools or self.definition.unused_parts:
            case = case.but(unused=rng.choice(("large", "nan", "nan", "inf")))
        movable = self.signature.pools and self.device in ("cpu", "cuda")
        far = movable and chance(rng, 0.05) and self._valid(case.far())
        return far.but(views={}) if far else case

    def _in_range(self, case: D) -> D:
        """The case with magnitudes for which nothing overflows, if there are any."""
        while case.exponents != (0, 0) and self.steps(case) is None:
            low, high = case.exponents
            case = case.but(exponents=(int(low * 0.6), int(high * 0.6)))
        return case


def _bulk(value: object) -> int:
    """For finding the smallest of an axis's sizes, but not 1, beside which no growth shows."""
    size = math.prod(value) if isinstance(value, tuple) else value
    return (size if size > 1 else 2**31) if type(size) is int else 0
