"""A definition as an op of its own: its axes, its reference, and inputs that are valid for it."""

from __future__ import annotations

import math
import re
from random import Random
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from oracle.core import registry
from oracle.core.case import require
from oracle.core.sizes import Size
from oracle.core.stream import Stream
from oracle.declare import UsageError
from oracle.spec import definition as ops
from oracle.spec.case import DefinedCase
from oracle.spec.op import DefinedOp
from oracle.spec.shapes import DTYPES, names_in
from oracle.spec.signature import Value
from oracle.trace import inputs, sampling
from oracle.trace.files import Argument, identifier
from oracle.trace.mappings import Mapped
from oracle.trace.programs import Program, Reference, Values, named
from oracle.trace.sizes import Sizes

_ANNOTATIONS = {dtype: name for name, dtype in DTYPES.items() if name != "Int"}
_RESERVED = ("out", "scratch", "case", "random", "got", "exact")  # in the arguments of an op
_MOST_ELEMENTS = 2**28
_ROWS = 130  # past two tiles of 64, and one of 128


class TraceOp(DefinedOp[DefinedCase]):
    ordered: ClassVar[list[tuple[str, str]]]  # free axes, of which the first is no smaller

    def draw_shape(self, rng: Random, case: DefinedCase, size: Size) -> DefinedCase:
        """Constant axes may use up the allowance, as a GEMM's do. Some rows then come on top."""
        least = self._work(case.sizes, size)
        rows = dict.fromkeys(self.free[:1], min(_ROWS, 2 * size.tokens))
        work = max(size.work, min(self._work(case.sizes | rows, size), _ROWS * least))
        size = size._replace(work=math.ceil(work))
        drawn = self._reconciled(super().draw_shape(rng, case, size), size)
        if self._valid(drawn):
            return drawn
        small = size._replace(tokens=16, extreme=None, edge=None)  # a constraint may cap an axis
        return self._reconciled(super().draw_shape(rng, case, small), small)

    def _reconciled(self, case: DefinedCase, size: Size) -> DefinedCase:
        """An axis that must reach another grows, if that is affordable. Else the other shrinks."""
        for larger, smaller in self.ordered * 2:
            sizes = case.sizes
            if sizes[larger] < sizes[smaller]:
                grown = case.having(**{larger: sizes[larger] + sizes[smaller] - 1})
                affordable = self._work(grown.sizes, size) <= 2 * size.work
                case = grown if affordable else case.having(**{smaller: sizes[larger]})
        return case


class Drawn:
    """The inputs of a definition that are drawn, and the names that they have in the op."""

    def __init__(self, reference: Reference) -> None:
        self.definition = definition = reference.definition
        self.scalars: dict[str, list[Value]] = {}
        self.tensors: dict[str, Argument] = {}
        for name, each in definition.inputs.items():
            needed = not each.optional or reference.needs(name)
            if each.shape is None:
                values = inputs.scalar_values(name, definition) if reference.takes(name) else []
                if needed or values:
                    self.scalars[name] = values or _any_values(name, each)
            elif needed or (reference.takes(name) and self._can_add(each)):
                self.tensors[name] = each
        self.sizes = Sizes(definition, [*self.tensors, *self.scalars])
        self.makers = {
            name: make
            for name in self.tensors
            if name not in self.sizes.offsets and (make := inputs.maker(name, definition))
        }
        self.arguments = {x: x + "_" * (x in _RESERVED) for x in (*self.tensors, *self.scalars)}
        taken = {*definition.inputs, *definition.outputs, *_RESERVED}
        self.axes = {x: f"{x}_axis" if x in taken else x for x in self.sizes.names}

    def check_size(self) -> None:
        constants, shapes = self.sizes.constants, (x.shape or () for x in self.tensors.values())
        least = sum(math.prod(constants.get(axis, 1) for axis in shape) for shape in shapes)
        limit = f"and the judge, which works in float64, takes {_MOST_ELEMENTS:,}"
        require(least <= _MOST_ELEMENTS, f"its inputs have {least:,} elements or more, {limit}")

    def _can_add(self, optional: Argument) -> bool:
        axes = {x for y in self.definition.inputs.values() if not y.optional for x in y.shape or ()}
        return "float" in optional.dtype and axes.issuperset(optional.shape or ())

    def dims(self, argument: Argument) -> list[str]:
        expressions = map(self.sizes.expression, argument.shape or ())
        return [re.sub(r"\w+", lambda x: self.axes.get(x[0], x[0]), each) for each in expressions]

    def annotation(self, name: str, argument: Argument) -> object:
        require(
            argument.dtype in _ANNOTATIONS,
            f"{name} has the dtype {argument.dtype}, which is not drawn",
        )
        return Annotated[Tensor, _ANNOTATIONS[argument.dtype], " ".join(self.dims(argument))]

    def values(self, given: Values) -> dict[str, Any]:
        """The op's arguments and sizes, under the definition's names."""
        names = (*self.axes.items(), *self.arguments.items())
        return {name: given[own] for name, own in names if own in given}

    def valid(self, given: Values, random: Stream) -> dict[str, Tensor]:
        known: dict[str, Any] = {**self.sizes.constants, **self.values(given)}
        made = {name: make(known[name], known, random) for name, make in self.makers.items()}
        for name in sorted(self.sizes.offsets, key=lambda each: each != "qo_indptr"):
            least = torch.ones(len(known[name]) - 1, dtype=torch.int64)
            least = made["qo_indptr"].diff() if self._follows_queries(name) else least
            total = known[self.sizes.offsets[name]]
            made[name] = inputs.cut(total, least, random)
        for text in self.sizes.on_values:
            holds = self.sizes.holds(text, known | made)
            require(holds, f"inputs that meet the constraint {text!r} cannot be drawn")
        return {self.arguments[name]: tensor for name, tensor in made.items()}

    def ordered(self) -> list[tuple[str, str]]:
        sizes = self.sizes
        pairs = [(x, y) for x, least in sizes.no_fewer for y in names_in(sizes.expression(least))]
        return [(self.axes[x], self.axes[y]) for x, y in pairs if {x, y} <= {*sizes.free}]

    def _follows_queries(self, name: str) -> bool:
        """A sequence has no fewer keys, or pages of them, than it has queries."""
        return name == "kv_indptr" and "qo_indptr" in self.sizes.offsets


def _any_values(name: str, scalar: Argument) -> list[Value]:
    if "float" not in scalar.dtype:
        raise UsageError(f"nothing says which values of the {scalar.dtype} scalar {name} are valid")
    return [1.0, 0.5, 2.0]


def as_own_op(reference: Reference) -> Mapped:
    definition, drawn = reference.definition, Drawn(reference)
    drawn.check_size()
    op = _op(reference, drawn)
    results = list(op.signature.results)

    def adapter(program: Program) -> object:
        def solution(**given: Any) -> object:
            values = {name: given[own] for name, own in drawn.arguments.items()}
            return program(
                values, dict(zip(definition.outputs, (given[x] for x in results), strict=True))
            )

        return named(solution, "solution", [*drawn.arguments.values(), *results])

    numerics = {"operands": "tf32"} if "tf32" in definition.name else None
    return Mapped(op, adapter, {"assumes": ["dense_inputs"], "numerics": numerics})


def _op(reference: Reference, drawn: Drawn) -> ops.Definition:
    definition, arguments = reference.definition, list(drawn.arguments.values())
    samples = sampling.applies(reference)

    def exact(**given: Any) -> object:
        values = {name: given[own] for name, own in drawn.arguments.items()}
        return tuple(sampling.likeliest(reference, values) if samples else reference(values))

    outputs = {
        drawn.arguments.get(x, x): drawn.annotation(x, y) for x, y in definition.outputs.items()
    }
    hints = {drawn.arguments[x]: drawn.annotation(x, y) for x, y in drawn.tensors.items()}
    exact.__annotations__ = hints | {"return": NamedTuple("Results", list(outputs.items()))}
    name = identifier(definition.name)
    named(exact, name + "_trace" * (name in registry.ops()), arguments)
    op = ops.Definition(exact, **_keywords(drawn))
    bases = (sampling.Sampler, TraceOp) if samples else (TraceOp,)
    op.extend(type(op.name, bases, {"ordered": drawn.ordered(), "trace_reference": reference}))
    sizes = op.signature.size_names
    for text in drawn.sizes.conditions:
        op.requires(named(_condition(text, drawn), f"`{text}`", [*sizes, *op.signature.scalars]))
    if drawn.makers or drawn.sizes.offsets or drawn.sizes.on_values:

        def valid_inputs(random: Stream, **given: Any) -> dict[str, Tensor]:
            return drawn.valid(given, random)

        op.prepare(named(valid_inputs, "valid_inputs", ["random", *arguments, *sizes]))
    if samples:
        op.accepts()(sampling.predicate(reference, arguments))
    return op


def _condition(text: str, drawn: Drawn) -> Any:
    return lambda **given: drawn.sizes.holds(text, drawn.values(given))


def _keywords(drawn: Drawn) -> dict[str, object]:
    def axes(arguments: Any) -> set[str]:
        return {axis for each in arguments for dim in drawn.dims(each) for axis in names_in(dim)}

    given, results = axes(drawn.tensors.values()), axes(drawn.definition.outputs.values())
    constants = {drawn.axes[x]: [size] for x, size in drawn.sizes.constants.items()}
    if free := results - given - constants.keys():
        raise UsageError(f"no input or constraint gives the size of the output's axis {min(free)}")
    scalars = {drawn.arguments[name]: values for name, values in drawn.scalars.items()}
    return {**{x: size for x, size in constants.items() if x in given | results}, **scalars}
