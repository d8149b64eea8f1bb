"""The laws that hold for every op. Each call in them is also judged against the reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from oracle.core import gpu_laws, placed_calls
from oracle.core.caller import Caller, Launch
from oracle.core.case import Case
from oracle.core.compare import Score
from oracle.core.formats import as_float32
from oracle.core.layout_laws import layout_laws
from oracle.core.op import Law, Op, takes
from oracle.core.results import (
    COMPILES,
    MATCHES,
    REPEATED,
    SANITIZERS,
    SECOND_CALL,
    STREAM_ORDER,
)


def matches_the_reference(caller: Caller, case: Case) -> None:
    placed_calls.call(caller, case)


def second_call(caller: Caller, case: Case) -> None:
    """New contents, and new scalars, at the same addresses and shapes get their own answer."""
    memory = None
    for each in in_succession(caller.op, case):
        launch = Launch(caller, caller.op.build(each), memory)
        launch.run()
        memory = launch.memory


def in_succession(op: Op, case: Case) -> list[Case]:
    """The calls of that law. A plan that is kept from a lighter call is too small for the case."""
    lighter = op.precursor(case)
    return [*([lighter] if lighter and takes(op, lighter) else []), case, follower(op, case)]


def follower(op: Op, case: Case) -> Case:
    """The case of a second call. Its features are the same, have other values, or are off."""
    other = op.twin(case)
    for name in op.named_features():
        condition = next((each for each in op.conditions(other) if each.name == name), None)
        if condition and name in vars(other) and case.seed % 3:
            value = _another(getattr(other, name), op.listed(name)) if case.seed % 3 == 1 else None
            changed = condition.without if value is None else other.but(**{name: value})
            other = other if op.refusal(changed) else changed
    return case.but(seed=case.seed + 1) if op.refusal(other) else other


def _another(value: object, listed: Sequence[object] = ()) -> object:
    """A value of the same kind that stays within the same limits, or on the same list."""
    if isinstance(value, float) and value in listed:
        return next((each for each in listed if isinstance(each, float) and each != value), None)
    if isinstance(value, tuple):
        return tuple(map(_another, value))
    if isinstance(value, float):
        return as_float32(0.75 * value)
    return (value // 2 or 2) if type(value) is int else None


def repeated_calls(caller: Caller, case: Case) -> None:
    """Every one of several identical calls is right. A race is wrong in some."""
    launch = Launch(caller, caller.op.build(case))
    first = launch.run()
    if case.seed % 4 == 0:  # a measure costs as much as a verdict
        caller.measures.update(caller.op.measure(launch.inputs, first))
    for _ in range(20 if caller.runner.device.type == "cuda" else 5):
        later = launch.again()
        caller.agree(
            "deterministic", *(caller.op.defined(launch.inputs, x) for x in (later, first))
        )


def graph_replay(caller: Caller, case: Case) -> None:
    """A captured call, replayed on new contents, gives their answer."""
    first = Launch(caller, caller.op.build(case))
    first.run()
    # A plan is made from the indices, so only the values may change under it.
    twin = case.but(seed=case.seed + 1) if first.planned else caller.op.twin(case)
    with caller.trait("graph_safe"):
        graph = torch.cuda.CUDAGraph()
        with first.guard(), torch.cuda.graph(graph):
            returned = first.fire()
        second = Launch(caller, caller.op.build(twin), first.memory)
        with second.guard():
            graph.replay()
        second.judge(second.collect(returned))


def compiles(caller: Caller, case: Case) -> None:
    """The launcher takes the case and its kernels compile. Nothing runs, so nothing is judged."""
    launch = Launch(caller, caller.op.build(case))
    with launch.guard():
        launch.fire()
    caller.score = Score(width=0)


ONLY_COMPILED = {COMPILES: Law(COMPILES, compiles, 100)}


def laws_of(op: Op) -> dict[str, Law]:
    """The laws that apply to this kernel on its device. The first gets the cases that are left."""
    others = [
        Law(SECOND_CALL, second_call, 9),
        op.measuring("deterministic", REPEATED, repeated_calls),
        *layout_laws(op),
        *op.laws(),
    ]
    if op.device == "cuda" and op.options.framework == "torch":
        promised = "graph_safe" in op.options.promises
        others += [
            *(
                Law(name, gpu_laws.unguarded if tool == "memcheck" else gpu_laws.unpoisoned, 0)
                for name, tool in SANITIZERS.items()
            ),
            Law(STREAM_ORDER, gpu_laws.stream_order, 2),
            Law("graph replay", graph_replay, 1 + 3 * promised, "graph_safe"),
        ]
    first = Law(MATCHES, matches_the_reference, 100 - sum(law.weight for law in others))
    return {law.name: law for law in (first, *others)}
