"""Whether one call gives different results: by itself, or with what fresh memory holds."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from oracle.core.caller import Caller, differing
from oracle.core.case import Case
from oracle.core.explain import complaint
from oracle.core.op import Op, Outputs
from oracle.core.violation import Violation
from oracle.declare import Unsupported
from oracle.engine.clues import Variation
from oracle.engine.worker.fresh import call_with_fresh
from oracle.engine.worker.runner import Runner

_FILLS = {0xFF: "NaN", 0x00: "zeros", 0x7B: "large numbers"}
_FEWEST_ROUNDS = 2
_ROUNDS_TO_BLAME_MEMORY = 6  # a race may follow the fills by chance in fewer


class _Seen(NamedTuple):
    outputs: Outputs
    violation: Violation | None


def measure(op: Op, runner: Runner, case: Case, rounds: int, seconds: float) -> Variation | None:
    """Call in rounds, once with each fill. None if a call ends in an exception or is refused."""
    with contextlib.suppress(Violation, Unsupported):
        return _measure(Caller(op, runner), op.build(case), rounds, seconds)
    return None


def _measure(caller: Caller, inputs: object, rounds: int, seconds: float) -> Variation:
    first = _call(caller, inputs, 0xFF, [])  # it may compile, and warms the allocator
    wrong, deadline = [bool(first.violation)], time.monotonic() + seconds
    earliest: dict[int, _Seen] = {}
    varies = follows = False
    for done in range(1, rounds + 1):
        for byte in _FILLS:
            seen = _call(caller, inputs, byte, [first, *earliest.values()])
            wrong.append(bool(seen.violation))
            varies |= _differ(earliest.setdefault(byte, seen), seen)
        follows = any(_differ(*pair) for pair in itertools.combinations(earliest.values(), 2))
        fewest = _ROUNDS_TO_BLAME_MEMORY if follows and not varies else _FEWEST_ROUNDS
        if done >= fewest and time.monotonic() > deadline:
            break
    right = [_FILLS[byte] for byte, seen in earliest.items() if not seen.violation]
    return Variation(wrong, varies, follows and not varies, right)


def _call(caller: Caller, inputs: object, byte: int, judged: Sequence[_Seen]) -> _Seen:
    try:
        outputs = call_with_fresh(byte, caller, inputs)
    except Violation as violation:
        if violation.kind != "stray write":
            raise
        return _Seen({}, violation)
    same = (each for each in judged if each.outputs and not differing(each.outputs, outputs))
    return next(same, None) or _Seen(outputs, complaint(caller.op, inputs, outputs))


def _differ(a: _Seen, b: _Seen) -> bool:
    """By more than atomics that add in another order would give."""
    return a is not b and (_strays_from(a, b) or _strays_from(b, a))


def _strays_from(a: _Seen, b: _Seen) -> bool:
    """Whether some element that is wrong in `a` has quite another value in `b`."""
    if not a.violation:
        return False
    evidence = a.violation.evidence
    name = evidence.get("result", "")
    if "comparison" not in evidence or name not in a.outputs.keys() & b.outputs.keys():
        return not b.violation
    (got, expected, bound), wrong = evidence["comparison"], evidence["wrong"]
    if a.outputs[name].numel() != got.numel():
        return not b.violation
    ours, theirs = (each.outputs[name].reshape(got.shape).double() for each in (a, b))
    noise = ((ours - expected.double()).abs() / 4).nan_to_num(0, 0, 0)
    noise = 0 if bound is None else noise.maximum(bound / 2)
    alike = (ours == theirs) | (ours.isnan() & theirs.isnan()) | ((ours - theirs).abs() <= noise)
    return bool((wrong & ~alike).any())
