"""In a worker: plans that draw only the cases of a model's kinds of layer. It names no op."""

from __future__ import annotations

import functools
import math
import pkgutil
from collections.abc import Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING

from oracle.core.case import Case
from oracle.core.one_kind import Narrowed, OneKind
from oracle.core.op import Config, Op
from oracle.core.sizes import Size
from oracle.core.workloads import PARTS, Values
from oracle.declare import UsageError
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.schedule import SIZES, TINY
from oracle.models.needs import goal
from oracle.spec.one_kind import DefinedKind
from oracle.spec.op import DefinedOp

if TYPE_CHECKING:
    from oracle.engine.worker.service import Service
    from oracle.traffic.on_model import Demands

_SAMPLES = 400  # cases of a kind that `supports` must refuse before it is taken to refuse all
_FEW_SAMPLES = 20  # for a kernel without `supports`


def plan_for(op: Op, *plan: *tuple[str, int, bool, bool], demands: Demands) -> Plan:
    """The plan for those kinds that the kernel can serve, or else the whole plan."""
    every = _kinds(op, demands)
    if not (served := [each for each in every if not _obstacle(each)]):
        return Plan(op, *plan)
    narrowed = served[0] if len(served) == 1 else ManyKinds.narrowing(op, served)
    narrowed.absent = _idle_in(every)
    return ModelPlan(narrowed, *plan)


def obstacles(service: Service, name: str, demands: Demands) -> dict[str, str | None]:
    """For the goal of each kind that its op is needed for, why the kernel cannot serve it."""
    op, _ = service.runner_for(service.kernels[name])
    return {each.goal: _obstacle(each) for each in _kinds(op, demands)}


def _kinds(op: Op, demands: Demands) -> list[OneKind]:
    """An op that does no part of a layer still gets the model's dtype and its named sizes."""
    kind: type[OneKind] = DefinedKind if isinstance(op, DefinedOp) else OneKind
    if (part := PARTS.get(op.name)) and part.one_kind:
        kind = pkgutil.resolve_name(part.one_kind)
    wanted = demands.kinds[op.name] if part else [_named(op, each) for each in demands.axes]
    dtype: Values = {"dtype": demands.dtype} if demands.dtype and _has_a_dtype(op) else {}
    found = {goal(values): kind.narrowing(op, dtype | values) for values in wanted}
    for words, each in found.items():
        each.goal = words
    return list(found.values())


def _has_a_dtype(op: Op) -> bool:
    """False for a defined op whose every tensor has a dtype of its own."""
    if not isinstance(op, DefinedOp):
        return "dtype" in op.axes()
    shapes = (*op.signature.tensors.values(), *op.signature.results.values())
    return any(shape.dtype_name is None for shape in shapes)


def _named(op: Op, sizes: Mapping[str, int]) -> Values:
    """The sizes of those axes of a defined op that have the model's names, and can take them."""
    found: Values = {}
    for name, axis in op.signature.axes.items() if isinstance(op, DefinedOp) else ():
        if set(members := axis.of.split() or [name]) <= sizes.keys():
            size = tuple(sizes[member] for member in members) if axis.of else sizes[name]
            if not axis.values or size in axis.values:
                found |= {member: sizes[member] for member in members}
    return found


def _idle_in(kinds: Sequence[OneKind]) -> set[str]:
    used = {name for each in kinds for name in each.used()}
    return {name for each in kinds for name in each.idle} - used


def _obstacle(kind: OneKind) -> str | None:
    """Beyond what its declaration says outright, the kernel must take some case of the kind."""
    if reason := kind.obstacle():
        return reason
    rng = Random(0)
    try:
        random_config(rng, kind)
    except (UsageError, IndexError):
        return "its layout and cache dtypes cannot hold the model's heads"
    for sample in range(_SAMPLES if kind.options.supports else _FEW_SAMPLES):
        size = Size(*SIZES["cpu"][TINY + sample % 3])
        try:
            case = kind.drop_waived(kind.generate(rng, random_config(rng, kind), size))
            case.validate()
        except UsageError as error:
            return f"the op cannot have the model's sizes: {error}"
        if not (reason := kind.mismatch(case) or kind.whole.refusal(case)):
            return None
    words = str(reason).replace("case", "layer")
    return f"{words} for {kind.goal}" if "`supports`" in words else words


class ManyKinds(Narrowed):
    """Every case is of one of these kinds, also while it shrinks."""

    kinds: Sequence[OneKind]

    @classmethod
    def narrowing(cls, whole: Op, parts: Sequence[OneKind]) -> ManyKinds:
        made = type(type(whole).__name__, (cls, type(whole)), {})(whole.kernel, whole.device)
        made.kinds, made.idle = parts, _idle_in(parts)
        return made

    def generate(self, rng: Random, config: Config, size: Size) -> Case:
        part = rng.choice(self.kinds)
        return part.generate(rng, random_config(rng, part), size)

    def mismatch(self, case: Case) -> str | None:
        reasons = [part.mismatch(case) for part in self.kinds]
        return None if None in reasons else reasons[0]


class ModelPlan(Plan):
    """A whole plan for each kind of layer. They take turns, a block at a time."""

    def __init__(
        self, op: Op, effort: str, seed: int, interpreted: bool, compiled_only: bool = False
    ) -> None:
        super().__init__(op, effort, seed, interpreted, compiled_only)
        assert isinstance(op, ManyKinds | OneKind)
        self.kinds = parts = op.kinds if isinstance(op, ManyKinds) else [op]
        self.plans = [Plan(part, effort, seed, interpreted, compiled_only) for part in parts]
        for each, part in zip(self.plans, parts, strict=True):
            each.required[part.goal] = {}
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

    def variations(self, index: int) -> int:
        plan, index = self._place(index)
        return plan.variations(index)

    @functools.cached_property
    def compiled_whole(self) -> set[int]:
        places = map(self._place, range(self.total))
        return {index for index, (plan, at) in enumerate(places) if at in plan.compiled_whole}

    @functools.cached_property
    def required(self) -> dict[str, Config]:
        return {name: pin for each in self.plans for name, pin in each.required.items()}

    def promised(self) -> dict[str, str]:
        """A model's layers may offer no test of a promise, as an encoder's of chunks."""
        return {}

    def goals(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.plans for name in each.goals()))

    def reached(self, case: Case) -> set[str]:
        met: set[str] = set()
        for plan, part in zip(self.plans, self.kinds, strict=True):
            if not part.mismatch(case):
                met |= {*plan.reached(case), part.goal}
        return met
