"""Recorded calls of the ops that treat each token alone. A file holds their arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from oracle.core.formats import as_float32, torch_dtype
from oracle.core.op import Config
from oracle.core.paged.pool import garbage
from oracle.core.sizes import Size, edgy, fewer
from oracle.core.views import TOKEN_VIEWS
from oracle.ops.rope.case import Rotation, Table, draw_positions
from oracle.spec.case import Tensors as Named
from oracle.traffic.arrays import gathered
from oracle.traffic.recorded.call import Call
from oracle.traffic.recorded.excerpt import Excerpt, Tensors, converted, pick
from oracle.traffic.recorded.op import EARLY, Recorded, fewer_heads


class RecordedRows(Recorded):
    values: ClassVar[Mapping[str, int | None]]  # each tensor of tokens, and its side of `heads`
    shaped_like: ClassVar[tuple[str, ...]]  # the arguments that the results are shaped like

    def adopted(self, given: Mapping[str, Any]) -> Any:
        """The op's inputs, as `oracle.verify` reads them."""
        results = [torch.empty_like(self.given(given, name)) for name in self.shaped_like]
        inputs = self.from_arguments(given, results)[0]
        defined = isinstance(inputs, Named)
        return SimpleNamespace(case=inputs.case, **inputs.tensors) if defined else inputs

    def select(self, case: Any, tensors: Tensors) -> Tensors:
        selected = {}
        for name, side in self.values.items():
            heads = () if side is None else (case.head_ids(side),)
            values = pick(tensors[name], _tokens(case), *heads, case.head_size)
            selected[name] = converted(values, torch_dtype(case.dtype))
        return selected

    def part(self, rng: Random, case: Any, size: Size | None) -> Any:
        if not size:
            return case
        tokens = edgy(rng, min(case.tokens, 64 if size.interpreted else 1024))
        return _window(case, rng.randint(0, case.tokens - tokens), tokens)

    def arranged(self, rng: Random, case: Any, config: Config) -> Any:
        views = {name: TOKEN_VIEWS if self.holds[name] > 2 else ("fused",) for name in self.values}
        return case.but(dtype=config["dtype"], views=self.draw_views(rng, views))

    def fewer(self, case: Any) -> Iterator[tuple[str, Any]]:
        counts = fewer(case.tokens)
        yield from ((f"{EARLY} later tokens", _window(case, 0, n)) for n in counts)
        yield from ((f"{EARLY} earlier tokens", _window(case, case.tokens - n, n)) for n in counts)
        if "heads" in vars(case):
            yield from fewer_heads(case)


def _tokens(case: Any) -> torch.Tensor:
    return case.starts[0][0] + torch.arange(case.tokens)


def _window(case: Any, first: int, tokens: int) -> Any:
    return case.but(starts=((case.starts[0][0] + first, 0),), tokens=tokens)


@dataclass(frozen=True, kw_only=True)
class NormExcerpt(Excerpt):
    weight_offset: float = 0.0  # that of the kernel which was recorded


class RecordedNorm(RecordedRows):
    """A kernel with another `weight_offset` gets weights that have the same effect."""

    excerpt_type = NormExcerpt
    holds: ClassVar[Mapping[str, int]] = {"q": 3, "k": 3, "q_weight": 1, "k_weight": 1}
    values: ClassVar[Mapping[str, int | None]] = {"q": 0, "k": 1}
    shaped_like: ClassVar[tuple[str, ...]] = ("q", "k")

    def read(self, call: Call) -> tuple[Mapping[str, Any], Tensors]:
        tensors = dict(vars(self.adopted(call.given)))
        fields = vars(tensors.pop("case")) | {"weight_offset": self.options.weight_offset}
        fields |= {name: as_float32(fields[name]) for name in ("eps", "k_eps") if fields.get(name)}
        return fields | ({"k_eps": None} if fields.get("k_eps") == fields["eps"] else {}), tensors

    def select(self, case: Any, tensors: Tensors) -> Tensors:
        selected, shift = (
            super().select(case, tensors),
            case.weight_offset - self.options.weight_offset,
        )
        for name in self.holds.keys() - self.values.keys():
            weight = pick(tensors[name], case.head_size)
            weight = weight.double() + shift if shift else weight
            selected[name] = converted(weight, torch_dtype(case.dtype))
        return {name: selected[name] for name in self.holds}

    def assemble(self, case: Any, tensors: Tensors) -> Any:
        return Named(case, tensors)

    def alone(self, case: Any) -> tuple[Excerpt, Tensors]:
        return case.but(weight_offset=self.options.weight_offset), super().alone(case)[1]


class RecordedRms(RecordedNorm):
    holds: ClassVar[Mapping[str, int]] = {"x": 2, "weight": 1}
    values: ClassVar[Mapping[str, int | None]] = {"x": None}
    shaped_like = ("x",)


class RecordedRope(RecordedRows):
    """Of the table, only each token's own row is kept."""

    holds: ClassVar[Mapping[str, int]] = {"q": 3, "k": 3, "positions": 1, "cos_sin": 3}
    values: ClassVar[Mapping[str, int | None]] = {"q": 0, "k": 1}
    shaped_like = ("q", "k")

    def read(self, call: Call) -> tuple[Mapping[str, Any], Tensors]:
        positions = self.given(call.given, "positions", 1).long()
        rows = gathered(call.arrays["cos_sin"], 0, positions).float()
        own = {"cos_sin": rows, "positions": torch.arange(len(rows))}
        rotation = self.adopted(call.given | own)
        top = max(positions.tolist(), default=0)
        fields = vars(rotation.case) | {"order": "random", "max_position": top}
        tensors = {"positions": positions, "cos_sin": rows.unflatten(1, (2, -1))}
        return fields, {"q": rotation.q, "k": rotation.k, **tensors}

    def select(self, case: Any, tensors: Tensors) -> Tensors:
        return super().select(case, tensors) | {
            "positions": pick(tensors["positions"], _tokens(case)).int(),
            "cos_sin": pick(tensors["cos_sin"], _tokens(case), 2, case.rotary_size // 2),
        }

    def assemble(self, case: Any, tensors: Tensors) -> Rotation:
        positions = tensors["positions"].long() % (case.max_position + 1)
        positions = positions if case.order == "random" else draw_positions(case, case.tokens)
        known, kind = positions.unique(return_inverse=True)
        tokens = torch.arange(case.tokens)
        first = known.scatter_reduce(0, kind, tokens, "amin", include_self=False)
        table = Table(case.max_position + 1, known, tensors["cos_sin"][first].flatten(1))
        return Rotation(case, tensors["q"], tensors["k"], positions, table)

    def describe(self, case: Any) -> str:
        return super().describe(case).replace("random positions", "positions")


class RecordedMerge(RecordedRows):
    """What an empty side's output held is not kept, only whether it was finite."""

    holds: ClassVar[Mapping[str, int]] = {"out_a": 3, "out_b": 3, "lse_a": 2, "lse_b": 2}
    values: ClassVar[Mapping[str, int | None]] = {"out_a": 0, "out_b": 0}
    shaped_like = ("out_a",)

    def read(self, call: Call) -> tuple[Mapping[str, Any], Tensors]:
        tensors = dict(vars(self.adopted(call.given)))
        fields = vars(tensors.pop("case")).copy()
        fields["empty"] = tuple(kind for kind, rows in _empty(tensors).items() if rows.any())
        for side in "ab":
            out, empty = tensors[f"out_{side}"], tensors[f"lse_{side}"].isneginf()
            fields["unused"] = fields["unused"] if out[empty].isfinite().all() else "nan"
            tensors[f"out_{side}"] = out.masked_fill(empty[..., None], 0)
        return fields, tensors

    def select(self, case: Any, tensors: Tensors) -> Tensors:
        index = _tokens(case), case.head_ids(0)
        lses = {name: pick(tensors[name], *index).float() for name in ("lse_a", "lse_b")}
        for kind, rows in _empty(lses).items():
            if kind not in case.empty:
                lses = {name: x.masked_fill(rows & x.isneginf(), 0) for name, x in lses.items()}
        return super().select(case, tensors) | lses

    def assemble(self, case: Any, tensors: Tensors) -> Named:
        for side in "ab" if case.unused != "zero" else "":
            out = tensors[f"out_{side}"]
            out[tensors[f"lse_{side}"] == -math.inf] = garbage(case.unused, out.dtype)
        return Named(case, {name: tensors[name] for name in ("out_a", "lse_a", "out_b", "lse_b")})

    def describe(self, case: Any) -> str:
        drawn = f" LSEs near {case.level:,} and up to {case.gap:,} apart," if case.recorded else ""
        return super().describe(case).replace(drawn, "")


def _empty(tensors: Tensors) -> Tensors:
    """The rows of each kind in `MergeCase.empty`."""
    a, b = tensors["lse_a"].isneginf(), tensors["lse_b"].isneginf()
    return {"a": a & ~b, "b": b & ~a, "both": a & b}
