"""What the recorded calls of the norms and of the merges have beyond those of any op."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import cast

from oracle.core.paged.pool import garbage
from oracle.core.recorded.arrays import Call
from oracle.core.recorded.excerpt import Tensors
from oracle.core.recorded.op import Fields
from oracle.core.sizes import counted
from oracle.ops.merge_states import MergeCase
from oracle.spec.case import Tensors as Inputs
from oracle.spec.recorded import RecordedDefinition, Slice


@dataclass(frozen=True, kw_only=True)
class NormSlice(Slice):
    weight_offset: float = 0.0  # that of the kernel which was recorded


class RecordedNorm(RecordedDefinition[NormSlice], records=["rms_norm", "qk_norm"]):
    """A kernel with another `weight_offset` gets weights that have the same effect."""

    excerpt_type = NormSlice
    infinities = ()
    independent = ("heads",)

    @property
    def _offset(self) -> float:
        return cast(float, self.usual("weight_offset"))

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        fields, tensors = super().read(call)
        shift = cast(float, call.given.get("weight_offset", self._offset)) - self._offset
        return fields | {"weight_offset": self._offset}, _shifted(tensors, shift)

    def select(self, case: NormSlice, tensors: Tensors) -> Tensors:
        return super().select(case, _shifted(tensors, case.weight_offset - self._offset))

    def alone(self, case: NormSlice) -> tuple[NormSlice, Tensors]:
        return case.but(weight_offset=self._offset), super().alone(case)[1]


def _shifted(tensors: Tensors, shift: float) -> Tensors:
    weights = [name for name in tensors if shift and name.endswith("weight")]
    return tensors | {name: tensors[name].double() + shift for name in weights}


@dataclass(frozen=True, kw_only=True)
class MergeSlice(Slice, MergeCase):
    pass


class RecordedMerge(RecordedDefinition[MergeSlice], records=["merge_states"]):
    """What an empty side's output held is not kept, only whether it was finite."""

    excerpt_type = MergeSlice
    independent = ("heads",)

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        fields, tensors = super().read(call)
        fields["empty"] = tuple(kind for kind, rows in _empty(tensors).items() if rows.any())
        for side in "ab":
            out, empty = tensors[f"out_{side}"], tensors[f"lse_{side}"].isneginf()
            fields["unused"] = fields["unused"] if out[empty].isfinite().all() else "nan"
            tensors[f"out_{side}"] = out.masked_fill(empty[..., None], 0)
        return fields, tensors

    def select(self, case: MergeSlice, tensors: Tensors) -> Tensors:
        selected = super().select(case, tensors)
        for kind, rows in _empty(selected).items():
            for name in ("lse_a", "lse_b") if kind not in case.empty else ():
                selected[name] = selected[name].masked_fill(rows & selected[name].isneginf(), 0)
        return selected

    def assemble(self, case: MergeSlice, tensors: Tensors) -> Inputs[MergeSlice]:
        for side in "ab" if case.unused != "zero" else "":
            out = tensors[f"out_{side}"]
            out[tensors[f"lse_{side}"] == -math.inf] = garbage(case.unused, out.dtype)
        return Inputs(case, tensors)

    def sizes_in_words(self, case: MergeSlice) -> list[str]:
        if not case.recorded:
            return super().sizes_in_words(case)
        tokens, heads, size = (case.sizes[name] for name in ("tokens", "q_heads", "head_size"))
        return [counted(tokens, "token"), f"{counted(heads, 'head')} of {size}"]


def _empty(tensors: Tensors) -> Tensors:
    """The rows of each kind in `MergeCase.empty`."""
    a, b = tensors["lse_a"].isneginf(), tensors["lse_b"].isneginf()
    return {"a": a & ~b, "b": b & ~a, "both": a & b}


class RecordedMergeMany(RecordedDefinition[Slice], records=["merge_many"]):
    marked = ("lses",)  # an LSE that is not finite marks an empty part
