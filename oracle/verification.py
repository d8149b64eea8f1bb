"""`oracle.verify`: the judge alone, on the caller's own tensors."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from oracle.core import registry
from oracle.core.op import Op
from oracle.core.violation import Violation
from oracle.declare import choose, parse_options
from oracle.traffic.arrays import as_tensor

_OPTIONS = ("layout", "numerics", "lse_base", "weight_offset", "cp_mode")
_HINTS = ("kv_heads", "dtype")


class Verified(NamedTuple):
    """How close a right result came, and how much that means."""

    share: float  # the worst error, as a share of its bound
    width: float  # the bound as a share of the values, in the median row: 1 or more tells nothing

    def __str__(self) -> str:
        return (
            f"worst error {self.share:.0%} of its bound, which was {self.width:.1%} of the values"
        )


def verify(op: str, result: Any, /, **arguments: Any) -> Verified:
    """Judge one call's result, and raise `AssertionError` with the diagnosis if it is wrong.

    The keywords are the op's arguments, as torch, NumPy or JAX arrays, and the options `layout`,
    `numerics`, `lse_base` and `weight_offset`. For an op that works in place, the arguments are
    clones from before the call, and `result` holds the tensors after it.
    """
    __tracebackhide__ = True
    options = parse_options({name: arguments.pop(name) for name in _OPTIONS if name in arguments})
    judge = registry.unbound(op, options)
    for name in arguments:
        choose(f"{op} argument", name, (*judge.arguments, *_HINTS, *_OPTIONS))
    given = {name: as_tensor(value) for name, value in arguments.items() if value is not None}
    devices = {value.device.type for value in given.values() if isinstance(value, torch.Tensor)}
    judge.device = "cuda" if "cuda" in devices else "cpu"
    returned = (
        list(map(as_tensor, result)) if isinstance(result, tuple | list) else as_tensor(result)
    )
    evidence: dict[str, Any] = {}
    try:
        evidence["inputs"], evidence["outputs"] = judge.adopt(given, returned)
        score = judge.judge(evidence["inputs"], evidence["outputs"])
    except Violation as violation:
        violation.evidence |= evidence
        raise AssertionError(_diagnosis(judge, violation)) from None
    return Verified(*dataclasses.astuple(score))


def _diagnosis(op: Op, violation: Violation) -> str:
    explanation = op.explain(violation, None) if "inputs" in violation.evidence else None
    lines = [explanation.headline, *explanation.details] if explanation else []
    lines.append(violation.facts)
    if explanation and explanation.remedy:
        lines.append(f"If that is by design, pass {explanation.remedy}")
    return "\n".join([f"{op.name} does not match the reference.", *lines])
