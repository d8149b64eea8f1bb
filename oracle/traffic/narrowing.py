"""In a worker: an op that draws only the cases of a model's kinds of layer.

A kind is given as values for the op's axes and features, so any op can be narrowed.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Any

from oracle.core.case import Case
from oracle.core.formats import as_float32
from oracle.core.op import OPTIONS, SWITCH, Config, Op
from oracle.core.sizes import Size, chance, edgy
from oracle.core.typed import structure
from oracle.declare import Options, UsageError
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.plan import SIZES, TINY, Plan
from oracle.models.needs import Values, goal
from oracle.ops.attention.op import PagedAttention, without
from oracle.traffic.heads import declared_heads

if TYPE_CHECKING:
    from oracle.engine.worker.service import Service

Kinds = Mapping[str, object]  # for each op, a list of `Values` as JSON

_PAST_THE_WINDOW = "a context longer than the window"
_STRETCHED_EDGES = (7, 14)  # boundary cases that outgrow the window, however long it is
_LONGEST_STRETCH = 2**17
_SAMPLES = 400  # cases of a kind that `supports` must refuse before it is taken to refuse all


def plan_for(op: Op, *plan: Any, kinds: Kinds, dtype: str | None) -> Plan:
    """The plan for those kinds that the kernel can serve, or else the whole plan."""
    own = _kinds_of(op, kinds)
    served = [each for each in own if not _obstacle(op, each, dtype)]
    return ModelPlan(_narrowed(op, served, dtype, own), *plan) if served else Plan(op, *plan)


def obstacles(service: Service, name: str, kinds: Kinds, dtype: str | None) -> list[str | None]:
    """For each kind that its op is needed for, why this kernel cannot serve it, if it cannot."""
    op, _ = service.runner_for(service.kernels[name])
    return [_obstacle(op, each, dtype) for each in _kinds_of(op, kinds)]


def _kinds_of(op: Op, kinds: Kinds) -> list[Values]:
    """An op that no model decides anything of still gets the model's dtype."""
    return structure(list[Values], kinds.get(op.name, [{}]), "the model")


def _obstacle(op: Op, values: Values, dtype: str | None) -> str | None:
    for axis, value in _sizes(op, values, dtype).items():
        if getattr(op.options, OPTIONS[axis]) and value not in op.axes()[axis]:
            return f"the model has {axis} {value}, which `{OPTIONS[axis]}` does not list"
    used = [name for name in _used(op, values) if name in op.arguments]
    if missing := [x for x in used if x not in op.named_features() and not op.kernel.names(x)]:
        return f"the model uses {' and '.join(missing)}, which it does not name"
    narrowed, rng = _narrowed(op, [values], dtype, [values]), Random(0)
    try:
        random_config(rng, narrowed)
    except (UsageError, IndexError):
        return "its layout and cache dtypes cannot hold the model's heads"
    if op.options.supports:
        sizes = (Size(*SIZES["cpu"][TINY + n % 3]) for n in range(_SAMPLES))
        cases = (narrowed.generate(rng, random_config(rng, narrowed), size) for size in sizes)
        if all(narrowed.refusal(narrowed.drop_waived(case)) for case in cases):
            return f"`supports` is false for {goal(values)}"
    return None


def _sizes(op: Op, values: Values, dtype: str | None) -> dict[str, Any]:
    """The values for which a kernel has an option, as its declaration spells them."""
    sizes: dict[str, Any] = {axis: value for axis, value in values.items() if axis in OPTIONS}
    if dtype and "dtype" in op.axes():
        sizes["dtype"] = dtype
    if "heads" in sizes:
        sizes["heads"] = declared_heads(op, sizes["heads"])
    return sizes


def _used(op: Op, values: Values) -> list[str]:
    """The features that these values switch on: those that differ from a plain case's."""
    plain = {each.name: each.default for each in dataclasses.fields(op.case_type)}
    return [name for name, value in values.items() if name not in OPTIONS and value != plain[name]]


def _options(op: Op, kinds: Sequence[Values], dtype: str | None) -> Options:
    sizes = [_sizes(op, each, dtype) for each in kinds]
    declared: dict[str, Any] = {
        OPTIONS[axis]: tuple(dict.fromkeys(each[axis] for each in sizes)) for axis in sizes[0]
    }
    others = set(op.options.dtypes) - set(declared.get("dtypes", op.options.dtypes))
    if others & set(op.options.cache_dtypes):  # each stands for "not quantised" in its own dtype
        declared["cache_dtypes"] = tuple(x for x in op.options.cache_dtypes if x not in others)
    return replace(op.options, **declared)


def _narrowed(op: Op, kinds: list[Values], dtype: str | None, every: list[Values]) -> ModelOp:
    """The op for these kinds, out of `every` kind that the model needs it for."""
    one = ModelAttention if isinstance(op, PagedAttention) else OneKind
    kernel = replace(op.kernel, options=_options(op, kinds, dtype))
    made = type(type(op).__name__, (ModelOp if kinds[1:] else one, type(op)), {})(kernel, op.device)
    made.kinds = kinds
    made.parts = [_narrowed(op, [each], dtype, every) for each in kinds] if kinds[1:] else [made]
    made.idle = {name for each in kinds for name in each}
    made.absent = made.idle - {name for each in every for name in _used(op, each)}
    made.idle -= {name for each in kinds for name in _used(op, each)}
    return made


class ModelOp(Op[Any, Any]):
    """Every case is of one of these kinds, also while it shrinks."""

    kinds: list[Values]
    parts: list[ModelOp]  # the op for each kind alone
    idle: set[str]  # the features that none of these kinds uses
    absent: set[str]  # those that the whole model does without

    def named_features(self) -> list[str]:
        return [name for name in super().named_features() if name not in self.idle]

    def untested(self) -> list[str]:
        return [name for name in super().untested() if name not in self.absent]

    def axes(self) -> Mapping[str, Sequence[Any]]:
        axes = dict(super().axes())  # type: ignore[safe-super]
        for axis in axes.keys() & self.kinds[0].keys() - OPTIONS.keys():
            if axes[axis] is not SWITCH:
                axes[axis] = [each[axis] for each in self.kinds]
        return axes

    def generate(self, rng: Random, config: Config, size: Size) -> Case:
        part = rng.choice(self.parts)
        return part.generate(rng, random_config(rng, part), size)

    def mismatch(self, case: Case) -> str | None:
        reasons = [part.mismatch(case) for part in self.parts]
        return None if None in reasons else reasons[0]


class OneKind(ModelOp):
    @functools.cached_property
    def fixed(self) -> dict[str, Any]:
        """The fields that every case has. Kernels take their scalars in float32."""
        axes = self.axes()
        return {
            name: as_float32(value) if type(value) is float and name in self.features else value
            for name, value in self.kinds[0].items()
            if name not in OPTIONS and not (value is True and axes.get(name) is SWITCH)
        }

    @functools.cached_property
    def switches(self) -> dict[str, bool]:
        values = self.kinds[0]
        switches = [name for name, axis in self.axes().items() if axis is SWITCH]
        return {name: bool(values[name]) for name in switches if name in values}

    def generate(self, rng: Random, config: Config, size: Size) -> Case:
        config = {**config, **self.switches}
        drawn = super(ModelOp, self).generate(rng, config, size)  # type: ignore[safe-super]
        return drawn.but(**self.fixed)

    def mismatch(self, case: Case) -> str | None:
        alike = all(getattr(case, name) == value for name, value in self.fixed.items())
        if not alike or not self.switches.items() <= self.config(case).items():
            return "the case is of no layer of the model"
        return super(ModelOp, self).mismatch(case)


class ModelAttention(OneKind, PagedAttention[Any]):
    """Attention draws its values to suit its scale and cap, and its lengths to suit its window."""

    def generate(self, rng: Random, config: Config, size: Size) -> Case:
        """`blank` has set the scale and the cap, so they are not drawn."""
        drawing = copy.copy(self)
        drawing.kernel = replace(self.kernel, wants=without(self.kernel.wants, ["scale"]))
        config = {**config, **self.switches, "softcap": False}
        return super(ModelOp, drawing).generate(rng, config, size).but(**self.fixed)

    def blank(self, rng: Random, config: Config, size: Size) -> Any:
        """A real window is longer than most cases, so some get a sequence that outgrows it."""
        window = self.fixed["window"]
        case = super().blank(rng, {**config, "window": window}, size).but(**self.fixed)
        whole = self.ragged and "no_prefix" in self.waived  # then its cost is the window squared
        narrow = self.precision(case.dtype).sums.largest < 2**16  # a sum of ones must fit
        most = min(size.tokens, 4000) if whole or narrow else _LONGEST_STRETCH
        if not window or not case.max_seq_len <= window < most:
            return case
        cost = window * case.kv_heads * (1 / 32 if size.interpreted else case.head_size)
        if size.edge not in _STRETCHED_EDGES and not chance(rng, min(size.work / cost, 1) / 3):
            return case
        lengths = case.lengths
        s = rng.choice([s for s, pair in enumerate(lengths) if all(pair)])
        total = window + edgy(rng, 2 * case.page_size + 64, 1, [case.page_size])
        lengths[s] = (total if whole else min(lengths[s][0], 20, total), total)
        return case.with_lengths(lengths)

    @property
    def goals(self) -> Sequence[str]:
        return [*super().goals, *[_PAST_THE_WINDOW] * bool(self.fixed["window"])]

    def reached(self, case: Any) -> set[str]:
        past = case.window and case.max_seq_len > case.window
        return super().reached(case) | ({_PAST_THE_WINDOW} if past else set())


class ModelPlan(Plan):
    """A whole plan for each kind of layer. They take turns, a block at a time."""

    op: ModelOp

    def __init__(self, op: ModelOp, *plan: Any, **keywords: Any) -> None:
        super().__init__(op, *plan, **keywords)
        self.plans = [Plan(part, *plan, **keywords) for part in op.parts]
        for each, values in zip(self.plans, op.kinds, strict=True):
            each.required[goal(values)] = {}
        blocks = max(math.ceil(each.total / self.block) for each in self.plans)
        self.total = len(self.plans) * blocks * self.block

    def _place(self, index: int) -> tuple[Plan, int]:
        block, step = divmod(index, self.block)
        block, turn = divmod(block, len(self.plans))
        return self.plans[turn], block * self.block + step

    def law(self, index: int) -> str:
        plan, index = self._place(index)
        return plan.law(index)

    def case(self, index: int, attempt: int = 0, goal: str | None = None) -> Case:
        if goal:
            able = [each for each in self.plans if goal in each.required]
            return able[index % len(able)].case(index, attempt, goal)
        plan, index = self._place(index)
        return plan.case(index, attempt)

    @functools.cached_property
    def compiled_whole(self) -> set[int]:
        places = map(self._place, range(self.total))
        return {index for index, (plan, at) in enumerate(places) if at in plan.compiled_whole}

    @functools.cached_property
    def required(self) -> dict[str, Config]:
        return {name: pin for each in self.plans for name, pin in each.required.items()}

    def goals(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.plans for name in each.goals()))

    def reached(self, case: Case) -> set[str]:
        met: set[str] = set()
        for plan, values in zip(self.plans, self.op.kinds, strict=True):
            if not plan.op.mismatch(case):
                met |= {*plan.reached(case), goal(values)}
        return met
