"""Attention for one kind of a model's layers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from oracle.core.one_kind import OneKind
from oracle.core.op import Config
from oracle.core.sizes import Size, chance, edgy
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.case import A
from oracle.ops.attention.masks.mask import HIDDEN_FILLS
from oracle.ops.attention.op import PagedAttention, without

_REACHES = {"window": "the window", "chunk_size": "a chunk", "topk": "the top-k"}
_STRETCHED_EDGES = (7, 14)  # boundary cases that outgrow the reach, however long it is
_LONGEST_STRETCH = 2**17


class AttentionKind(OneKind[A, Batch], PagedAttention[A]):
    """It draws its values to suit its scale and cap, and its lengths to suit its reach."""

    @property
    def _reaches(self) -> dict[str, int]:
        """By the goal of a context that is long enough for each to hide keys."""
        found = {words: self.fixed.get(name) for name, words in _REACHES.items()}
        return {f"a context longer than {x}": y for x, y in found.items() if isinstance(y, int)}

    def generate(self, rng: Random, config: Config, size: Size) -> A:
        """`blank` sets the scale, the cap, the window and the chunks, so they are not drawn."""
        drawing = copy.copy(self)
        drawing.kernel = replace(self.kernel, wants=without(self.kernel.wants, ["scale"]))
        undrawn = dict.fromkeys(("softcap", "window", "chunk_size"), False)
        return drawing.draw_freely(rng, {**config, **self.switches, **undrawn}, size).but(
            **self.fixed
        )

    def blank(self, rng: Random, config: Config, size: Size) -> A:
        case = super().blank(rng, {**config, "window": self.fixed["window"]}, size)
        case = case.but(**self.fixed)
        if case.window or case.chunk_size:
            case = case.but(outside_window=rng.choice(HIDDEN_FILLS))
        for reach in self._reaches.values():
            case = self._stretched(rng, case, reach, size)
        topk = self.fixed.get("topk")
        return self._few_queries(case, topk, size) if isinstance(topk, int) else case

    def _stretched(self, rng: Random, case: A, reach: int, size: Size) -> A:
        """A real reach is longer than most cases, so some get a sequence that outgrows it."""
        whole = self.ragged and "no_prefix" in self.waived  # then its cost is the reach squared
        narrow = self.drawn_precision(case.dtype).sums.largest < 2**16  # a sum of ones must fit
        most = min(size.tokens, 4000) if whole or narrow else _LONGEST_STRETCH
        if not case.max_seq_len <= reach < most:
            return case
        cost = reach * case.kv_heads * (1 / 32 if size.interpreted else case.head_size)
        if size.edge not in _STRETCHED_EDGES and not chance(rng, min(size.work / cost, 1) / 3):
            return case
        lengths = case.lengths
        s = rng.choice([s for s, pair in enumerate(lengths) if all(pair)])
        total = reach + edgy(rng, 2 * case.page_size + 64, 1, [case.page_size])
        new = total if whole else min(lengths[s][0], 20) if self.ragged else lengths[s][0]
        lengths[s] = new, total
        return case.with_lengths(lengths)

    def _few_queries(self, case: A, topk: int, size: Size) -> A:
        """Each query has a whole row of indices, which the case's size did not allow for."""
        room = (
            size.work * 512 // case.q_heads if size.interpreted else 8 * size.work // case.head_size
        )
        most = max(room // topk, 3)
        longest = max(case.lengths, key=lambda pair: pair[1] * bool(pair[0]))
        kept = case.lengths[:most]
        kept[-1] = kept[-1] if longest in kept else longest
        if not self.ragged or "no_prefix" in self.waived:
            return case.with_lengths(kept)
        each = max(most // len(kept), 2)
        return case.with_lengths([(min(new, each), total) for new, total in kept])

    @property
    def goals(self) -> Sequence[str]:
        return [*super().goals, *self._reaches]

    def reached(self, case: A) -> set[str]:
        past = {goal for goal, reach in self._reaches.items() if case.max_seq_len > reach}
        return super().reached(case) | past
