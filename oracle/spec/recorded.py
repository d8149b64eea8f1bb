"""Recorded calls of any defined op. A file holds the tensors, and a case a slice of each axis."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import ClassVar, Self, TypeVar

import torch
from torch import Tensor

from oracle.core.formats import as_float32, bits
from oracle.core.op import Config
from oracle.core.recorded.arrays import Call, gathered
from oracle.core.recorded.excerpt import Excerpt, Tensors, converted, pick
from oracle.core.recorded.op import EARLY, Fields, Recorded
from oracle.core.sizes import Size, chance, edgy, fewer
from oracle.core.stream import Stream
from oracle.core.views import ROW_VIEWS, TOKEN_VIEWS
from oracle.declare import Kernel, UsageError, parameters
from oracle.spec import reference, values
from oracle.spec.adopting import inputs_of
from oracle.spec.case import DefinedCase
from oracle.spec.case import Tensors as Inputs
from oracle.spec.definition import Piece
from oracle.spec.op import DefinedOp
from oracle.spec.shapes import size_of

_MOST_SLICES = 16  # of one size, that are tried for an axis with a list of sizes


@dataclass(frozen=True, kw_only=True)
class Slice(Excerpt, DefinedCase):
    starts: tuple[tuple[str, int, int], ...] = ()  # a sliced axis, its first entry, its whole size
    unwaived: tuple[str, ...] = ()  # what the op's `waivers_needed` found in the call

    def cut(self, axis: str, sizes: Sequence[int], firsts: Sequence[int]) -> Self:
        """Some entries of an axis, or of each of the axes that are drawn together."""
        together, starts = self.definition.signature.axes[axis].of, self.cuts
        for name, first in zip(together.split() or [axis], firsts, strict=True):
            before, whole = starts.get(name, (0, self.sizes[name]))
            starts[name] = before + first, whole
        other = self.having(**{axis: tuple(sizes) if together else sizes[0]})
        other = other.but(starts=tuple((name, *start) for name, start in starts.items()))
        return other.far() if self.first_slot else other

    @property
    def cuts(self) -> dict[str, tuple[int, int]]:
        return {name: (first, whole) for name, first, whole in self.starts}

    def part_of(self, name: str, tensors: Tensors, chosen: Tensors) -> Tensor:
        """The case's part of a file's tensor. `chosen` has the entries of some axes."""
        dims = self.definition.signature.tensors[name].dims
        return pick(tensors[name], *(self._entries(dim, chosen) for dim in dims))

    def _entries(self, dim: str, chosen: Tensors) -> Tensor:
        """The file's entries along a tensor's axis. Of `2*width`, the same ones of each half."""
        sizes, cuts, found = self.sizes, self.cuts, torch.zeros(1, dtype=torch.long)
        ends = sizes | {name: first + sizes[name] for name, (first, _) in cuts.items()}
        wholes = sizes | {name: whole for name, (_, whole) in cuts.items()}
        for factor in dim.split("*") if re.fullmatch(r"[\w*]+", dim) else [dim]:
            own = torch.arange(-size_of(factor, sizes), 0) + size_of(factor, ends)
            found = (found[:, None] * size_of(factor, wholes) + chosen.get(factor, own)).flatten()
        return found


S = TypeVar("S", bound=Slice)


class RecordedDefinition(Recorded[S, Inputs[S]], DefinedOp[S]):
    excerpt_type: ClassVar[type[Excerpt]] = Slice
    infinities: ClassVar[tuple[float, ...]] = (-math.inf,)  # as in a mask
    independent: ClassVar[tuple[str, ...]] = ()  # axes that can be sliced as a batch axis can

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        tensors = self.signature.tensors
        self.unread = [*self.signature.pools, *(self.signature.results.keys() - tensors.keys())]
        self.strided = [name for name, shape in tensors.items() if len(shape.dims) > 1]

    def holds(self, case: S) -> Mapping[str, int]:
        shapes = self.signature.tensors.items()
        return {name: len(x.dims) for name, x in shapes if not x.optional or name in case.given}

    def read(self, call: Call) -> tuple[Fields, Tensors]:
        given, unused, far = dict(call.given), "zero", False
        for axis in {self.signature.tensors[name].dims[0] for name in self.signature.pools}:
            finite, past_2_31 = self._read_pools(call, axis, given)
            unused, far = "large" if finite and unused != "nan" else "nan", far or past_2_31
        inputs = inputs_of(self, given)
        case = inputs.case
        for name in case.scalars:  # the usual value, where it means the same
            usual = case.having(**{name: self.usual(name)})
            case = usual if self.scalars(usual) == self.scalars(case) else case
        masks = values.unused_parts(case, self.scalars(case), inputs.tensors)
        for name, mask in masks.items():  # only whether they were finite is kept
            hidden = inputs.tensors[name].float()[mask]
            unused = "large" if unused != "nan" and hidden.isfinite().all() else "nan"
        tensors = values.filled(case.but(unused="zero"), inputs.tensors, masks)
        unwaived = tuple(sorted(self.waivers_needed(inputs)))
        return vars((case.far() if far else case).but(unused=unused, unwaived=unwaived)), tensors

    def _read_pools(self, call: Call, axis: str, given: dict[str, object]) -> tuple[bool, bool]:
        """Put the slots in use, and zeros for their neighbours, in the place of these pools.

        Gives whether the neighbours were finite, and whether a slot lay past element 2^31.
        """
        signature = self.signature
        shapes = signature.results | signature.tensors
        pools = [name for name in signature.pools if shapes[name].dims[0] == axis]
        named = [x for x, below in signature.indices.items() if below.limit == axis and x in given]
        indices = {name: self.given(given, name) for name in named}
        used = torch.cat([index.flatten().long() for index in indices.values()])
        count = len(self.given(given, pools[0]))
        kept = torch.cat([used, (used - 1).clamp(min=0), (used + 1).clamp(max=count - 1)]).unique()
        if axis not in self.free or sum(x.axes.count(axis) for x in shapes.values()) > len(pools):
            kept = torch.arange(count)  # their number matters
        finite, far = True, False
        for name in pools:
            slot = self.given(given, name)[0]
            call.afford(len(kept) * slot.nbytes)
            given[name] = rows = gathered(call.arrays[name], 0, kept)
            spare = ~torch.isin(kept, indices[signature.pools[name].indexed_by].long())
            finite &= bool(rows.float()[spare].isfinite().all())
            far |= len(kept) < count and bool((used * slot.numel() >= 2**31).any())
            bits(rows)[spare] = 0
        for name, index in indices.items():
            given[name] = torch.searchsorted(kept, index.long().contiguous()).to(index.dtype)
        given[axis] = len(kept)
        return finite, far

    def select(self, case: S, tensors: Tensors) -> Tensors:
        indices, chosen = self._indices(case, tensors)
        found = {}
        for name in self.holds(case):
            part = indices[name] if name in indices else case.part_of(name, tensors, chosen)
            found[name] = converted(part, case.dtype_of(name))
        return self._prepared(case, found)

    def _indices(self, case: S, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """The case's valid indices, and the entries that are kept of each axis that they index.

        Such an axis keeps the entries that the indices name, as far as they fit.
        """
        belows = {name: x for name, x in self.signature.indices.items() if name in self.holds(case)}
        indices, chosen = {name: case.part_of(name, tensors, {}).long() for name in belows}, {}
        own_axes = {axis for name in indices for axis in self.signature.tensors[name].axes}
        for axis in ({each.limit for each in belows.values()} & case.cuts.keys()) - own_axes:
            names, size = [name for name in belows if belows[name].limit == axis], case.sizes[axis]
            every = torch.arange(max(case.cuts[axis][1], size))
            used = torch.isin(every, torch.cat([indices[name].flatten() for name in names]))
            chosen[axis] = torch.cat([every[used], every[~used]])[:size].sort().values
            indices |= {x: torch.searchsorted(chosen[axis], indices[x].contiguous()) for x in names}
        for name, index in indices.items():
            indices[name] = index % size_of(belows[name].limit, case.sizes)
            if belows[name].distinct and len(indices[name].unique()) < index.numel():
                indices[name] = index.flatten().argsort(stable=True).argsort().view(index.shape)
        return indices, chosen

    def _prepared(self, case: S, tensors: Tensors) -> Tensors:
        """A slice may be invalid, as half of a row of probabilities is, until it is prepared."""
        for piece in self.definition.preparations:
            if self._depends_on(piece) & case.cuts.keys():
                named = self.named(Inputs(case, tensors))
                named["random"] = Stream(case.seed, piece.__name__)
                with reference.blamed_on_author(f"{piece.__name__}, of the op {self.name}"):
                    for name, x in reference.call(piece, named).items():
                        if name in tensors:
                            tensors[name] = values.stored(x, case.dtype_of(name))
        return tensors

    def _depends_on(self, piece: Piece) -> set[str]:
        """The axes whose entries a preparation may tie to each other."""
        signature, names = self.signature, parameters(piece)
        shapes = [shape for name, shape in signature.tensors.items() if name in names]
        axes = {*names, *(axis for shape in shapes for axis in shape.axes)}
        tied = {name: x for name, x in signature.axes.items() if name not in self.independent}
        return axes & {y for name, x in tied.items() if not x.batch for y in x.of.split() or [name]}

    def assemble(self, case: S, tensors: Tensors) -> Inputs[S]:
        masks = values.unused_parts(case, self.scalars(case), tensors)
        return Inputs(case, values.filled(case, tensors, masks))

    def mismatch(self, case: S) -> str | None:
        reason = super().mismatch(case)
        if reason or not case.recorded:
            return reason
        for name in self.waived.intersection(case.unwaived):
            hazard = self.definition.hazards.get(name)
            has = f"may have {hazard.phrase}" if hazard else "has a hazard"
            return f"the call {has}, and the kernel assumes {name}"
        for name in set(self.untested()).intersection(case.unwaived):
            return f"the call uses {name}, which the kernel does not name"
        for name, value in case.scalars.items():
            listed = map(_as_passed, self.scalar_values(name))
            if name in self.options.own and _as_passed(value) not in listed:
                return f"the case has {name} {value}, which the kernel does not list"
        if not case.starts and self.steps(case) is None:
            return "a value of the reference overflows float32, or a result does not fit its dtype"
        return None

    def adapted(self, case: S) -> S:
        if case.first_slot:  # as in a case that is drawn
            case = case.but(views={}) if self.device in ("cpu", "cuda") else case.but(first_slot=0)
        return super().adapted(case)

    def part(self, rng: Random, case: S, size: Size | None) -> S:
        if not size:
            return case
        tied = self._fixed.union(*map(self._depends_on, self.definition.preparations))
        for turn, name in enumerate(name for name in self.free if name not in tied):
            if not turn or chance(rng, 0.5):
                count = edgy(rng, min(case.sizes[name], 64 if size.interpreted else 1024))
                other = case.cut(name, [count], [rng.randint(0, case.sizes[name] - count)])
                with contextlib.suppress(UsageError):
                    other.validate()
                    case = other
        return case

    def arranged(self, rng: Random, case: S, config: Config) -> S:
        shapes = self.signature.tensors
        views = {x: TOKEN_VIEWS if len(shapes[x].dims) > 2 else ROW_VIEWS for x in self.strided}
        return case.but(dtype=config["dtype"], views=self.draw_views(rng, views), first_slot=0)

    @functools.cached_property
    def _fixed(self) -> set[str]:
        """The axes of a preparation that reads no tensor. To run it again would lose the values.

        Nor can offsets be sliced.
        """
        pieces, tensors = self.definition.preparations, self.signature.tensors.keys()
        found = {x for y in pieces if not tensors & parameters(y) for x in self._depends_on(y)}
        return found | {self.signature.ragged.seqs, self.signature.ragged.rows}

    def fewer(self, case: S) -> Iterator[tuple[str, S]]:
        for name, axis in sorted(self.signature.axes.items(), key=lambda item: not item[1].batch):
            members = axis.of.split() or [name]
            sizes = [case.sizes[each] for each in members]
            if self._fixed.intersection(members):
                continue
            if name in self.resizable():
                counts = fewer(sizes[0])
                yield from ((f"{EARLY} later {name}", case.cut(name, [n], [0])) for n in counts)
                for n in counts:
                    yield f"{EARLY} earlier {name}", case.cut(name, [n], [sizes[0] - n])
            for listed in sorted(set(self.declared_sizes(name) or axis.values)):
                others = list(listed) if isinstance(listed, tuple) else [listed]
                ratios = [size / other for size, other in zip(sizes, others, strict=True)]
                if min(ratios) >= 1 < max(ratios):
                    for step in range(min(math.ceil(max(ratios)), _MOST_SLICES)):
                        yield f"{EARLY} {name}", case.cut(name, others, [step * n for n in others])

    def nearby(self, case: S) -> Iterator[tuple[str, S]]:
        if not case.recorded:
            yield from super().nearby(case)


def _as_passed(scalar: object) -> object:
    return as_float32(scalar) if isinstance(scalar, float) and abs(scalar) < 2**127 else scalar
