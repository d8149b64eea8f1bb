"""The expectation of a selection: each row lists distinct indices in any order, and then -1."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.compare import EXACT, Score
from oracle.core.expectations import Expectation, Outputs
from oracle.core.violation import Violation

NEVER, MAY, MUST = range(3)


@dataclass(frozen=True)
class Picks(Expectation):
    """A row has as many picks as that of `example`: all that it must take, and some that it may.

    A violation's evidence says in `flaw` which rule is broken.
    """

    example: Tensor  # [rows, k]: one right result
    grades: Tensor  # int8 [rows, indices]: NEVER, MAY or MUST
    scores: Tensor  # [rows, indices], for the words. NaN marks an index that is no candidate

    def check(self, name: str, outputs: Outputs) -> Score:
        got, due = outputs[name].long(), self.example >= 0
        index = got.clamp(0, self.grades.shape[1] - 1)
        ordered, places = got.sort(stable=True)
        again = torch.zeros_like(due).scatter_(1, places[:, 1:], ordered.diff() == 0)
        malformed = {
            "padding": (~due & (got != -1), "where -1 must follow the picks"),
            "missing": (due & (got == -1), "where a pick is due"),
            "outside": (
                due & ((index != got) | self.scores.gather(1, index).isnan()),
                "which is no candidate",
            ),
            "repeated": (due & again, "which the row already has"),
        }
        for flaw, (wrong, words) in malformed.items():
            if wrong.any():
                raise self._violation(name, got, wrong, flaw, words)
        grades = self.grades.gather(1, index).masked_fill_(~due, MUST)
        short = (due & (grades == MUST)).sum(1) < (self.grades == MUST).sum(1)
        wrong = (grades == NEVER) | (short[:, None] & (grades == MAY))
        if wrong.any():
            raise self._violation(name, got, wrong, "choice", self._passed_over(got, wrong))
        return EXACT

    def _passed_over(self, got: Tensor, wrong: Tensor) -> str:
        row, place = wrong.nonzero()[0].tolist()
        best = self.example[row][~torch.isin(self.example[row], got[row])][0]
        taken, left = (f"{self.scores[row, each]:.9g}" for each in (got[row, place], best))
        return f"whose score is {taken}, and the row leaves out {best}, whose score is {left}"

    def _violation(self, name: str, got: Tensor, wrong: Tensor, flaw: str, words: str) -> Violation:
        at, rows = tuple(wrong.nonzero()[0].tolist()), int(wrong.any(1).sum())
        facts = f"{name}{list(at)} is {got[at]}, {words}"
        facts += f" ({rows:,} of {len(got):,} rows are wrong)." if len(got) > 1 else "."
        return Violation("wrong value", facts, result=name, index=at, wrong=wrong, flaw=flaw)
