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
from oracle.core.recorded.excerpt import HeadsExcerpt, Summary, Tensors, converted, pick, summary
from oracle.core.recorded.op import EARLY, Fields, Recorded
from oracle.core.sizes import Size, edgy, fewer
from oracle.core.views import TOKEN_VIEWS
from oracle.ops.rope.case import RopeCase, Rotation, Table
from oracle.ops.rope.op import Rope


@dataclass(frozen=True, kw_only=True)
class RopeExcerpt(HeadsExcerpt, RopeCase):
    weight_offset: float = 0.0  # that of the kernel which was recorded

    def opened(self) -> Self:
        return self if self.starts else self.but(starts=((0, 0),))

    def cut(self, first: int, tokens: int) -> Self:
        return self.but(starts=((self.starts[0][0] + first, 0),), tokens=tokens)


class RecordedRope(
    Recorded[RopeExcerpt, Rotation], Rope[RopeExcerpt], records=["rope", "norm_rope"]
):
    excerpt_type = RopeExcerpt
    unread = ("cos_sin",)
    strided = ("q", "k")

    def holds(self, case: RopeExcerpt) -> Mapping[str, int]:
        """On three axes, a token has three positions in a row, and their rows of the table."""
        vectors = ["positions", *self.weights, *["axis_map"] * bool(case.sections)]
        return {"q": 3, "k": 3, "cos_sin": 3} | dict.fromkeys(vectors, 1)

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        given, table = self.given(call.given, "positions"), self.given(call.given, "cos_sin", 2)
        positions = given.long().t().flatten()
        rows = gathered(call.arrays["cos_sin"], 0, positions).float()
        own = {"cos_sin": rows.new_empty(1, table.shape[1]), "positions": torch.zeros_like(given)}
        rotation = self.rotation_of(call.given | own)
        top = max(positions.tolist(), default=0)
        fields = vars(rotation.case) | {"order": "random", "max_position": top}
        tensors = {"positions": positions, "cos_sin": rows.unflatten(1, (2, -1))}
        tensors |= {} if rotation.axis_map is None else {"axis_map": rotation.axis_map}
        fields["weight_offset"] = self.options.weight_offset
        return fields, {"q": rotation.q, "k": rotation.k, **tensors, **rotation.weights}

    def select(self, case: RopeExcerpt, tensors: Tensors) -> Tensors:
        tokens, dtype = case.starts[0][0] + torch.arange(case.tokens), torch_dtype(case.dtype)
        axes, pairs = 3 if "axis_map" in tensors else 1, case.rotary_size // 2
        rows = (axes * tokens[:, None] + torch.arange(axes if case.sections else 1)).flatten()
        found = {
            "q": converted(pick(tensors["q"], tokens, case.head_ids(0), case.head_size), dtype),
            "k": converted(pick(tensors["k"], tokens, case.head_ids(1), case.head_size), dtype),
            "positions": pick(tensors["positions"], rows).int(),
            "cos_sin": pick(tensors["cos_sin"], rows, 2, pairs),
        }
        for name in self.weights:
            found[name] = converted(pick(tensors[name], case.head_size), case.kept_in(name))
        return found | ({"axis_map": pick(tensors["axis_map"], pairs)} if case.sections else {})

    def assemble(self, case: RopeExcerpt, tensors: Tensors) -> Rotation:
        positions = tensors["positions"].long() % (case.max_position + 1)
        positions = positions if case.order == "random" else case.positions().t().flatten()
        known, kind = positions.unique(return_inverse=True)
        rows = torch.arange(len(positions))
        first = known.scatter_reduce(0, kind, rows, "amin", include_self=False)
        cos_sin = tensors["cos_sin"][first].flatten(1).to(case.kept_in("cos_sin", "float32"))
        table = Table(case.max_position + 1, known, cos_sin)
        positions = positions.view(-1, 3).T.contiguous() if case.sections else positions
        axis_map = tensors["axis_map"] if case.shuffled else case.axis_map()
        weights = {name: tensors[name] for name in self.weights}
        return Rotation(case, tensors["q"], tensors["k"], positions, table, axis_map, weights)

    def summary(self, case: RopeExcerpt) -> Summary:
        """A case that has shrunk to text still names a file with three axes."""
        on_three = "axis_map" in summary(case.tensors, case.sha256).axes
        return super().summary(case.but(sections=(1, 0, 0)) if on_three else case)

    def mismatch(self, case: RopeExcerpt) -> str | None:
        if case.recorded and self.weights and case.weight_offset != self.options.weight_offset:
            return f"the call was recorded with weight_offset={case.weight_offset:g}"
        return super().mismatch(case)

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
