"""Tested hypotheses of a wrong slot table: other formulas for a token's slot."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.explain import Call, Diagnosis
from oracle.core.op import Explanation
from oracle.spec.case import Tensors


class Tokens(NamedTuple):
    """The rows that belong to a sequence."""

    table: Tensor
    page_size: int
    seq: Tensor
    place: Tensor  # within its sequence
    position: Tensor

    def page(self) -> Tensor:
        column = (self.position // self.page_size).clamp(0, self.table.shape[1] - 1)
        return self.table[self.seq, column].long()

    def slots(self) -> Tensor:
        return self.page() * self.page_size + self.position % self.page_size


def wrong_slots(diagnosis: Diagnosis) -> Explanation | None:
    """A formula must give every wrong slot of every call."""
    if not diagnosis.first:
        return None
    case = diagnosis.case
    later = 2 * case.sizes["page_size"]
    longer = case.with_batch([(n + 40, first + later) for n, first in case.batch][:2] * 2)
    calls = [x for x in diagnosis.calls([case.but(seed=case.seed + 1)], [longer]) if x.wrong]
    if not any(_wrong_rows(call, _tokens(call.inputs)).any() for call in calls):
        return Explanation("padding-slot", "A row past the last sequence does not get -1.")
    found = (words for words, formula in _formulas() if all(_fits(formula, x) for x in calls))
    return next(found, None)


def _formulas() -> Iterator[tuple[Explanation, Callable[[Tokens], Tensor]]]:
    wrapped = Explanation("wrapped-offset", "The slot is computed in 32 bits.")
    yield wrapped, lambda x: x.slots().int().long()
    rounded = Explanation("narrow-arithmetic", "The slot passes through float32.")
    yield rounded, lambda x: x.slots().float().long()
    null = Explanation("padding-slot", "Page 0 is taken to be padding.")
    yield null, lambda x: x.slots().masked_fill(x.page() == 0, -1)
    restarted = Explanation("ignored-position", "Each sequence is taken to begin at position 0.")
    yield restarted, lambda x: x._replace(position=x.place).slots()
    counted = Explanation("ignored-position", "Positions are counted on from a sequence's first.")
    yield counted, lambda x: x._replace(position=_first(x) + x.place).slots()
    aligned = Explanation("unaligned-start", "A sequence is taken to begin at its page's start.")
    yield aligned, lambda x: x._replace(position=x.position - _first(x) % x.page_size).slots()
    offset = Explanation("ignored-position", "The row in a page counts from the first new token.")
    yield offset, lambda x: x.page() * x.page_size + x.place % x.page_size
    masked = Explanation("odd-page-size", "The page size is taken to be a power of two.")
    yield masked, lambda x: x.page() * x.page_size + (x.position & x.page_size - 1)
    for size in (2**power for power in range(9)):
        fixed = Explanation("ignored-page-size", f"A page id is multiplied by {size}.")
        yield fixed, partial(_in_pages_of, size)
    short = Explanation("wrapped-offset", "The table's column is computed in 16 bits.")
    yield short, lambda x: x._replace(position=x.position % (2**16 * x.page_size)).slots()
    earlier = Explanation("wrong-sequence", "Tokens get the pages of an earlier sequence.")
    yield earlier, lambda x: x._replace(seq=x.seq.unique(return_inverse=True)[1]).slots()
    yield earlier, lambda x: x._replace(seq=(x.seq - 1).clamp(min=0)).slots()


def _in_pages_of(size: int, tokens: Tokens) -> Tensor:
    return tokens.page() * size + tokens.position % tokens.page_size


def _first(tokens: Tokens) -> Tensor:
    return tokens.position[torch.arange(len(tokens.place)) - tokens.place]


def _tokens(inputs: Tensors) -> Tokens:
    given = inputs.tensors
    starts = given[inputs.case.definition.signature.ragged.name].long()
    seq = torch.repeat_interleave(starts.diff())
    position = index = torch.arange(len(seq)) - starts[seq]
    if "positions" in given:
        position = given["positions"][: len(seq)].long()
    elif "first_key" in given:
        position = index + given["first_key"][seq]
    return Tokens(given["block_table"], inputs.case.sizes["page_size"], seq, index, position)


def _wrong_rows(call: Call, tokens: Tokens) -> Tensor:
    return call.outputs["out"][: len(tokens.seq)] != tokens.slots()


def _fits(formula: Callable[[Tokens], Tensor], call: Call) -> bool:
    tokens = _tokens(call.inputs)
    wrong = _wrong_rows(call, tokens)
    return torch.equal(call.outputs["out"][: len(wrong)][wrong], formula(tokens)[wrong])
