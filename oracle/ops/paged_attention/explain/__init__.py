"""Tested accounts of a failure of attention, in any of its forms."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.bench import Bench
from oracle.core.explain import (
    Account,
    Call,
    Fit,
    Inquiry,
    agreed,
    complaint,
    investigate,
    narrow_arithmetic,
    nudged,
    redeclared,
    stray_write,
    survivors,
    unwritten,
)
from oracle.core.op import Explanation
from oracle.core.stream import Stream
from oracle.core.violation import Violation
from oracle.ops.paged_attention.batch import Batch
from oracle.ops.paged_attention.explain import further, slots
from oracle.ops.paged_attention.explain.formula import formulas, rescaled
from oracle.ops.paged_attention.explain.masks import masks, sight
from oracle.ops.paged_attention.explain.query import Hypothesis, Query, Terms, wrong_queries

if TYPE_CHECKING:
    from oracle.ops.paged_attention.op import PagedAttention


def explain(op: PagedAttention, violation: Violation, bench: Bench | None) -> Explanation | None:
    def values(inquiry: Inquiry) -> Explanation | None:
        worst = wrong_queries(op, inquiry.first, 2) if inquiry.first else []
        return _Study(inquiry, worst[0]).explain() if worst else None

    return investigate(op, violation, bench, stray_write, unwritten, values)


class _Study:
    """The worst query of the failing call, and the same query in further calls."""

    def __init__(self, inquiry: Inquiry, query: Query) -> None:
        self.inquiry = inquiry
        self.query = query
        self.op = query.op

    def explain(self) -> Explanation | None:
        if found := self._lse_base():
            return found
        if rivals := self._survivors([*masks(self.query), *formulas(self.query)]):
            return agreed(rivals)
        return (
            self._census()
            or slots.leak(self.inquiry, self.query)
            or self._overflow()
            or agreed(self._survivors(self._fitted_scale()))
            or narrow_arithmetic(self.inquiry, self.calls, _nudge, self._errors)
        )

    @cached_property
    def calls(self) -> list[Call]:
        others = [*further.other_sizes(self.query), *further.other_arguments(self.query)]
        return self.inquiry.calls(further.other_values(self.query.case), others)

    @cached_property
    def exhibits(self) -> list[Query]:
        """The query itself in each call, and the wrong ones. One call alone must yield more."""
        found, query = [], self.query
        for call in self.calls:
            rows = call.inputs.row_ranges[query.sequence]
            row = query.row if call.alike else rows.stop - 1
            wrong = wrong_queries(self.op, call, 2 if self.inquiry.bench else 8)
            places = dict.fromkeys([(row, query.head), *((x.row, x.head) for x in wrong)])
            found += [Query(self.op, call, *place) for place in places]
        return found

    def _survivors(
        self, hypotheses: Iterable[Hypothesis], exhibits: list[Query] | None = None
    ) -> list[Explanation]:
        accounts = [account for each in hypotheses if (account := self._account(each))]
        return survivors(accounts, exhibits or self.exhibits) if accounts else []

    def _account(self, hypothesis: Hypothesis) -> Account[Query] | None:
        """The hypothesis with its words, if it fits the worst query."""

        def best(query: Query) -> tuple[Fit, Terms]:
            self.inquiry.check_budget()
            changed = hypothesis.change(query)
            choices = [changed] if isinstance(changed, Terms) else changed
            return max(((query.fit(terms), terms) for terms in choices), key=lambda pair: pair[0])

        fit, terms = best(self.query)
        if not fit:
            return None
        masked = not terms.note and not torch.equal(terms.seen, self.query.terms.seen)
        note = sight(self.query, terms.seen) if masked else terms.note
        explanation = Explanation(hypothesis.cause, hypothesis.headline, (note,) if note else ())
        return Account(explanation, lambda query: best(query)[0])

    def _lse_base(self) -> Explanation | None:
        if self.inquiry.violation.evidence["result"] != "lse":
            return None
        base, name = (2.0, "2") if self.op.options.lse_base == math.e else (math.e, '"e"')
        op = redeclared(self.op, lse_base=base)
        if any(complaint(op, call.inputs, call.outputs) for call in self.calls):
            return None
        headline = f"The LSE is in base {name.strip(chr(34))}."
        return Explanation("lse-base", headline, (), f"lse_base={name}")

    def _census(self) -> Explanation | None:
        """Read the weights off. A wrong page can pass for a lost key, so read a long case too."""
        longest = max((x for x in self.exhibits if x.wrong), key=lambda x: x.keys, default=None)
        found = self._read(self.query)
        if not found or not longest or longest.keys <= self.query.keys:
            return found
        other = self._read(longest)
        return found if other and other.cause == found.cause else None

    def _read(self, query: Query) -> Explanation | None:
        found = slots.census(self.inquiry, query)
        if not found or not found.whole:
            return None
        right = query.terms.seen
        missed, extra = (right & (found.seen == 0)).any(), (found.seen > right).any()
        if missed and (found.foreign or (found.seen > 1).any()):
            return slots.misread(query, found)
        if found.foreign:
            kind, slot = (
                f(query, found.foreign[0]) for f in (slots.kind_of_slot, slots.slot_in_words)
            )
            detail = f"{query.name} gives {slot} the weight of a key."
            return Explanation("leaked-slot", f"{kind.capitalize()} is attended.", (detail,))
        if missed == extra:
            return None
        if missed:
            cause, headline = "missed-key", "Keys that the query should see are not attended."
        elif (found.seen > 1).any():
            cause, headline = "extra-key", "Keys are counted more than once."
        else:
            cause, headline = "extra-key", "Keys that should be masked are attended."
        hypothesis = Hypothesis(cause, headline, lambda x: x.terms.but(seen=found.seen))
        same = [x for x in self.exhibits if x.alike and (x.row, x.head) == (query.row, query.head)]
        if query is not self.query:
            return (
                Explanation(cause, headline)
                if query.fit(query.terms.but(seen=found.seen))
                else None
            )
        return agreed(self._survivors([hypothesis], same))

    def _overflow(self) -> Explanation | None:
        """The output is no number, or all 0, and the same call at an ordinary size is right."""
        case, got = self.query.case, self.query.got[: self.query.case.v_lanes]
        # Zeros that need logits far below exp's range come from a finite mask.
        if self.query.got.isfinite().all() and (got.any() or case.peak > 256):
            return None
        logits = self.query.terms.logits[self.query.terms.seen]
        sizes = {
            "peak": f"the largest logit is {float(logits.max()):,.4g}",
            "k_gain": f"K reaches {float(self.query.terms.k.abs().max()):.3g}",
            "v_gain": f"V reaches {float(self.query.terms.v.abs().max()):.3g}",
        }
        for name, phrase in sizes.items():
            if getattr(case, name) != 1 and self.inquiry.passes(case.but(**{name: 1.0})):
                detail = f"Here {phrase}. The same pattern passes at a size near 1."
                headline = "An intermediate value overflows or underflows."
                return Explanation("overflow", headline, (detail,))
        return None

    def _fitted_scale(self) -> list[Hypothesis]:
        """The one factor on the scale that best fits the queries of all calls like the first."""
        queries = [x for x in self.exhibits if x.alike and x.got.isfinite().all()]
        if sum(x.wrong for x in queries) < 2:
            return []
        centre, reach = 0.0, 6.0
        for _ in range(4):
            self.inquiry.check_budget()
            grid = centre + torch.linspace(-reach, reach, 33, dtype=torch.float64)
            misfit = torch.stack([_misfit(x, grid.exp2()) for x in queries]).sum(0)
            centre, reach = float(grid[misfit.nan_to_num(math.inf).argmin()]), reach / 12
        headline = f"The logits are {2**centre:.4g} times what they should be."
        return [
            Hypothesis(
                "effective-scale", headline, lambda x: rescaled(x, x.terms.scale * 2**centre)
            )
        ]

    def _errors(self, call: Call) -> Tensor:
        expected = self.op.expect(call.inputs)
        return ((call.outputs["out"].double() - expected.out) / expected.out_bound)[expected.judged]


def _misfit(query: Query, factors: Tensor) -> Tensor:
    terms = query.terms
    logits = (terms.capped(factors[:, None] * terms.products) + terms.bias)[:, terms.seen]
    total = torch.logaddexp(logits.logsumexp(1, keepdim=True), torch.tensor(terms.sink))
    result = torch.cat([(logits - total).exp() @ terms.v[terms.seen], total], 1)
    errors = (result[:, : len(query.got)] - query.got) / query.right[1]
    return errors.square().sum(1).log1p()


def _nudge(batch: Batch, stream: Stream) -> Batch:
    """Sequences may share pages, so equal positions are nudged alike."""
    seed, sequences = int(stream.integers(2**31, 1)), []
    for each in batch.sequences:
        k, v = nudged(each.k, Stream(seed, "k")), nudged(each.v, Stream(seed, "v"))
        if batch.case.v_lanes < batch.case.head_size:  # a latent cache: the keys hold the values
            v = k[..., : batch.case.v_lanes]
        sequences.append(each._replace(q=nudged(each.q, stream), k=k, v=v))
    return replace(batch, sequences=sequences)
