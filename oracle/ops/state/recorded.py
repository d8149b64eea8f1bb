"""Recorded calls of the ops with a state. A file holds the rows and each sequence's first state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

import torch

from oracle.core.case import require, require_range
from oracle.core.op import Config
from oracle.core.recorded.arrays import Call
from oracle.core.recorded.excerpt import Excerpt, Tensors, converted, pick
from oracle.core.recorded.op import EARLY, Fields, Recorded
from oracle.core.results import Recipe
from oracle.core.sizes import Size, edgy, fewer
from oracle.ops.state import adopting, batch
from oracle.ops.state.case import StateCase
from oracle.ops.state.op import StateOp
from oracle.spec.case import Tensors as Inputs


@dataclass(frozen=True, kw_only=True)
class BatchExcerpt(Excerpt, StateCase):
    starts: tuple[tuple[int, int], ...] = ()  # each sequence's first row, and its number
    firsts: tuple[tuple[str, int], ...] = ()  # the first entry of each axis that is cut

    def opened(self) -> Self:
        starts = tuple(zip(self.query_start, range(self.num_seqs), strict=False))
        return self if self.starts else self.but(starts=starts)

    def whole(self) -> Recipe:
        return {key: value for key, value in super().whole().items() if key != "firsts"}

    def keep(self, sequences: Sequence[int]) -> Self:
        starts = tuple(self.starts[index] for index in sequences) if self.starts else ()
        return super().keep(sequences).but(starts=starts)

    def cut(self, axis: str, sizes: Sequence[int], firsts: Sequence[int]) -> Self:
        """Some entries of an axis, or of each of the axes that are drawn together."""
        together, moved = self.definition.signature.axes[axis].of.split(), dict(self.firsts)
        for name, first in zip(together or [axis], firsts, strict=True):
            moved[name] = moved.get(name, 0) + first
        other = self.having(**{axis: tuple(sizes) if together else sizes[0]})
        other = other.but(firsts=tuple(moved.items()))
        return other.far() if self.is_far else other

    def validate(self) -> None:
        super().validate()
        require(len(self.starts) in (0, self.num_seqs), "starts should have each sequence's")
        for index in (*(x for y in self.starts for x in y), *dict(self.firsts).values()):
            require_range("an index into the recording", index, 0, 2**40)


class RecordedState(
    Recorded[BatchExcerpt, Inputs[BatchExcerpt]],
    StateOp[BatchExcerpt],
    records=["delta_rule", "causal_conv", "ssm"],
):
    """Of the rest of the pool, only whether it may hold NaN is kept."""

    excerpt_type = BatchExcerpt
    unread = ("state", "out")

    @property
    def strided(self) -> list[str]:  # type: ignore[override]
        return [x for x, shape in self.signature.tensors.items() if shape.dims[1:] and x != "state"]

    def holds(self, case: BatchExcerpt) -> Mapping[str, int]:
        shapes = self.signature.tensors.items()
        held = {name: x for name, x in shapes if not x.optional or name in case.given}
        return {name: len(shape.dims) + (name == "state") for name, shape in held.items()}

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        slots = call.given.get("draft_slots", call.given.get("state_slots", torch.empty(0)))
        call.afford(slots.numel() * self.given(call.given, "state")[0].nbytes)
        inputs, used = adopting.inputs_of(self, call.given, call.arrays["state"])
        case, tensors, pool = inputs.case, batch.values_in(inputs), inputs.tensors["state"]
        for name in tensors.keys() & self.definition.rows:  # padding may hold anything
            tensors[name] = tensors[name].clone()
            tensors[name][~batch.judged_rows(case)] = 0
        for name in case.scalars:  # the usual value, where it means the same
            usual = case.having(**{name: self.usual(name)})
            case = usual if self.scalars(usual) == self.scalars(case) else case
        case = case.far() if (used * case.slot_elements >= 2**31).any() else case
        return vars(case) | {
            "state_dtype": "auto" if case.state_dtype == case.dtype else case.state_dtype,
            "unused": "stale" if pool.isfinite().all() else "nan",
            "null_slot": 0 not in used,
            "transposed": self.sliding and _is_transposed(call.arrays["state"]),
            "slot_seed": 0,
        }, tensors

    def select(self, case: BatchExcerpt, tensors: Tensors) -> Tensors:
        starts, firsts = case.opened().starts, dict(case.firsts)
        rows = [torch.arange(n) + x for n, (x, _) in zip(case.query_lens, starts, strict=True)]
        entries = {
            name: torch.arange(size) + firsts.get(name, 0) for name, size in case.sizes.items()
        }
        live = torch.cat(rows)
        stale = live[:1] if len(live) else torch.zeros(1, dtype=torch.long)  # any row will do
        entries["tokens"] = torch.cat([live, stale.expand(case.stale_rows)])
        found = {}
        for name in self.holds(case):
            shape, seqs = self.signature.tensors[name], [[number for _, number in starts]]
            axes = map(entries.get, shape.dims, shape.at(case.sizes))
            part = pick(tensors[name], *(seqs if name == "state" else []), *axes)
            found[name] = converted(part, case.dtype_of(name))
        return found

    def assemble(self, case: BatchExcerpt, tensors: Tensors) -> Inputs[BatchExcerpt]:
        return batch.assemble(case, tensors)

    def adapted(self, case: BatchExcerpt) -> BatchExcerpt:
        """The file has zeros for a sequence without a state, so any kernel can start from those."""
        real = [index for index in range(case.num_seqs) if index not in case.padding]
        if self.options.padding_slot is None and real:
            case = case.keep(real)
        if not self.kernel.names("query_start"):
            case = case.but(stale_rows=0)
        case = case.but(
            fresh=case.fresh if self.kernel.names("has_state") else (),
            null_slot=case.null_slot or self.options.padding_slot == 0,
            first_slot=case.first_slot if self.device in ("cpu", "cuda") else 0,
        )
        return super().adapted(case)

    def forms(self, case: BatchExcerpt) -> Iterator[BatchExcerpt]:
        yield case
        yield from () if self.sliding else [case.but(state_dtype="float32")]
        yield case.but(dtype="float32", state_dtype="auto")

    def part(self, rng: Random, case: BatchExcerpt, size: Size | None) -> BatchExcerpt:
        longest = case.max_query_len if self.kernel.names("query_start") else 1
        if size:
            seqs, tokens = (max(most, 2) for most in self.allowance(case, size))
            count = edgy(rng, min(case.num_seqs, seqs))
            case = case.keep(rng.sample(range(case.num_seqs), count))
            longest = edgy(rng, min(longest, tokens // count))
        lens = tuple(min(n, longest) for n in case.query_lens)
        return case.but(query_lens=lens if any(lens) else (1,) * len(lens))

    def arranged(self, rng: Random, case: BatchExcerpt, config: Config) -> BatchExcerpt:
        return self.placed(rng, case.but(dtype=config["dtype"], first_slot=0))

    def fewer(self, case: BatchExcerpt) -> Iterator[tuple[str, BatchExcerpt]]:
        yield from ((f"{EARLY} {name}", other) for name, other in self.shorter(case))
        for name, axis in self.signature.axes.items():
            if members := axis.of.split():  # one group of heads at a time
                heads, groups = (case.sizes[each] for each in members)
                for index in range(groups) if groups > 1 else ():
                    firsts = [index * (heads // groups), index]
                    yield f"{EARLY} {name}", case.cut(name, [heads // groups, 1], firsts)
            elif name in self.free:
                for count in fewer(size := case.sizes[name]):
                    yield f"{EARLY} later {name}", case.cut(name, [count], [0])
                    yield f"{EARLY} earlier {name}", case.cut(name, [count], [size - count])


def _is_transposed(pool: object) -> bool:
    return isinstance(pool, torch.Tensor) and pool.stride(-1) > pool.stride(-2)
