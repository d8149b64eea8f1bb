"""What an op's judge and laws demand, found by running them on made-up results.

Results that hold their own element numbers show which elements a comparison is about, however the
op has sliced or cast them. So no op needs code for scripts.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.core.bench import Bench
from oracle.core.compare import Comparison, noting, shares
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Op, Outputs
from oracle.engine.worker.script.literals import Ranges

Shapes = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
# A judge may well stumble over results that no kernel would give. What it asked until then counts.
_STUMBLES = (AssertionError, RuntimeError, LookupError, TypeError, ValueError)


class Expectation(NamedTuple):
    """Shaped like a result. Without `bounds`, `values` are the exact bits."""

    values: Tensor
    bounds: Tensor | None

    def rejects(self, got: Tensor) -> bool:
        if self.bounds is None:
            return not torch.equal(bits(got), bits(self.values))
        return bool(((shares(got, self.values, self.bounds) > 1) & self.bounds.isfinite()).any())


class Agreement(NamedTuple):
    """Elements of one result that two calls, counted from the first, must agree on."""

    name: str
    sides: list[tuple[int, Ranges]]


def shapes_of(op: Op, inputs: Any, memory: Memory) -> Shapes:
    """What the judge is given: the results that are no arguments, and the writable regions."""
    results = [each for each in op.results(inputs) if each.name not in memory.tensors]
    shapes = {each.name: (tuple(each.shape), each.dtype) for each in results}
    return shapes | {
        name: (tuple(before.shape), view.dtype)
        for name, (view, _, before) in memory.regions.items()
    }


def expectations(op: Op, inputs: Any, shapes: Shapes) -> dict[str, Expectation]:
    """What the judge asks of each result. One that it asks nothing of is left out."""
    numbered, _ = _numbered(shapes, 0)
    values = torch.zeros(sum(map(torch.numel, numbered.values())), dtype=torch.float64)
    bounds, exact = torch.full_like(values, math.inf), {}
    for ids, (_, expected, bound) in _demands(op, inputs, shapes):
        values[ids], bounds[ids] = expected.double(), 0 if bound is None else bound.double()
        for name, (shape, dtype) in shapes.items():
            whole = torch.equal(ids.flatten().double(), numbered[name].flatten())
            if whole and bound is None and expected.dtype == dtype:
                exact[name] = Expectation(expected.reshape(shape).contiguous(), None)
    own = {name: numbers.long() for name, numbers in numbered.items()}
    return {
        name: exact.get(name) or Expectation(values[ids], bounds[ids])
        for name, ids in own.items()
        if bounds[ids].isfinite().any()
    }


def _demands(op: Op, inputs: Any, shapes: Shapes) -> Iterator[tuple[Tensor, Comparison]]:
    """The comparisons of results' own elements, by number, with values that no result affects."""
    numbered, _ = _numbered(shapes, 0)
    first, second = (
        {name: (numbered[name] % prime).to(dtype) for name, (_, dtype) in shapes.items()}
        for prime in (5, 7)
    )
    flat = torch.cat([each.double().flatten() for each in first.values()])
    traced, ones, others = (_comparisons(op, inputs, each) for each in (numbered, first, second))
    for i, (one, other) in enumerate(zip(ones, others, strict=False)):
        views = (
            numbered[name].as_strided(one.got.shape, one.got.stride(), one.got.storage_offset())
            for name, result in first.items()
            if result.untyped_storage().data_ptr() == one.got.untyped_storage().data_ptr()
            and result.dtype == one.got.dtype
        )
        numbers = next(views, traced[i].got if i < len(traced) else None)
        if numbers is None or not one.got.numel():
            continue
        ids = numbers.double().nan_to_num(0).clamp(0, len(flat) - 1).long()
        if _same(one, [flat[ids], *other[1:]]):
            # A judge may give a result that fails a second chance, under another bound.
            for retry in _comparisons(op, inputs, first, failing=i)[i + 1 :][:1]:
                if one.bound is not None and retry.bound is not None and _same(one[:2], retry[:2]):
                    one = one._replace(bound=torch.maximum(one.bound, retry.bound))
            yield ids, one


class Rehearsal(Bench):
    """A bench without a kernel. It lists a law's calls, and what one trait wants them to share."""

    def __init__(self, op: Op, promise: str, shapes: Any) -> None:
        super().__init__(op, None)  # type: ignore[arg-type]
        self.calls: list[Any] = []
        self.agreements: list[Agreement] = []
        self._promise = promise
        self._shapes = shapes
        self._starts: list[tuple[int, int, str]] = []
        self._next = 0

    def rehearse(self, law: Any, case: Any) -> None:
        with noting(), contextlib.suppress(AttributeError, *_STUMBLES):
            law(self, case)

    def call(self, inputs: Any) -> Outputs:
        numbered, starts = _numbered(self._shapes(inputs), self._next)
        self._starts += [(start, len(self.calls), name) for name, start in starts.items()]
        self._next += sum(map(torch.numel, numbered.values()))
        self.calls.append(inputs)
        return numbered

    @contextlib.contextmanager
    def trait(self, name: str) -> Iterator[None]:
        with noting() as noted:
            yield
        for got, expected, bound in noted if name == self._promise else ():
            if bound is None and got.numel():
                (result, one), (_, other) = self._origin(got), self._origin(expected)
                self.agreements.append(Agreement(result, [one, other]))

    def _origin(self, numbers: Tensor) -> tuple[str, tuple[int, Ranges]]:
        ids = numbers.flatten().long()
        start, call, name = [each for each in self._starts if each[0] <= ids[0]][-1]
        breaks = ((ids[1:] != ids[:-1] + 1).nonzero()[:, 0] + 1).tolist()
        runs = (ids - start).tensor_split(breaks)
        return name, (call, [(int(run[0]), int(run[-1]) + 1) for run in runs])


def _numbered(shapes: Shapes, start: int) -> tuple[dict[str, Tensor], dict[str, int]]:
    numbered, starts = {}, {}
    for name, (shape, _) in shapes.items():
        starts[name], start = start, start + math.prod(shape)
        numbered[name] = torch.arange(starts[name], start, dtype=torch.float64).view(shape)
    return numbered, starts


def _comparisons(
    op: Op, inputs: Any, outputs: Outputs, failing: int | None = None
) -> list[Comparison]:
    with noting(failing) as noted, contextlib.suppress(*_STUMBLES):
        op.judge(inputs, outputs)
    return noted


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return all(
        a is b or torch.equal(*(x.double().nan_to_num() for x in (a, b)))
        for a, b in zip(these, those, strict=True)
    )
