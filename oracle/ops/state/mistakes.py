"""The mistakes that a kernel of any op with a state can make, each as what it would return."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from oracle.core.expectations import Expectations
from oracle.core.op import Explanation
from oracle.ops.state import batch
from oracle.ops.state.batch import S
from oracle.ops.state.drawing import CHUNKS
from oracle.reference.state import Scanned
from oracle.spec.case import Tensors
from oracle.spec.reference import call

if TYPE_CHECKING:
    from oracle.ops.state.op import StateOp

Expected = Callable[[Tensors], Expectations]
Scan = Callable[[slice, Tensor], Scanned]  # the reference on some of a sequence's tokens
Way = Callable[[Scan, int, Tensor], tuple[Tensor, Tensor]]  # given its length and its state


def in_the_formula(op: StateOp[S]) -> Iterator[tuple[Explanation, Expected]]:
    for mistake in op.definition.mistakes:
        yield mistake.explanation, functools.partial(op.expectations, formula=mistake.formula)


def of(op: StateOp[S], case: S) -> Iterator[tuple[Explanation, Expected]]:
    yield from in_the_formula(op)
    for cause, sentence, change in _wrong_starts(case):
        yield Explanation(cause, sentence), functools.partial(_changed, op, change)
    for cause, sentence, way in _wrong_ways(case):
        yield Explanation(cause, sentence), functools.partial(_scanned, op, way)
    for name in _features(op, case):
        words = Explanation(f"ignored-{name}", f"{name} is ignored.")
        yield words, functools.partial(_without, op, name)
    if case.num_seqs > 1 and not case.drafts:
        sentence = "A sequence goes on from the state of the one before it."
        yield Explanation("leaked-state", sentence), functools.partial(_chained, op)


def _wrong_starts(case: S) -> Iterator[tuple[str, str, Callable[[Tensors], Tensors]]]:
    def changed(name: str, change: Callable[[Tensor], Tensor]) -> Callable[[Tensors], Tensors]:
        return lambda inputs: inputs.having(**{name: change(inputs.tensors[name])})

    if case.fresh:
        sentence = "A sequence without a state starts from what its slot holds."
        yield "stale-state", sentence, changed("has_state", torch.ones_like)
        sentence = "Every sequence takes has_state from the first."
        yield "stale-state", sentence, changed("has_state", lambda x: x[:1].expand(len(x)))
    sentence = "A sequence starts from zeros, and not from its state."
    yield "ignored-state", sentence, changed("has_state", torch.zeros_like)
    sentence = "Sequence s starts from slot s, and not from its own."
    yield "wrong-slot-read", sentence, _from_own_index
    if case.drafts > 1:
        sentence = "num_accepted is ignored: a sequence starts from its first draft."
        yield "wrong-draft", sentence, changed("num_accepted", torch.ones_like)
        for step, side in ((1, "after"), (-1, "before")):
            sentence = f"A sequence starts from the draft {side} the last one accepted."
            moved = changed("num_accepted", functools.partial(_moved, step, case.drafts))
            yield "wrong-draft", sentence, moved


def _changed(op: StateOp[S], change: Callable[[Tensors], Tensors], inputs: Tensors) -> Expectations:
    return op.expectations(change(inputs))


def _moved(step: int, drafts: int, accepted: Tensor) -> Tensor:
    return (accepted + step).clamp(1, drafts)


def _from_own_index(inputs: Tensors) -> Tensors:
    old, pool = inputs.tensors["state"], inputs.tensors["state"].clone()
    for run in batch.runs(inputs):
        if run.start and run.sequence < len(old):
            pool[run.start] = old[(run.sequence, *run.start[1:])]
    return inputs.having(state=pool)


def _wrong_ways(case: S) -> Iterator[tuple[str, str, Way]]:
    sentence = "The state is stored before the last token has changed it."
    yield "early-state", sentence, functools.partial(_stored_early, None)
    for chunk in [n for n in CHUNKS if n < case.max_query_len][::-1]:
        sentence = f"The stored state leaves out the tokens after the last whole chunk of {chunk}."
        yield "early-state", sentence, functools.partial(_stored_early, chunk)
        for start, words in ((torch.zeros_like, "zeros"), (torch.clone, "the incoming state")):
            sentence = (
                f"The state is lost after each chunk of {chunk}: the next starts from {words}."
            )
            yield "lost-state", sentence, functools.partial(_restarted, chunk, start)
        for kept in range(case.window or 0):
            seen = f"only the last {kept} of the tokens" if kept else "none of the tokens"
            sentence = f"Each later chunk of {chunk} sees {seen} before it."
            yield "lost-state", sentence, functools.partial(_short_sighted, chunk, kept)
    if len(case.state_shape) > 2 and case.state_shape[-1] == case.state_shape[-2]:
        yield "transposed-state", "The last two axes of the state are swapped.", _transposed


def _stored_early(chunk: int | None, scan: Scan, tokens: int, state: Tensor) -> Scanned:
    kept = (tokens // chunk * chunk or tokens) if chunk else tokens - 1
    return Scanned(scan(slice(None), state).out, scan(slice(kept), state).state)


def _restarted(
    chunk: int, start: Callable[[Tensor], Tensor], scan: Scan, tokens: int, state: Tensor
) -> Scanned:
    firsts = range(0, tokens, chunk)
    parts = [scan(slice(n, n + chunk), start(state) if n else state) for n in firsts]
    return Scanned(torch.cat([part.out for part in parts]), parts[-1].state)


def _short_sighted(chunk: int, kept: int, scan: Scan, tokens: int, state: Tensor) -> Scanned:
    """For a state that slides. The stored one is right, since it is copied from the inputs."""
    out, last = scan(slice(None), state)
    newest = torch.arange(state.shape[-1]) >= state.shape[-1] - kept
    for first in range(chunk, tokens, chunk):
        rows = slice(first, first + chunk)
        out[rows] = scan(rows, scan(slice(first), state).state * newest).out
    return Scanned(out, last)


def _transposed(scan: Scan, tokens: int, state: Tensor) -> Scanned:
    out, state = scan(slice(None), state.mT)
    return Scanned(out, state.mT)


def _scanned(op: StateOp[S], way: Way, inputs: Tensors[S]) -> Expectations:
    def formula(**named: object) -> tuple[Tensor, Tensor]:
        rows = {x: y for x, y in named.items() if x in op.definition.rows and isinstance(y, Tensor)}

        def scan(part: slice, state: Tensor) -> Scanned:
            cut = {name: x[part] for name, x in rows.items()}
            return Scanned(*call(op.definition.reference, named | cut | {"state": state}))

        return way(scan, len(rows[op.definition.rows[0]]), cast(Tensor, named["state"]))

    vars(formula)["__signature__"] = inspect.signature(op.definition.reference)
    return op.expectations(inputs, formula)


def _chained(op: StateOp[S], inputs: Tensors[S]) -> Expectations:
    """Each sequence but the first starts from the right last state of the one before it."""
    runs, values = batch.runs(inputs), batch.values_in(inputs)
    right = op.expectations(inputs)["state"].interval(values["state"].dtype)
    assert right
    for run, state in zip(runs[1:], right.values, strict=False):
        values["state"][run.sequence] = state
    later = {run.sequence for run in runs[1:]}
    fresh = tuple(index for index in inputs.case.fresh if index not in later)
    return op.expectations(batch.assemble(inputs.case.but(fresh=fresh), values))


def _features(op: StateOp[S], case: S) -> Iterator[str]:
    """Those that the case has, and could be without."""
    yield from (x for x, value in case.scalars.items() if value != op.signature.scalars[x].default)
    yield from (each.name for each in op.conditions(case) if each.name in case.given)


def _without(op: StateOp[S], name: str, inputs: Tensors[S]) -> Expectations:
    case, scalar = inputs.case, op.signature.scalars.get(name)
    tensors = {each: x for each, x in inputs.tensors.items() if each != name}
    return op.expectations(
        Tensors(case.having(**{name: scalar.default}) if scalar else case, tensors)
    )
