"""`oracle.verify`: the judge alone, on the caller's own tensors."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from oracle.core import registry
from oracle.core.caller import flattened
from oracle.core.expectations import Interval, Within
from oracle.core.explain import complaint, redeclared
from oracle.core.formats import FORMATS, bits
from oracle.core.op import Op, Outputs
from oracle.core.paged.op import CACHES
from oracle.core.paged.scales import SCALE_CACHES
from oracle.core.recorded.arrays import as_tensor, is_array
from oracle.core.violation import Violation
from oracle.declare import Defined, choose, parse_options

_POOLS = (*CACHES, *SCALE_CACHES)
OPTIONS = ("layout", "numerics", "lse_base", "weight_offset", "cp_mode", "ties")


class Inconclusive(AssertionError):
    """The result was not found wrong, but a wrong one would have passed as well."""


class Verified(NamedTuple):
    """How close a right result came, and how much that means."""

    share: float  # the worst error, as a share of its bound
    width: float  # the bound as a share of the values, in the median row

    def __str__(self) -> str:
        return (
            f"worst error {self.share:.0%} of its bound, which was {self.width:.1%} of the values"
        )


@runtime_checkable
class Ragged(Protocol):
    """Inputs whose results have some rows for each sequence."""

    @property
    def row_ranges(self) -> Sequence[slice]: ...


def verify(op: str | Defined, result: object, /, **arguments: object) -> Verified:
    """Judge one call's result, and raise `AssertionError` with the diagnosis if it is wrong.

    The keywords are the op's arguments, as torch, NumPy or JAX arrays, and the options `layout`,
    `numerics`, `lse_base`, `weight_offset`, `cp_mode` and `ties`. For an op that works in place,
    the arguments are clones from before the call, and `result` holds the tensors after it. A call
    on which a wrong result would pass too raises `Inconclusive`, which is an `AssertionError`.
    """
    __tracebackhide__ = True
    started = time.process_time()
    taken = registry.unbound(op).facts()  # a defined op may draw a scalar of an option's name
    names = [name for name in OPTIONS if name in arguments and name not in taken]
    options = parse_options({name: arguments.pop(name) for name in names})
    judge = registry.unbound(op, options)
    for name in arguments:
        choose(f"{judge.name} argument", name, (*judge.arguments, *judge.hints, *OPTIONS))
    given = {name: _converted(value) for name, value in arguments.items() if value is not None}
    devices = {value.device.type for value in given.values() if isinstance(value, torch.Tensor)}
    judge.device = "cuda" if "cuda" in devices else "cpu"
    returned = [as_tensor(x) if hasattr(x, "__array__") else x for x in flattened(result)]
    evidence: dict[str, object] = {}
    try:
        inputs, outputs = judge.from_arguments(given, returned)
        evidence = {"inputs": inputs, "outputs": outputs}
        score = judge.judge(inputs, outputs)
    except Violation as violation:
        # The study of a long context may take half as long as judging it did.
        now = time.process_time()
        violation.evidence |= evidence | {"deadline": now + (now - started) / 2}
        raise AssertionError(_diagnosis(judge, violation)) from None
    caches = [x for name in _POOLS if isinstance(x := given.get(name), Tensor)]
    written = [x for x in returned if isinstance(x, Tensor) and _is_like(x, caches)]
    reason = _written_already(caches, written, outputs)
    # A plain write is exact, and even without tokens the whole of its cache has been compared.
    if not reason and len(written) < len(returned):
        reason = tells_nothing(judge, inputs, outputs)
    if reason:
        raise Inconclusive(f"This call of {judge.name} tells nothing: {reason}")
    return Verified(*dataclasses.astuple(score))


def _converted(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_converted(each) for each in value]
    return as_tensor(value) if is_array(value) else value


def _diagnosis(op: Op, violation: Violation) -> str:
    explanation = op.explain(violation, None) if "inputs" in violation.evidence else None
    lines = [explanation.headline, *explanation.details] if explanation else []
    lines.append(violation.facts)
    if explanation and explanation.remedy:
        lines.append(f"If that is by design, pass {explanation.remedy}")
    elif not explanation and _passes_in_tf32(op, violation):
        lines.append('It passes under numerics={"operands": "tf32"}, the default of `tl.dot`.')
    return "\n".join([f"{op.name} does not match the reference.", *lines])


def _passes_in_tf32(op: Op, violation: Violation) -> bool:
    inputs, numerics = violation.evidence.get("inputs"), op.options.numerics
    if not inputs or inputs.case.dtype != "float32" or "operands" in numerics:
        return False
    if not isinstance(inputs, Ragged) and "spread" not in op.judge_name:  # it has no products
        return False
    coarser = redeclared(op, numerics={**numerics, "operands": "tf32"})
    return not complaint(coarser, inputs, violation.evidence["outputs"])


def _is_like(result: Tensor, caches: Sequence[Tensor]) -> bool:
    return any((result.shape, result.dtype) == (each.shape, each.dtype) for each in caches)


def _written_already(old: Sequence[Tensor], new: Sequence[Tensor], outputs: Outputs) -> str | None:
    if not new or len(new) != len(old) or not any(each.numel() for each in outputs.values()):
        return None
    same = all(bits(x).equal(bits(y).to(x.device)) for x, y in zip(old, new, strict=True))
    words = "the caches held these tokens before the write. Clone them before the call."
    return words if same else None


def tells_nothing(op: Op, inputs: object, outputs: Outputs) -> str | None:
    """Why it means nothing that these outputs passed, and what to do about it."""
    if not any(each.numel() for each in outputs.values()):
        return "it has no rows, so no value was judged."
    expectations = op.expectations(inputs)
    if not expectations:
        return "a value of the reference overflows float32, or a result does not fit its dtype."
    sequences = inputs.row_ranges if isinstance(inputs, Ragged) else [slice(None)]
    for name, tensor in outputs.items():
        expectation = expectations.get(name)
        if not expectation or (isinstance(expectation, Within) and expectation.secondary):
            continue
        asked = expectation.estimate(tensor.dtype)
        if not asked or asked.bounds is None or not tensor.numel():
            continue
        blind = _blind(asked, tensor.dtype)
        for index, rows in enumerate(sequences):
            if 2 * blind[rows].sum() > len(blind[rows]):
                where = f" for sequence {index}" if len(sequences) > 1 else ""
                return (
                    f"zeros in `{name}` would pass{where}, since rounding may be as large as the"
                    " values. Use smaller logits, fewer keys, values that do not cancel, or finer"
                    " `numerics` if the kernel keeps to them."
                )
    return None


def _blind(asked: Interval, dtype: torch.dtype) -> Tensor:
    """The tokens for which zeros would pass, although they are not the right answer."""
    assert asked.bounds is not None
    rows = len(torch.atleast_1d(asked.values))
    expected, bound = asked.values.abs().reshape(rows, -1), asked.bounds.reshape(rows, -1)
    expected = expected.nan_to_num(1)  # where the reference is NaN, nothing is judged
    bound = bound.nan_to_num(math.inf)
    # A few steps among the subnormals are 0, as far as the dtype can tell.
    nothing = 32 * FORMATS["float16"].tiny if dtype == torch.float16 else 2.0**-100
    return (expected <= bound).all(1) & (expected > 0).any(1) & (bound > nothing).any(1)
