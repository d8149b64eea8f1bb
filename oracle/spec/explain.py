"""Why a kernel of a defined op is wrong: a mistake that its author names, or one of any op."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.compare import shares
from oracle.core.expectations import Expectation, Interval
from oracle.core.explain import (
    Call,
    Diagnosis,
    Fit,
    Hypothesis,
    agreed,
    investigate,
    narrow_arithmetic,
    nudged,
    stale_scratch,
    stray_write,
    survivors,
    unwritten,
)
from oracle.core.op import Explanation
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.declare import UsageError
from oracle.spec.case import DefinedCase, Tensors
from oracle.spec.reference import call

if TYPE_CHECKING:
    from oracle.spec.definition import Piece
    from oracle.spec.op import DefinedOp

_GAIN = 4  # a formula that only just brings an error within its bound explains nothing


def explain(op: DefinedOp, violation: Violation, caller: Caller | None) -> Explanation | None:
    own = op.definition.studies or [functools.partial(wrong_formula, op)]
    return investigate(op, violation, caller, stray_write, unwritten, stale_scratch, *own)


def wrong_formula(op: DefinedOp, diagnosis: Diagnosis) -> Explanation | None:
    """An author's mistakes come before the common ones, which they may put in better words."""
    name = diagnosis.violation.evidence.get("result")
    if not diagnosis.first or name in op.definition.predicates:
        return None
    calls = diagnosis.calls(_other_values(op, diagnosis.case), _other_arguments(op, diagnosis.case))
    named = [(each.explanation, each.formula) for each in op.definition.mistakes]
    for mistakes in (named, _common_mistakes(op)):
        hypotheses = [
            Hypothesis(_for_kernel(op, words), functools.partial(_fit, op, diagnosis, formula))
            for words, formula in mistakes
        ]
        if found := survivors(hypotheses, calls):
            return agreed(found)
    errors = functools.partial(_errors, op, str(name))
    return _overflow(diagnosis) or narrow_arithmetic(diagnosis, calls, nudge, errors)


def _for_kernel(op: DefinedOp, words: Explanation) -> Explanation:
    """Declaring a scalar is no remedy for a kernel that is handed it."""
    declared = (words.remedy or "").partition("=")[0]
    return words._replace(remedy=None) if op.kernel.names(declared) else words


def _fit(op: DefinedOp, diagnosis: Diagnosis, formula: Piece, made: Call) -> Fit:
    """How well a formula reproduces the result that was wrong."""
    diagnosis.check_budget()
    name = diagnosis.violation.evidence["result"]
    got = made.outputs[name]
    try:
        changed = op.expectations(made.inputs, formula).get(name)
    except UsageError:  # the formula does not take these sizes or scalars
        return Fit.NO
    right = op.expectations(made.inputs).get(name)
    if not changed or not right:
        return Fit.LOOSELY
    (values, bounds), exact = _interval(changed, got), _interval(right, got).values
    if bounds is None:
        return Fit.CLOSELY if torch.equal(got, values) else Fit.NO
    judged = bounds.isfinite() & values.isfinite()
    if (got.double().isfinite() & values.isnan()).any() or not judged.any():
        return Fit.NO if got.double().isfinite().all() and got.numel() else Fit.LOOSELY
    near, far = (float(shares(got, each, bounds)[judged].max()) for each in (values, exact))
    return Fit.NO if near > 1 else Fit.CLOSELY if far > max(_GAIN * near, 1) else Fit.LOOSELY


def _interval(expectation: Expectation, got: Tensor) -> Interval:
    interval = expectation.estimate(got.dtype)
    assert interval
    return interval


def _errors(op: DefinedOp, name: str, made: Call) -> Tensor:
    got = made.outputs[name].double()
    if not (expectation := op.expectations(made.inputs).get(name)):
        return torch.zeros_like(got)
    values, bounds = _interval(expectation, made.outputs[name])
    return (got - values) / (1 if bounds is None else bounds)


def nudge(inputs: Tensors, stream: Stream) -> Tensors:
    floats = {name: x for name, x in inputs.tensors.items() if x.is_floating_point()}
    return inputs.having(**{name: nudged(x, stream) for name, x in floats.items()})


def _overflow(diagnosis: Diagnosis) -> Explanation | None:
    """Large values give infinity, NaN or 0, and the same values near 1 are right."""
    case, evidence = diagnosis.case, diagnosis.violation.evidence
    assert diagnosis.first
    got = diagnosis.first.outputs[evidence["result"]].double().reshape(evidence["wrong"].shape)
    if case.exponents[1] <= 0 or got[evidence["wrong"]].nan_to_num(0, 0, 0).any():
        return None
    if not diagnosis.passes(case.but(exponents=(0, 0))):
        return None
    tensors = [x.double() for x in diagnosis.inputs.tensors.values() if x.is_floating_point()]
    peak = max(float(x.nan_to_num(0, 0, 0).abs().max()) for x in tensors if x.numel())
    detail = f"Values reach {peak:.3g}, and no value of the reference overflows. Near 1 they pass."
    return Explanation("overflow", "A value in the kernel overflows.", (detail,))


def _other_values(op: DefinedOp, case: DefinedCase) -> Iterator[DefinedCase]:
    """The same sizes again, with ordinary values and with those at which a small scalar matters."""
    yield case.but(seed=case.seed + 1)
    for step, probe in enumerate(("normal", "offset"), 2):
        yield case.but(seed=case.seed + step, probe=probe, exponents=(0, 0))
    yield from _near_scalars(case)


def _near_scalars(case: DefinedCase) -> Iterator[DefinedCase]:
    for value in dict.fromkeys(case.scalars.values()):
        if isinstance(value, float) and 0 < value < 0.1:
            for exponent in (round(math.log2(value) / 2), round(math.log2(value)) - 2):
                yield case.but(probe="normal", exponents=(exponent - 1, exponent + 1))


def _other_arguments(op: DefinedOp, case: DefinedCase) -> Iterator[DefinedCase]:
    """Many formulas fit a case of one element, so they must foresee a larger one too."""
    larger = {name: max(case.sizes[name], 7 + 6 * i) for i, name in enumerate(op.resizable())}
    wide = case.having(**larger).but(probe="offset", exponents=(0, 0), first_slot=0)
    yield wide
    yield from itertools.islice(_near_scalars(wide), 1)
    for name, value in case.scalars.items():
        for other in [each for each in op.scalar_values(name) if each != value][-1:]:
            changed = wide.having(**{name: other})
            yield next(_near_scalars(changed), changed)


def _common_mistakes(op: DefinedOp) -> Iterator[tuple[Explanation, Piece]]:
    """An argument is left out or multiplied by another, or two are swapped."""
    signature = op.signature

    def changed(**sources: object) -> Piece:
        def formula(**arguments: object) -> object:
            new = {x: y(arguments) if callable(y) else y for x, y in sources.items()}
            return call(op.definition.reference, arguments | new)

        vars(formula)["__signature__"] = inspect.signature(op.definition.reference)
        return formula

    for name, scalar in signature.scalars.items():
        values = [*scalar.values, op.usual(name)]
        values += [0.0, 1.0] if isinstance(values[0], float) else []
        values += [False, True] if isinstance(values[0], bool) else []
        for value in dict.fromkeys(values):
            sentence = f"{name} is ignored: the kernel uses {value!r}."
            remedy = f"{name}={value!r}" if value in scalar.values else None
            yield Explanation(f"ignored-{name}", sentence, (), remedy), changed(**{name: value})
    for name, shape in signature.tensors.items():
        words = Explanation(f"ignored-{name}", f"{name} is ignored.")
        if shape.optional:
            yield words, changed(**{name: None})
        elif name != next(iter(signature.tensors)) and name not in signature.indices:
            for like in (torch.zeros_like, torch.ones_like):
                yield words, changed(**{name: lambda x, name=name, like=like: like(x[name])})
    for a, b in itertools.combinations(signature.tensors, 2):
        if signature.tensors[a] == signature.tensors[b] and not signature.indices.keys() & {a, b}:
            swapped = changed(**{a: lambda x, b=b: x[b], b: lambda x, a=a: x[a]})
            yield Explanation(f"misordered-{a}-{b}", f"{a} and {b} are swapped."), swapped
    optional = [name for name, shape in signature.tensors.items() if shape.optional]
    for a, b in itertools.product(optional, signature.tensors):
        fits = a != b and signature.tensors[a].dims == signature.tensors[b].dims
        if fits and not signature.indices.keys() & {a, b}:
            product = changed(**{a: functools.partial(_product, a, b)})
            yield Explanation(f"misordered-{a}", f"{a} is multiplied by {b}."), product


def _product(a: str, b: str, given: Mapping[str, Tensor | None]) -> Tensor | None:
    x, y = given[a], given[b]
    return x if x is None or y is None else x * y
