"""An op that draws only the cases of one kind of a model's layers, also while it shrinks.

`OneKind` comes before an op's own class among the bases of a new one. A subclass of it beside an op
adds what that op's generator needs to know.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Self

from oracle.core.formats import as_float32
from oracle.core.op import OPTIONS, SWITCH, C, Config, Inputs, Op
from oracle.core.sizes import Size
from oracle.core.workloads import Values
from oracle.declare import Options


class Narrowed(Op[C, Inputs]):
    """An op that leaves out some of its features."""

    idle: Collection[str] = ()  # those that none of its kinds of layer uses
    absent: Collection[str] = ()  # those that the whole model does without

    def named_features(self) -> list[str]:
        return [name for name in super().named_features() if name not in self.idle]

    def untested(self) -> list[str]:
        return [name for name in super().untested() if name not in self.absent]


class OneKind(Narrowed[C, Inputs]):
    """`layer` has values for the fields of a case, and None for any other feature that is idle."""

    goal: str  # what a report lists as reached, once a case of this kind has been judged

    def __init__(self, whole: Op[C, Inputs], values: Values) -> None:
        self.whole, self.layer = whole, values
        super().__init__(replace(whole.kernel, options=self._options()), whole.device)
        self.idle = self.absent = values.keys() - self.used()

    @classmethod
    def narrowing(cls, whole: Op[C, Inputs], values: Values) -> Self:
        return type(type(whole).__name__, (cls, type(whole)), {})(whole, values)

    def _listed(self) -> dict[str, object]:
        """The values for which a kernel has an option, as its declaration spells them."""
        found: dict[str, object] = {x: y for x, y in self.layer.items() if x in OPTIONS}
        if isinstance(heads := found.get("heads"), tuple):
            found["heads"] = self.whole.declared_heads((heads[0], heads[1]))
        return found

    def _options(self) -> Options:
        options = self.whole.options
        sizes: dict[str, tuple[object, ...]] = {OPTIONS[x]: (y,) for x, y in self._listed().items()}
        others = set(options.dtypes) - set(sizes.get("dtypes", options.dtypes))
        if others & set(options.cache_dtypes):  # each stands for "not quantised" in its own dtype
            sizes["cache_dtypes"] = tuple(x for x in options.cache_dtypes if x not in others)
        return replace(options, **sizes)  # type: ignore[arg-type]

    def used(self) -> list[str]:
        """The features that the layer switches on: those that differ from a plain case's."""
        plain = {each.name: each.default for each in dataclasses.fields(self.case_type)}
        return [x for x, y in self.layer.items() if x not in OPTIONS and y != plain.get(x)]

    def obstacle(self) -> str | None:
        """What the kernel's declaration lacks for this kind of layer."""
        whole = self.whole
        if unknown := [x for x, y in self.layer.items() if y and x not in self.pinned()]:
            return f"{self.name} has no {' or '.join(unknown)}"
        for axis, value in self._listed().items():
            if getattr(whole.options, OPTIONS[axis]) and value not in whole.axes()[axis]:
                return f"the model has {axis} {value}, which `{OPTIONS[axis]}` does not list"
            if value not in self.axes().get(axis, [value]):
                return f"the model has {axis} {value}, which its layout cannot hold"
        if missing := self.lacking():
            return f"the model uses {' and '.join(missing)}, which it does not name"
        return None

    def pinned(self) -> set[str]:
        """The names whose values every case has. No other may count as checked."""
        return {*self._listed(), *self.fixed, *self.switches, *self.lacking()}

    def lacking(self) -> list[str]:
        """The features in use that the kernel would have to name, and does not."""
        named = {*self.whole.named_features(), *self.kernel.wants}
        return [name for name in self.used() if name in self.arguments and name not in named]

    def axes(self) -> Mapping[str, Sequence[object]]:
        axes = dict(super().axes())  # type: ignore[safe-super]
        for axis in axes.keys() & self.layer.keys() - OPTIONS.keys():
            if axes[axis] is not SWITCH:
                axes[axis] = [self.layer[axis]]
        return axes

    @functools.cached_property
    def switches(self) -> dict[str, bool]:
        switches = [name for name, axis in self.axes().items() if axis is SWITCH]
        return {name: bool(self.layer[name]) for name in switches if name in self.layer}

    @functools.cached_property
    def fixed(self) -> Values:
        """The fields that every case has. Kernels take their scalars in float32."""
        fields = {each.name for each in dataclasses.fields(self.case_type)} - OPTIONS.keys()
        return {
            name: as_float32(value) if type(value) is float and name in self.features else value
            for name, value in self.layer.items()
            if name in fields and not (value is True and name in self.switches)
        }

    def generate(self, rng: Random, config: Config, size: Size) -> C:
        return self.draw_freely(rng, {**config, **self.switches}, size).but(**self.fixed)

    def draw_freely(self, rng: Random, config: Config, size: Size) -> C:
        """A case of the op's own generator."""
        return super().generate(rng, config, size)  # type: ignore[safe-super]

    def is_of_kind(self, case: C) -> bool:
        alike = all(getattr(case, name) == value for name, value in self.fixed.items())
        return alike and self.switches.items() <= self.config(case).items()

    def mismatch(self, case: C) -> str | None:
        if not self.is_of_kind(case):
            return "the case is of no layer of the model"
        return super().mismatch(case)
