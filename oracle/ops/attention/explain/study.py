"""The worst query of a failing call, and hypotheses tested on it and on further calls."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch

from oracle.core.explain import Call, Diagnosis, Fit, Hypothesis, survivors
from oracle.core.explain.diagnosis import Spent
from oracle.core.op import Explanation
from oracle.ops.attention.explain import further
from oracle.ops.attention.explain.masks import sight
from oracle.ops.attention.explain.query import Guess, Query, Terms, wrong_queries

_LONG = 2**20  # elements of one head's keys


class Study:
    def __init__(self, diagnosis: Diagnosis, query: Query) -> None:
        self.diagnosis = diagnosis
        self.query = query
        self.op = query.op
        # Whoever waits for the verdict on a long context may set a limit, in CPU time.
        long = query.keys * query.case.head_size > _LONG
        self._deadline = (
            diagnosis.violation.evidence.get("deadline", math.inf) if long else math.inf
        )

    def check_budget(self) -> None:
        self.diagnosis.check_budget()
        if time.process_time() > self._deadline:
            raise Spent

    @cached_property
    def calls(self) -> list[Call]:
        others = [*further.other_sizes(self.query), *further.other_arguments(self.query)]
        return self.diagnosis.calls(further.other_values(self.query), others)

    @cached_property
    def observations(self) -> list[Query]:
        """The query itself in each call, and some wrong ones: more, if there is only one call."""
        found, query = [], self.query
        for call in self.calls:
            row = query.row if call.alike else call.inputs.row_ranges[query.sequence].stop - 1
            wrong = wrong_queries(self.op, call, 2 if self.diagnosis.caller else 8)
            places = dict.fromkeys([(row, query.head), *((x.row, x.head) for x in wrong)])
            found += [Query(self.op, call, *place) for place in places]
        return found

    @property
    def twins(self) -> list[Query]:
        """The worst query, and the same with other values."""
        return list(filter(self._is_twin, self.observations))

    @property
    def witnesses(self) -> list[Query]:
        """Wrong queries whose output tells something: the longest, and one in other pages."""
        informative = [x for x in self.observations if x.wrong and x.got.nan_to_num(0).any()]
        longest = max([self.query, *informative], key=lambda x: x.keys)
        repaged = [x for x in informative if x.case.page_size != self.query.case.page_size]
        return [longest, *repaged[-1:]]

    def survivors(
        self, guesses: Iterable[Guess], observations: Sequence[Query] = ()
    ) -> list[Explanation]:
        hypotheses = [hypothesis for each in guesses for hypothesis in self._hypotheses(each)]
        return survivors(hypotheses, observations or self.observations) if hypotheses else []

    def _hypotheses(self, guess: Guess) -> Iterator[Hypothesis[Query]]:
        """Each choice of the guess that fits the worst query, with its words."""
        for index, terms in enumerate(self._choices(guess, self.query)):
            if self._fit(self.query, terms):
                masked = not terms.note and not torch.equal(terms.seen, self.query.terms.seen)
                note = sight(self.query, terms.seen) if masked else terms.note
                words = Explanation(guess.cause, guess.headline, (note,) if note else ())
                yield self._hypothesis(words, guess, index)

    def _hypothesis(self, words: Explanation, guess: Guess, index: int) -> Hypothesis[Query]:
        """Other queries may take any choice, but the same query must keep to one."""

        def fit(query: Query) -> Fit:
            choices = self._choices(guess, query)
            allowed = choices[index : index + 1] if self._is_twin(query) else choices
            return max(self._fit(query, terms) for terms in allowed)

        return Hypothesis(words, fit)

    def _is_twin(self, query: Query) -> bool:
        return query.alike and (query.row, query.head) == (self.query.row, self.query.head)

    def _choices(self, guess: Guess, query: Query) -> Sequence[Terms]:
        changed = guess.change(query)
        return [changed] if isinstance(changed, Terms) else changed

    def _fit(self, query: Query, terms: Terms) -> Fit:
        self.check_budget()
        return query.fit(terms)
