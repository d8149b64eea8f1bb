"""What an op's own law demands, found by running it on results that hold their element numbers.

The numbers show which elements two calls must agree on, however the law has sliced them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.memory import Memory
from oracle.core.op import Op, Outputs
from oracle.engine.worker.script.literals import Ranges, ranges

T = TypeVar("T")
Shapes = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


class Inputs(Protocol):
    """The logical tensors that an op builds."""

    @property
    def case(self) -> Case: ...


class Agreement(NamedTuple):
    """Elements of one result that two calls, counted from the first, must agree on."""

    name: str
    sides: list[tuple[int, Ranges]]


def shapes_of(op: Op, inputs: Inputs, memory: Memory) -> Shapes:
    """What the judge is given: the results that are no arguments, and the writable regions."""
    results = [each for each in op.results(inputs) if each.name not in memory.tensors]
    shapes = {each.name: (tuple(each.shape), each.dtype) for each in results}
    return shapes | {
        name: (tuple(before.shape), view.dtype)
        for name, (view, _, before) in memory.regions.items()
    }


class Rehearsal(Caller):
    """A caller without a kernel. It lists a law's calls, and what one trait wants them to share."""

    def __init__(self, op: Op, promise: str, shapes: Callable[[Inputs], Shapes]) -> None:
        super().__init__(op, None)  # type: ignore[arg-type]
        self.calls: list[Inputs] = []
        self.agreements: list[Agreement] = []
        self._promise = promise
        self._shapes = shapes
        self._starts: list[tuple[int, int, str]] = []
        self._next = 0

    def rehearse(self, law: Callable[[Caller, T], None], case: T) -> None:
        """A law may well fail on results that no kernel would give. Its calls until then count."""
        with contextlib.suppress(AssertionError):
            law(self, case)

    def call(self, inputs: Inputs) -> Outputs:
        numbered, starts = _numbered(self._shapes(inputs), self._next)
        self._starts += [(start, len(self.calls), name) for name, start in starts.items()]
        self._next += sum(map(torch.numel, numbered.values()))
        self.calls.append(inputs)
        return numbered

    def agree(self, trait: str, got: Outputs, expected: Outputs) -> None:
        for name in got.keys() & expected.keys() if trait == self._promise else ():
            if got[name].numel():
                (result, one), (_, other) = self._origin(got[name]), self._origin(expected[name])
                self.agreements.append(Agreement(result, [one, other]))

    def _origin(self, numbers: Tensor) -> tuple[str, tuple[int, Ranges]]:
        ids = numbers.flatten().long()
        start, call, name = [each for each in self._starts if each[0] <= ids[0]][-1]
        return name, (call, ranges(ids - start))


def _numbered(shapes: Shapes, start: int) -> tuple[dict[str, Tensor], dict[str, int]]:
    numbered, starts = {}, {}
    for name, (shape, _) in shapes.items():
        starts[name], start = start, start + math.prod(shape)
        numbered[name] = torch.arange(starts[name], start, dtype=torch.float64).view(shape)
    return numbered, starts
