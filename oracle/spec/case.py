"""The case of a defined op: a field for each axis and scalar, and how its values are made."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from oracle.core.case import MAX_ELEMENTS, Case, require, require_range
from oracle.core.formats import limits, torch_dtype
from oracle.core.results import ENVELOPE
from oracle.core.stream import Stream
from oracle.declare import choose
from oracle.spec import probes
from oracle.spec.reference import blamed_on_author, call
from oracle.spec.shapes import size_of
from oracle.spec.signature import MAX_SIZE, Value

if TYPE_CHECKING:
    from oracle.spec.definition import Definition

_EXPONENTS = {torch.float16: (-149, probes.HALF_EXPONENT)}
_MOST_POOL_ELEMENTS = 2**33
_PAST_MOST = 64  # a caller's own sizes may be so many times the largest that are drawn


@dataclass(frozen=True, kw_only=True)
class DefinedCase(Case):
    """Floating-point tensors come from `probe`, each row times a power of two from `exponents`."""

    probe: str = "normal"
    exponents: tuple[int, int] = (0, 0)
    plain: tuple[str, ...] = ()  # the tensors that hold standard normal values instead
    given: tuple[str, ...] = ()  # the optional tensors that are not None
    hazards: tuple[str, ...] = ()  # of those that the op adds
    first_slot: int = 0  # how many slots of a pool lie before those that the reference sees
    unused: str = "zero"  # what a pool's other slots hold, and what else the op calls unused

    if TYPE_CHECKING:  # `case_type` sets these
        definition: ClassVar[Definition]
        field_of: ClassVar[Mapping[str, str]]  # of each axis, and of each scalar that is drawn

    @classmethod
    def of(cls, dtype: str, values: Mapping[str, Any]) -> Self:
        """The case with these sizes and scalars, and ordinary values."""
        return cls(dtype=dtype, **{field: values[name] for name, field in cls.field_of.items()})

    def value(self, name: str) -> Value | tuple[int, ...]:
        return getattr(self, self.field_of[name])

    def having(self, **values: object) -> Self:
        """The case with other sizes or scalars."""
        return self.but(**{self.field_of[name]: value for name, value in values.items()})

    @property
    def sizes(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, axis in self.definition.signature.axes.items():
            size = getattr(self, self.field_of[name])
            found |= dict(zip(axis.of.split(), size, strict=True)) if axis.of else {name: size}
        return found

    @property
    def scalars(self) -> dict[str, Value]:
        names = self.definition.signature.scalars
        return {name: getattr(self, self.field_of[name]) for name in names if name in self.field_of}

    @property
    def slot_elements(self) -> int:
        """The size of the largest slot of any pool."""
        signature, sizes = self.definition.signature, self.sizes
        slots = (math.prod(signature.tensors[name].at(sizes)[1:]) for name in signature.pools)
        return max(slots, default=0)

    @property
    def unused_elements(self) -> int:
        return self.first_slot and self.first_slot * self.slot_elements

    def dtype_of(self, name: str) -> torch.dtype:
        return self.kept_in(name, self.definition.signature.tensors[name].dtype_name or "auto")

    def rows_of(self, stream: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """The probe's values, at the case's magnitudes as far as the dtype holds them."""
        dtype, (low, high) = dtype or torch_dtype(self.dtype), self.exponents
        least, most = _EXPONENTS.get(dtype, (low, high)) if dtype.itemsize > 1 else (-7, 6)
        exponents = min(max(low, least), most), min(max(high, least), most)
        probe = self.probe if self.probe in probes.PROBES else "normal"
        return probes.rows(Stream(self.seed, stream), probe, exponents, dtype, *shape)

    def offsets(self) -> Tensor:
        """Where each sequence begins, and the end. Only the case of a ragged op has them."""
        raise NotImplementedError

    def far(self) -> Self:
        """The case with its slots just past element 2^31 of the largest pool."""
        return self.but(first_slot=2**31 // max(self.slot_elements, 1) + 1)

    def validate(self) -> None:
        super().validate()
        definition, signature, sizes = self.definition, self.definition.signature, self.sizes
        choose("probe", self.probe, [*probes.PROBES, *definition.probes])
        choose("fill of unused slots", self.unused, ("zero", "large", "nan", "inf"))
        for name in (*self.plain, *self.given, *self.other_dtypes):
            choose("tensor", name, signature.tensors)
        for name in self.hazards:
            choose("hazard", name, definition.hazards)
        low, high = self.exponents
        require(-149 <= low <= high <= 60, "exponents must rise, from -149 to at most 60")
        for name, axis in signature.axes.items():
            for each in axis.of.split() or [name]:
                label = each if axis.of else self.field_of[name]
                least = int(not axis.batch and name != signature.ragged.rows)
                require_range(label, sizes[each], least, _PAST_MOST * axis.most or MAX_SIZE)
        for name, value in self.scalars.items():
            values = signature.scalars[name].values
            unsigned = all(isinstance(each, float | int) and each >= 0 for each in values)
            require(
                not (unsigned and isinstance(value, float) and value < 0), f"{name} is negative"
            )
        self._validate_sizes(sizes)
        require_range("the unused part of the pool", self.unused_elements, 0, _MOST_POOL_ELEMENTS)

    def _validate_sizes(self, sizes: Mapping[str, int]) -> None:
        signature = self.definition.signature
        scalars = {name: each.default for name, each in signature.scalars.items()} | self.scalars
        for condition in self.definition.conditions:
            with blamed_on_author(f"the condition {condition.__name__}"):
                holds = call(condition, {**sizes, **scalars})
            require(holds, f"its sizes do not meet the op's condition {condition.__name__}")
        least = int(all(sizes.values()))
        for name, shape in (*signature.tensors.items(), *signature.results.items()):
            require(min(dims := shape.at(sizes), default=1) >= least, f"{name} would be empty")
            require_range(f"the number of elements of {name}", math.prod(dims), 0, MAX_ELEMENTS)
        for name, below in signature.indices.items():
            count = math.prod(signature.tensors[name].at(sizes)) if below.distinct else 1
            require(size_of(below.limit, sizes) >= count, f"{below.limit} is too small for {name}")
            last = self.first_slot + size_of(below.limit, sizes) - 1
            fits = last <= limits(signature.tensors[name].dtype(self.dtype))[1]
            require(fits or not below.distinct, f"{name} cannot hold the slot {last:,}")


D = TypeVar("D", bound=DefinedCase)


@dataclass(frozen=True)
class Tensors(Generic[D]):
    """The inputs of a defined op. An optional tensor that is None is left out."""

    case: D
    tensors: dict[str, Tensor]

    def having(self, **tensors: Tensor) -> Tensors[D]:
        return Tensors(self.case, self.tensors | tensors)


def case_type(definition: Definition, base: type[D]) -> type[D]:
    """A name that a case file already uses gets an underscore after it."""
    signature, taken = definition.signature, {*dir(DefinedCase), *ENVELOPE, "dtype", "views"}
    taken |= {"other_dtypes"}
    taken |= {"definition", "field_of", "tensors", "sha256", "checksum", "note", "starts"}
    taken |= {"recorded", "source", "whole"}
    field_of: dict[str, str] = {}
    fields: list[tuple[str, object, object]] = []

    def add(name: str, stored: str, kind: object, default: object = dataclasses.MISSING) -> None:
        field_of[name] = stored + "_" * (stored in taken)
        fields.append((field_of[name], kind, dataclasses.field(default=default)))

    for name, axis in signature.axes.items():
        add(name, axis.field or name, tuple[int, ...] if axis.of else int)
    for name, (values, default, required) in signature.scalars.items():
        if values:
            kinds = sorted(set(map(type, (*values, default))), key=lambda kind: kind is not float)
            kind = functools.reduce(operator.or_, kinds)
            add(name, name, kind, dataclasses.MISSING if required else default)
    namespace = {"definition": definition, "field_of": field_of}
    title = f"{definition.name.title().replace('_', '')}Case"
    return dataclasses.make_dataclass(
        title, fields, bases=(base,), namespace=namespace, frozen=True, kw_only=True
    )
