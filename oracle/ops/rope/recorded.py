"""Recorded rotations. A file holds q, k, the positions, and each token's own row of the table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Self

import torch

from oracle.core.formats import torch_dtype
from oracle.core.op import Config
from oracle.core.recorded.arrays import Call, gathered
from oracle.core.recorded.excerpt import HeadsExcerpt, Tensors, converted, pick
from oracle.core.recorded.op import EARLY, Fields, Recorded
from oracle.core.sizes import Size, edgy, fewer
from oracle.core.views import TOKEN_VIEWS
from oracle.ops.rope.case import RopeCase, Rotation, Table, draw_positions


@dataclass(frozen=True, kw_only=True)
class RopeExcerpt(HeadsExcerpt, RopeCase):
    def opened(self) -> Self:
        return self if self.starts else self.but(starts=((0, 0),))

    def cut(self, first: int, tokens: int) -> Self:
        return self.but(starts=((self.starts[0][0] + first, 0),), tokens=tokens)


class RecordedRope(Recorded[RopeExcerpt, Rotation], records=["rope"]):
    excerpt_type = RopeExcerpt
    unread = ("cos_sin",)
    strided = ("q", "k")

    def holds(self, case: RopeExcerpt) -> Mapping[str, int]:
        return {"q": 3, "k": 3, "positions": 1, "cos_sin": 3}

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        positions = self.given(call.given, "positions", 1).long()
        rows = gathered(call.arrays["cos_sin"], 0, positions).float()
        given = call.given | {"cos_sin": rows, "positions": torch.arange(len(rows))}
        results = [torch.empty_like(self.given(given, name)) for name in "qk"]
        rotation, _ = self.from_arguments(given, results)
        top = max(positions.tolist(), default=0)
        fields = vars(rotation.case) | {"order": "random", "max_position": top}
        tensors = {"positions": positions, "cos_sin": rows.unflatten(1, (2, -1))}
        return fields, {"q": rotation.q, "k": rotation.k, **tensors}

    def select(self, case: RopeExcerpt, tensors: Tensors) -> Tensors:
        tokens, dtype = case.starts[0][0] + torch.arange(case.tokens), torch_dtype(case.dtype)
        return {
            "q": converted(pick(tensors["q"], tokens, case.head_ids(0), case.head_size), dtype),
            "k": converted(pick(tensors["k"], tokens, case.head_ids(1), case.head_size), dtype),
            "positions": pick(tensors["positions"], tokens).int(),
            "cos_sin": pick(tensors["cos_sin"], tokens, 2, case.rotary_size // 2),
        }

    def assemble(self, case: RopeExcerpt, tensors: Tensors) -> Rotation:
        positions = tensors["positions"].long() % (case.max_position + 1)
        positions = positions if case.order == "random" else draw_positions(case, case.tokens)
        known, kind = positions.unique(return_inverse=True)
        tokens = torch.arange(case.tokens)
        first = known.scatter_reduce(0, kind, tokens, "amin", include_self=False)
        table = Table(case.max_position + 1, known, tensors["cos_sin"][first].flatten(1))
        return Rotation(case, tensors["q"], tensors["k"], positions, table)

    def part(self, rng: Random, case: RopeExcerpt, size: Size | None) -> RopeExcerpt:
        if not size:
            return case
        tokens = edgy(rng, min(case.tokens, 64 if size.interpreted else 1024))
        return case.cut(rng.randint(0, case.tokens - tokens), tokens)

    def arranged(self, rng: Random, case: RopeExcerpt, config: Config) -> RopeExcerpt:
        views = self.draw_views(rng, dict.fromkeys(self.strided, TOKEN_VIEWS))
        return case.but(dtype=config["dtype"], views=views)

    def fewer(self, case: RopeExcerpt) -> Iterator[tuple[str, RopeExcerpt]]:
        counts = fewer(case.tokens)
        yield from ((f"{EARLY} later tokens", case.cut(0, n)) for n in counts)
        yield from ((f"{EARLY} earlier tokens", case.cut(case.tokens - n, n)) for n in counts)
        yield from ((f"{EARLY} heads", other) for other in case.fewer_heads())
