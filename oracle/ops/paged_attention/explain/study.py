"""The worst query of a failing call, and hypotheses tested on it and on further calls."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch

from oracle.core.explain import Account, Call, Fit, Inquiry, survivors
from oracle.core.explain.inquiry import Spent
from oracle.core.op import Explanation
from oracle.ops.paged_attention.explain import further
from oracle.ops.paged_attention.explain.masks import sight
from oracle.ops.paged_attention.explain.query import Hypothesis, Query, Terms, wrong_queries

_LONG = 2**20  # elements of one head's keys


class Study:
    def __init__(self, inquiry: Inquiry, query: Query) -> None:
        self.inquiry = inquiry
        self.query = query
        self.op = query.op
        # Whoever waits for the verdict on a long context may set a limit, in CPU time.
        long = query.keys * query.case.head_size > _LONG
        self._deadline = inquiry.violation.evidence.get("deadline", math.inf) if long else math.inf

    def check_budget(self) -> None:
        self.inquiry.check_budget()
        if time.process_time() > self._deadline:
            raise Spent

    @cached_property
    def calls(self) -> list[Call]:
        others = [*further.other_sizes(self.query), *further.other_arguments(self.query)]
        return self.inquiry.calls(further.other_values(self.query), others)

    @cached_property
    def exhibits(self) -> list[Query]:
        """The query itself in each call, and some wrong ones: more, if there is only one call."""
        found, query = [], self.query
        for call in self.calls:
            row = query.row if call.alike else call.inputs.row_ranges[query.sequence].stop - 1
            wrong = wrong_queries(self.op, call, 2 if self.inquiry.bench else 8)
            places = dict.fromkeys([(row, query.head), *((x.row, x.head) for x in wrong)])
            found += [Query(self.op, call, *place) for place in places]
        return found

    @property
    def twins(self) -> list[Query]:
        """The worst query, and the same with other values."""
        return list(filter(self._is_twin, self.exhibits))

    @property
    def witnesses(self) -> list[Query]:
        """Wrong queries whose output tells something: the longest, and one in other pages."""
        telling = [x for x in self.exhibits if x.wrong and x.got.nan_to_num(0).any()]
        longest = max([self.query, *telling], key=lambda x: x.keys)
        repaged = [x for x in telling if x.case.page_size != self.query.case.page_size]
        return [longest, *repaged[-1:]]

    def survivors(
        self, hypotheses: Iterable[Hypothesis], exhibits: Sequence[Query] = ()
    ) -> list[Explanation]:
        accounts = [account for each in hypotheses for account in self._accounts(each)]
        return survivors(accounts, exhibits or self.exhibits) if accounts else []

    def _accounts(self, hypothesis: Hypothesis) -> Iterator[Account[Query]]:
        """Each choice of the hypothesis that fits the worst query, with its words."""
        for index, terms in enumerate(self._choices(hypothesis, self.query)):
            if self._fit(self.query, terms):
                masked = not terms.note and not torch.equal(terms.seen, self.query.terms.seen)
                note = sight(self.query, terms.seen) if masked else terms.note
                words = Explanation(hypothesis.cause, hypothesis.headline, (note,) if note else ())
                yield self._account(words, hypothesis, index)

    def _account(self, words: Explanation, hypothesis: Hypothesis, index: int) -> Account[Query]:
        """Other queries may take any choice, but the same query must keep to one."""

        def fit(query: Query) -> Fit:
            choices = self._choices(hypothesis, query)
            allowed = choices[index : index + 1] if self._is_twin(query) else choices
            return max(self._fit(query, terms) for terms in allowed)

        return Account(words, fit)

    def _is_twin(self, query: Query) -> bool:
        return query.alike and (query.row, query.head) == (self.query.row, self.query.head)

    def _choices(self, hypothesis: Hypothesis, query: Query) -> Sequence[Terms]:
        changed = hypothesis.change(query)
        return [changed] if isinstance(changed, Terms) else changed

    def _fit(self, query: Query, terms: Terms) -> Fit:
        self.check_budget()
        return query.fit(terms)
