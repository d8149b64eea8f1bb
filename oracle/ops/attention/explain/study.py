"""The worst query of a failing call, and hypotheses tested on it and on further calls."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch

from oracle.core.explain import Call, Diagnosis, Fit, Hypothesis, survivors
from oracle.core.explain.diagnosis import Spent
from oracle.core.formats import as_float32
from oracle.core.op import Explanation
from oracle.ops.attention.case import AttentionCase
from oracle.ops.attention.explain.query import Query, Terms, wrong_queries
from oracle.ops.attention.masks.mask import TILES
from oracle.spec.definition import Mistake

_LONG_CONTEXT = 2**20  # elements of one head's keys
_LONG_SEQUENCE = 2048  # keys, beyond which no further call doubles them
_PAST_ANY_TILE = TILES[-1] + 37  # keys


class Study:
    def __init__(self, diagnosis: Diagnosis, query: Query) -> None:
        self.diagnosis = diagnosis
        self.query = query
        self.op = query.op
        # Whoever waits for the verdict on a long context may set a limit, in CPU time.
        long = query.keys * query.case.head_size > _LONG_CONTEXT
        self._deadline = (
            diagnosis.violation.evidence.get("deadline", math.inf) if long else math.inf
        )

    def check_budget(self) -> None:
        self.diagnosis.check_budget()
        if time.process_time() > self._deadline:
            raise Spent

    @cached_property
    def calls(self) -> list[Call]:
        query = self.query
        others = [*_other_sizes(query), *_other_arguments(query), *_plainer_biases(query)]
        return self.diagnosis.calls(_other_values(query), others)

    @cached_property
    def observations(self) -> list[Query]:
        """In each call: the query itself, or its sequence's last and first; and some wrong ones."""
        found, query = [], self.query
        for call in self.calls:
            own = call.inputs.row_ranges[query.sequence]
            rows = [query.row] if call.alike else [own.stop - 1, own.start]
            wrong = wrong_queries(self.op, call, 2 if self.diagnosis.caller else 8)
            places = dict.fromkeys(
                [*((x, query.head) for x in rows), *((x.row, x.head) for x in wrong)]
            )
            found += [Query(self.op, call, *place) for place in places]
        return [each for each in found if each.terms.seen.any()]  # the others are not judged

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
        self, mistakes: Iterable[Mistake], observations: Sequence[Query] = ()
    ) -> list[Explanation]:
        hypotheses = [hypothesis for each in mistakes for hypothesis in self._hypotheses(each)]
        return survivors(hypotheses, observations or self.observations) if hypotheses else []

    def _hypotheses(self, mistake: Mistake) -> Iterator[Hypothesis[Query]]:
        """Each choice of the mistake that fits the worst query, with its words."""
        for index, terms in enumerate(self._choices(mistake, self.query)):
            if self._fit(self.query, terms):
                masked = not terms.note and not torch.equal(terms.seen, self.query.terms.seen)
                note = self.query.saw(terms.seen) if masked else terms.note
                words = Explanation(mistake.cause, mistake.sentence, (note,) if note else ())
                yield self._hypothesis(words, mistake, index)

    def _hypothesis(self, words: Explanation, mistake: Mistake, index: int) -> Hypothesis[Query]:
        """Other queries may take any choice, but the same query must keep to one."""

        def fit(query: Query) -> Fit:
            choices = self._choices(mistake, query)
            allowed = choices[index : index + 1] if self._is_twin(query) else choices
            return max(self._fit(query, terms) for terms in allowed)

        return Hypothesis(words, fit)

    def _is_twin(self, query: Query) -> bool:
        return query.alike and (query.row, query.head) == (self.query.row, self.query.head)

    def _choices(self, mistake: Mistake, query: Query) -> Sequence[Terms]:
        changed = mistake.formula(query)
        return [changed] if isinstance(changed, Terms) else changed

    def _fit(self, query: Query, terms: Terms) -> Fit:
        self.check_budget()
        return query.fit(terms)


def _other_values(query: Query) -> Iterator[AttentionCase]:
    """A new seed would change which keys a sparse query picks, so there it stays."""
    case, reseed = query.case, query.tokens.table is None
    probes = [(case.probe, case.peak), ("census", 1.0), ("weights", 1.5), ("ladder", 4.0)]
    probes += [("normal", 2.0), *([("weights", case.softcap)] if case.softcap else [])]
    for step, (probe, peak) in enumerate(probes, 1):
        yield case.but(probe=probe, peak=peak, seed=case.seed + step * reseed)


def _other_sizes(query: Query) -> Iterator[AttentionCase]:
    """The query's sequence, longer by a key, by a page, by half a tile and by more than any."""
    case, new, total = query.case, len(query.tokens.q), query.keys
    page, half = case.page_size, 1 << total.bit_length() >> 2
    steps = [(0, 1), (0, page), (0, half or 2), (2, 2), (5, page + 7)]
    steps += [(0, total + page + 3), (0, page + _PAST_ANY_TILE)] if total < _LONG_SEQUENCE else []
    for queries, keys in dict.fromkeys(steps):
        yield _resized(query, case, new + queries, total + keys)
    for tile in TILES:  # a rule about tiles must hold of the second tile too
        if new <= tile <= total / 2:
            yield _resized(query, case, new, tile + total % tile)
    if case.window:  # a longer one, which begins at the same key
        yield _resized(query, case.but(window=case.window + 5), new, total + 5)
    larger = [n for n in query.op.axes()["page_size"] if isinstance(n, int) and n >= 16]
    if page == 1 and larger and total < _LONG_SEQUENCE:  # in pages of 1, every key is a page's last
        paged = query.op.reconfigure(case, "page_size", size := min(larger))
        for keys in (0, 5):
            yield _resized(query, paged, new, (paged.pages(total) + 1) * size + keys)


def _resized(query: Query, case: AttentionCase, new: int, total: int) -> AttentionCase:
    pair = (total if query.op.ragged and "no_prefix" in query.op.waived else new, total)
    lengths = [pair if s == query.sequence else own for s, own in enumerate(case.lengths)]
    return (case if case.probe == "census" else _readable(case, total)).with_lengths(lengths)


def _other_arguments(query: Query) -> Iterator[AttentionCase]:
    """Other values of each scalar, on enough keys for the logits to matter."""
    case, named = query.case, query.op.named_features()
    grown = [(new, total + 6 * (0 < total < 7)) for new, total in case.lengths]
    if "no_prefix" in query.op.waived and query.op.ragged:
        grown = [(total, total) for _, total in grown]
    for step, factor in enumerate((0.6, 1.7)):
        other = _readable(case, step).with_lengths(grown)
        if "scale" in named:
            other = other.but(scale=as_float32(case.softmax_scale * factor))
        for name, scale in (("k_scale", factor), ("v_scale", factor**-2)):
            if query.op.takes_scale(case.cache_dtype) and name in named:
                other = other.but(**{name: as_float32(scale)})
        crowd = math.log(len(case.key_range(query.keys + 5, query.keys + 6)))
        heads = [factor * (1 + head / case.q_heads) for head in range(case.q_heads)]
        for mask in other.masks:
            other = mask.varied(other, step)
        other = other.but(
            softcap=case.softcap and as_float32(2 * factor),
            idle_scales=dict.fromkeys(case.idle_scales, as_float32(factor)),
            peak=2.0,
            alibi_slopes=case.alibi_slopes and tuple(as_float32(each / 8) for each in heads),
            sinks=case.sinks and tuple(as_float32(crowd + each) for each in heads),
        )
        yield other
        if case.latent:  # the other probes' logits come from the lanes past the values alone
            yield other.but(probe="normal")


def _plainer_biases(query: Query) -> Iterator[AttentionCase]:
    """Slopes and sinks under which the hypotheses that they leave open fall apart."""
    case, new, total = query.case, len(query.tokens.q), query.keys
    if case.alibi_slopes and total < _LONG_SEQUENCE:  # steep ones leave far keys no weight
        keys = total + case.page_size + _PAST_ANY_TILE
        gentle = tuple(as_float32(slope / keys) for slope in case.alibi_slopes)
        yield _resized(query, case.but(alibi_slopes=gentle), new, keys)
    if case.q_heads > 1 and (case.alibi_slopes or case.sinks):  # then no head can have another's
        uniform = case.but(
            alibi_slopes=case.alibi_slopes and (query.slope,) * case.q_heads,
            sinks=case.sinks and (query.terms.sink,) * case.q_heads,
        )
        yield _resized(query, uniform, new + 5, total + 5)


def _readable(case: AttentionCase, step: int) -> AttentionCase:
    peak = min(case.softcap or 1.0, 3.0)
    return case.but(probe="weights", peak=peak, seed=case.seed + 11 + step)
