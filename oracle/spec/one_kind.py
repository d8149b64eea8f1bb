"""A defined op that draws only the cases of one kind of a model's layers."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from random import Random

from oracle.core.one_kind import OneKind
from oracle.core.op import Config
from oracle.core.sizes import Size
from oracle.core.workloads import Values
from oracle.spec.case import D, Tensors
from oracle.spec.op import DefinedOp
from oracle.spec.signature import Value

_TRIES = 100  # an optional tensor is drawn in most cases


class DefinedKind(OneKind[D, Tensors[D]], DefinedOp[D]):
    """`layer` has the names of the signature. An optional tensor's value is whether it is given."""

    whole: DefinedOp[D]

    def _listed(self) -> dict[str, object]:
        return {name: value for name, value in self.layer.items() if name == "dtype"}

    @functools.cached_property
    def _layer_sizes(self) -> dict[str, object]:
        """Of each axis that the layer decides. Axes that are drawn together have a tuple."""
        found: dict[str, object] = {}
        for name, axis in self.signature.axes.items():
            if set(members := axis.of.split() or [name]) <= self.layer.keys():
                sizes = tuple(self.layer[member] for member in members)
                size = sizes if axis.of else sizes[0]
                found[name] = self.whole.declared_heads(size) if name == "heads" else size  # type: ignore[arg-type]
        return found

    def _among(self, names: Container[str]) -> Values:
        return {name: value for name, value in self.layer.items() if name in names}

    def used(self) -> list[str]:
        scalars, tensors = self.signature.scalars, self.signature.tensors
        given = [name for name, value in self._among(tensors).items() if value]
        return given + [x for x, y in self._among(scalars).items() if y != scalars[x].default]

    def obstacle(self) -> str | None:
        """A kernel that does not take a scalar may have the layer's value built in."""
        whole, scalars = self.whole, self._among(self.signature.scalars)
        for name, size in self._layer_sizes.items():
            if (listed := whole.declared_sizes(name)) and size not in listed:
                return f"the model has {name} {size}, which it does not list"
        for name, value in scalars.items():
            told = name in whole.options.own or (
                hasattr(whole.options, name) and whole.options.declares(name)
            )
            if (told or not self.kernel.names(name)) and value not in whole.scalar_values(name):
                verb = "declare" if told else "name or declare"
                return f"the model has {name}={value!r}, which it does not {verb}"
        return super().obstacle()

    def pinned(self) -> set[str]:
        axes = self.signature.axes
        sizes = (each for name in self._layer_sizes for each in axes[name].of.split() or [name])
        return {"dtype", *sizes, *self.signature.scalars, *self.signature.tensors}

    def lacking(self) -> list[str]:
        return [name for name in super().lacking() if name in self.signature.tensors]

    def declared_sizes(self, name: str) -> Sequence[object]:
        return (
            [self._layer_sizes[name]] if name in self._layer_sizes else super().declared_sizes(name)
        )

    def scalar_values(self, name: str) -> Sequence[Value]:
        return [self.layer[name]] if name in self.layer else super().scalar_values(name)  # type: ignore[list-item]

    @functools.cached_property
    def fixed(self) -> Values:
        return {self.field_of[x]: y for x, y in self._among(self.signature.scalars).items()}

    def draw_freely(self, rng: Random, config: Config, size: Size) -> D:
        """An op's other fields may follow from the tensors that are given, so those are not set."""
        for _ in range(_TRIES):
            if self._has_its_tensors(case := super().draw_freely(rng, config, size)):
                break
        return case

    def _has_its_tensors(self, case: D) -> bool:
        wanted = self._among(self.signature.tensors)
        return all((name in case.given) == bool(value) for name, value in wanted.items())

    def is_of_kind(self, case: D) -> bool:
        sized = all(case.value(name) == size for name, size in self._layer_sizes.items())
        return sized and self._has_its_tensors(case) and super().is_of_kind(case)
