"""Tested hypotheses of a wrong selection: the kernel's picks are right for changed inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import cast

import torch
from torch import Tensor

from oracle.core.case import Case
from oracle.core.explain import Call, Diagnosis, complaint, redeclared
from oracle.core.op import Explanation, Op
from oracle.core.stream import Stream
from oracle.declare import dtype_name
from oracle.ops.selection.scores import from_ranks, ranks_of
from oracle.spec.case import Tensors
from oracle.spec.op import DefinedOp

Change = Callable[[Tensors], Tensors]
Guess = tuple[Explanation, Op, Change]  # with the op that judges the changed inputs
_MALFORMED = {
    "padding": Explanation("missing-padding", "A row of under k candidates does not end in -1."),
    "missing": Explanation("missed-pick", "A row has too few picks before its -1."),
    "outside": Explanation("index-outside", "An index lies outside the row's candidates."),
    "repeated": Explanation("repeated-index", "A candidate is taken twice."),
}
_FEWEST_BITS = 6
_HALVES = {19: torch.float16, 16: torch.bfloat16}  # by the bits of a float32 that they keep


def wrong_picks(diagnosis: Diagnosis) -> Explanation | None:
    if not diagnosis.first:
        return None
    case, op = diagnosis.case, diagnosis.op
    longer = [
        (2 * n + case.sizes["k"] + 41, start and start + 37) for n, start in case.batch[:2] * 2
    ]
    wide = case.with_batch(longer, 3).but(exponents=(0, 0))
    others = [wide.but(probe=probe) for probe in ("normal", "crowded", "tied", "subnormal")]
    calls = diagnosis.calls([case.but(seed=case.seed + 1)], others)
    calls += filter(None, (diagnosis.call(x, alike=False) for x in _tidy(diagnosis, others[0])))
    wrong = [call for call in calls if call.wrong]
    if found := _best(diagnosis, _hypotheses(op), calls):
        return found
    for words, coarser in _coarser(calls[0].inputs.tensors["scores"].itemsize):
        if _best(diagnosis, [(words, redeclared(op, ties="any"), _scores(coarser))], wrong, True):
            return words if _right_when_apart(diagnosis) else None
    flaw = diagnosis.violation.evidence["flaw"]
    found = _absolute(op, wrong) or _wrapped(op, wrong) or _MALFORMED.get(flaw)
    return found or _best(diagnosis, _cuts(op, calls[0].inputs), calls, True)


def _best(
    diagnosis: Diagnosis, guesses: Iterable[Guess], calls: list[Call], narrow: bool = False
) -> Explanation | None:
    """The first guess that gives every call's picks, or else the first that gives the wrong ones.

    The latter takes a wrong call of other sizes, or a `narrow` fault that few rows can show.
    """

    def fits(judge: Op, change: Change, tests: Iterable[Call]) -> bool:
        diagnosis.check_budget()
        return not any(complaint(judge, change(x.inputs), x.outputs) for x in tests)

    wrong, right = ([x for x in calls if x.wrong == each] for each in (True, False))
    standing = [each for each in guesses if fits(*each[1:], wrong)]
    foreseeing = [each for each in standing if fits(*each[1:], right)]
    partly = standing if narrow or not all(call.alike for call in wrong) else []
    return next((words for words, _, _ in foreseeing or partly), None)


def _tidy(diagnosis: Diagnosis, case: Case) -> Iterator[Tensors]:
    """Garbage outside a row's span wins wherever it is read, and so does not tell where.

    Rising scores show where the kernel takes a row to end.
    """
    if inputs := diagnosis.build(case):
        scores = inputs.tensors["scores"]
        plain = Stream("scores").normal(*scores.shape).to(scores.dtype)
        yield from (inputs.having(scores=each) for each in (plain, plain.sort(1).values))


def _right_when_apart(diagnosis: Diagnosis) -> bool:
    """Whether the same picks are found once their scores are far above all others."""
    inputs, op = diagnosis.inputs, cast(DefinedOp, diagnosis.op)
    picks, scores = op.evaluate(inputs).results["out"].long(), inputs.tensors["scores"]
    row, column = (picks >= 0).nonzero().T
    apart = torch.full_like(scores, -1)
    apart[row, picks[row, column] + _starts(inputs)[row]] = 1
    again = diagnosis.call(inputs.having(scores=apart))
    return not (again and again.wrong)


def _wrapped(op: Op, calls: list[Call]) -> Explanation | None:
    """Some picks lie 2^16 before one that they should be, and the rest are right."""
    for call in (each for each in calls if each.alike):  # longer rows have ties
        got, right = call.outputs["out"], cast(DefinedOp, op).evaluate(call.inputs).results["out"]
        low = (x.long().remainder(2**16).sort(1).values for x in (right, got))
        if right.max() < 2**15 or not torch.equal(*low):
            return None
    return Explanation("wrapped-offset", "The indices are kept in 16 bits.")


def _hypotheses(op: Op) -> Iterator[Guess]:
    """From the most telling on."""
    lenient, ties = redeclared(op, ties="any"), op.options.ties
    if ties != "any":
        words = Explanation("signed-zero", "-0 is taken to be less than 0.")
        yield words, op, _scores(lambda x: from_ranks(ranks_of(x) - (ranks_of(x) < 0) * 1, x.dtype))
        for rule in dict.fromkeys(("last" if ties == "first" else "first", "any")):
            sentence = f"Of equal scores, it does not take the {ties}."
            words = Explanation("tie-order", sentence, remedy=f'ties="{rule}"')
            yield words, redeclared(op, ties=rule), lambda same: same
    for cause, sentence, change in (
        ("ignored-row-starts", "row_starts is ignored.", _from_column_0),
        ("missed-candidate", "A row's last candidate is left out.", partial(_lengths, -1)),
        ("extra-candidate", "The column after a row's end is read.", partial(_lengths, 1)),
        ("ignored-lengths", "lengths is ignored.", partial(_lengths, 2**31)),
        ("missed-candidate", "lengths is taken for the column at which a row ends.", _as_ends),
        ("misordered-scores", "The smallest scores are taken.", _scores(torch.neg)),
        ("misordered-scores", "Scores are compared without their signs.", _scores(torch.abs)),
        ("misordered-scores", "Negative scores are ordered by their bits.", _scores(_as_integers)),
        ("flushed-scores", "Subnormal scores are taken as 0.", _scores(_flushed)),
    ):
        yield Explanation(cause, sentence), lenient, change


def _coarser(itemsize: int) -> Iterator[tuple[Explanation, Callable[[Tensor], Tensor]]]:
    """From the finest on, since picks that are right for one are mostly right for the later."""
    for kept in range(8 * itemsize - 1, _FEWEST_BITS, -1):
        if narrow := _HALVES.get(kept):
            sentence = f"Scores are compared in {dtype_name(narrow)}."
            yield Explanation("crowded-scores-rounded", sentence), partial(_rounded, narrow)
        sentence = f"Scores that share their first {kept} bits are not always told apart."
        detail = "A radix select does this if it stops early, or if a bin overflows its buffer."
        yield Explanation("crowded-scores", sentence, (detail,)), partial(_leading, kept)


def _scores(change: Callable[[Tensor], Tensor]) -> Change:
    return lambda inputs: inputs.having(scores=change(_readable(inputs)))


def _readable(inputs: Tensors) -> Tensor:
    """A kernel that reads NaN mostly takes it as the largest score."""
    return inputs.tensors["scores"].nan_to_num(torch.inf, torch.inf, -torch.inf)


def _starts(inputs: Tensors) -> Tensor:
    return inputs.tensors.get("row_starts", torch.zeros_like(inputs.tensors["lengths"]))


def _from_column_0(inputs: Tensors) -> Tensors:
    return inputs.having(scores=_readable(inputs), row_starts=0 * _starts(inputs))


def _lengths(more: int, inputs: Tensors) -> Tensors:
    room = inputs.tensors["scores"].shape[1] - _starts(inputs)
    lengths = (inputs.tensors["lengths"].long() + more).clamp(min=0).minimum(room)
    return inputs.having(scores=_readable(inputs), lengths=lengths.int())


def _as_ends(inputs: Tensors) -> Tensors:
    return inputs.having(lengths=(inputs.tensors["lengths"] - _starts(inputs)).clamp(min=0))


def _as_integers(scores: Tensor) -> Tensor:
    ranks, least = ranks_of(scores), ranks_of(scores.new_tensor(-torch.inf))
    return from_ranks(torch.where(ranks < 0, least - 1 - ranks, ranks), scores.dtype)


def _flushed(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.abs() < torch.finfo(scores.dtype).tiny, 0)


def _rounded(dtype: torch.dtype, scores: Tensor) -> Tensor:
    return scores.to(dtype)


def _leading(kept: int, scores: Tensor) -> Tensor:
    dropped = 8 * scores.itemsize - kept
    return from_ranks(ranks_of(scores + 0) >> dropped << dropped, scores.dtype)


def _absolute(op: Op, calls: list[Call]) -> Explanation | None:
    for call in calls:
        got = call.outputs["out"]
        if complaint(op, call.inputs, {"out": got - _starts(call.inputs)[:, None] * (got >= 0)}):
            return None
    return Explanation("absolute-index", "Indices count from column 0, not from the row's start.")


def _cuts(op: Op, inputs: Tensors) -> Iterator[Guess]:
    """Rows that end at a power of two, or at a multiple of one."""
    lenient, longest = redeclared(op, ties="any"), int(inputs.tensors["lengths"].max())
    for tile in (2**power for power in range(longest.bit_length() - 1, 1, -1)):
        for which, cut in (
            (f"from index {tile:,} on", partial(_first_tile, tile)),
            (f"past the last whole {tile:,}", partial(_whole_tiles, tile)),
        ):
            yield Explanation("missed-candidate", f"Candidates {which} are left out."), lenient, cut


def _first_tile(tile: int, inputs: Tensors) -> Tensors:
    return inputs.having(lengths=inputs.tensors["lengths"].clamp(max=tile))


def _whole_tiles(tile: int, inputs: Tensors) -> Tensors:
    lengths = inputs.tensors["lengths"]
    return inputs.having(lengths=lengths - lengths % tile * (lengths > tile))
