"""The calls that a trial makes, as the statements of a script."""

from __future__ import annotations

import re
import textwrap
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.core.buffer import POISON
from oracle.core.caller import Caller, packed_arguments
from oracle.core.case import Case, digest
from oracle.core.laws import in_succession, laws_of
from oracle.core.memory import Memory
from oracle.core.op import Op
from oracle.core.results import MATCHES, REPEATED, SANITIZERS, SECOND_CALL, STREAM_ORDER, Trial
from oracle.core.views import UNALIGNED
from oracle.core.violation import Violation
from oracle.engine.worker.script.literals import Ranges, ranges, wrapped
from oracle.engine.worker.script.rehearsal import Agreement, Inputs, Rehearsal, Shapes, shapes_of
from oracle.engine.worker.script.tensors import Dialect, variable
from oracle.runtimes.compiled import WHOLE_LAW

GRAPH_REPLAY = "graph replay"
_ONE_CALL = (MATCHES, WHOLE_LAW, *SANITIZERS)
_ONE_MEMORY = (SECOND_CALL, REPEATED, STREAM_ORDER, GRAPH_REPLAY)
_MORE_REPEATS = 3  # a script tries a rare failure this many times as often as the search did
_AGAIN = {REPEATED: 21, STREAM_ORDER: 4}


class Call:
    """One call's arguments, laid out as the kernel had them."""

    def __init__(self, op: Op, inputs: Inputs, dialect: Dialect) -> None:
        self.op, self.inputs, self.dialect = op, inputs, dialect
        self.memory = Memory(torch.device("cpu"), {})
        self.values = packed_arguments(op, inputs, self.memory)
        for name, buffer in self.memory.buffers.items():
            buffer.tensor = self.memory.tensors[name]  # an op may hand it over transposed
        self.shapes = shapes_of(op, inputs, self.memory)
        self.guarded: set[str] = set()  # the buffers that get guard zones
        self.touches: list[str] = []  # what a check wants done to the arguments

    def allocated(self) -> list[str]:
        made = (
            self.dialect.allocated(variable(name), buffer, name in self.guarded)
            for name, buffer in self.memory.buffers.items()
        )
        return [line for lines in made for line in lines]

    def refilled(self, old: Call) -> list[str]:
        """In the memory of the call `old`. If that is this one, only what the kernel may write."""
        written, lines = {self.owner(each.view) for each in self.memory.regions.values()}, []
        for name, buffer in self.memory.buffers.items():
            before = old.memory.buffers.get(name)
            if before is None or _layout(before.tensor) != _layout(buffer.tensor):
                lines += self.dialect.allocated(variable(name), buffer, name in self.guarded)
            elif old is not self or name in written:
                lines += self.dialect.refilled(variable(name), buffer, before)
        return lines

    def made(self) -> list[str]:
        words = ", ".join(f"{name}={self._argument(name)}" for name in self.op.kernel.wants)
        return [*self.touches, wrapped(f"results = call({words})")]

    def owner(self, view: Tensor) -> str:
        """The buffer that a tensor lies in."""
        address = view.untyped_storage().data_ptr()
        return next(x for x, y in self.memory.buffers.items() if y.bytes.data_ptr() == address)

    def holder(self, name: str) -> tuple[str, str]:
        """The tensor that holds a result or a written region, and the script's words for it."""
        if name not in self.memory.regions and name not in self.memory.buffers:
            return name, f"results[{name!r}]"
        own = self.owner(self.memory.regions[name].view) if name in self.memory.regions else name
        returned = own in [each.name for each in self.op.results(self.inputs)]
        return own, f"results.get({own!r}, {variable(own)})" if returned else variable(own)

    def indices(self, name: str) -> Tensor:
        """[elements, axes]: where each element of a result is in the tensor that holds it."""
        if name not in self.memory.regions:
            return torch.ones(self.shapes[name][0], dtype=torch.bool).nonzero()
        view, index, _ = self.memory.regions[name]
        own = self.memory.tensors[self.owner(view)]
        offsets = torch.tensor(view.storage_offset() - own.storage_offset())
        for axis, size in enumerate(view.shape):
            steps = (torch.arange(size) * view.stride(axis)).view(
                -1, *[1] * (view.dim() - axis - 1)
            )
            offsets = offsets + steps.expand(view.shape)[index]
        return located(own, offsets.flatten())

    def numbers(self, name: str, part: Ranges | None = None) -> str:
        """The script's words for a list of a result's elements, or of some ranges of them."""
        own, words = self.holder(name)
        shape = (
            self.memory.tensors[own].shape if own in self.memory.tensors else self.shapes[own][0]
        )
        steps = torch.tensor(torch.empty(shape, device="meta").stride(), dtype=torch.int64)
        ids = (self.indices(name) * steps).sum(1)
        runs = ranges(torch.cat([ids[a:b] for a, b in part]) if part else ids)
        whole = runs == [(0, torch.Size(shape).numel())]
        return f"numbers({words})" if whole else f"numbers({words}, {runs})"

    def _argument(self, name: str) -> str:
        if name != "scratch":
            return self._value(self.values[name])
        if "scratch" in self.guarded:
            return "guarded_scratch"
        byte = self.memory.leftover
        return "scratch" if byte == POISON else f"lambda *x, **y: scratch(*x, **y, byte={byte})"

    def _value(self, value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        return variable(self.owner(value)) if isinstance(value, Tensor) else repr(value)


class Calls(NamedTuple):
    """What a trial calls the kernel on, up to the call that failed."""

    trial: Trial
    earlier: list[Call]
    own: list[Call]  # of the law
    agreements: list[Agreement]

    @property
    def single(self) -> bool:
        """Whether it is one call, which fails whatever the kernel did before."""
        once = self.trial.repeats == 1 and self.trial.law not in _ONE_MEMORY
        return once and len(self.own) == 1 and not self.earlier

    def statements(self, checks: list[str], keeps_plan: bool) -> list[list[str]]:
        """The script's paragraphs. `checks` follow the last call, each time that it is made."""
        law, first, last = self.trial.law, self.own[0], self.own[-1]
        rare = _MORE_REPEATS * self.trial.repeats if self.trial.repeats > 1 else 1
        times = rare * _AGAIN.get(law, 1)
        paragraphs = [x.allocated() + _ignoring_errors(x.made()) for x in self.earlier]
        if law in _ONE_MEMORY:
            paragraphs.append(first.allocated() + self._first_calls(keeps_plan))
            body = [[*last.refilled(first), *last.made(), *self._compared(1, last), *checks]]
            if times > 1 and last is not first:
                body.append(first.refilled(last) + first.made())
        else:
            body = [
                [*x.allocated(), *x.made(), *self._compared(i, x), *checks * (x is last)]
                for i, x in enumerate(self.own)
            ]
        loop = [f"for _ in range({times}):", *(x for lines in body for x in _indented(lines))]
        return paragraphs + ([loop] if times > 1 else body)

    def _first_calls(self, keeps_plan: bool) -> list[str]:
        law, first = self.trial.law, self.own[0]
        lines = ["kernel = with_one_plan(kernel)"] * (keeps_plan and law != SECOND_CALL)
        lines += first.made() + self._compared(0, first)
        if law == GRAPH_REPLAY:
            lines += ["kernel = as_a_graph(kernel)", *first.refilled(first), *first.made()]
        return lines + ["kernel = behind_other_work(kernel)"] * (law == STREAM_ORDER)

    def _compared(self, place: int, call: Call) -> list[str]:
        """Keep the elements that a later call must agree with, and compare with those kept."""
        lines = []
        for number, (name, sides) in enumerate(self.agreements):
            (first, kept), (second, compared) = sorted(sides)
            if place == first:
                lines.append(f"kept_{number} = {call.numbers(name, kept)}")
            if place == second:
                lines.append(f"agree({name!r}, kept_{number}, {call.numbers(name, compared)})")
        return list(map(wrapped, lines))


class Finder:
    """Finds a trial's calls. Ask it again for the same calls on other values."""

    def __init__(self, op: Op, trial: Trial, failure: Violation | None, dialect: Dialect) -> None:
        self.op, self.trial, self._dialect = op, trial, dialect
        broken = failure is not None and failure.kind == "broken promise"
        self._promise = failure.symptom.removeprefix("not-") if failure and broken else ""
        self._failing: Inputs | None = failure.evidence.get("inputs") if failure else None
        self._words = re.findall(r"\w+", failure.facts if failure else "")
        self._count: int | None = None
        self.rebuilt = True  # and not made of an earlier result
        if self._failing is not None:
            identities = [_identity(each) for each in self._inputs()[0]]
            self.rebuilt = (failing := _identity(self._failing)) in identities
            self._count = identities.index(failing) + 1 if self.rebuilt else None

    def calls(self) -> Calls:
        own, agreements = (
            ([self._failing], []) if self._failing and not self.rebuilt else self._inputs()
        )
        earlier = [self.op.build(self.op.parse(each)) for each in self.trial.before]
        laid_out = [Call(self.op, each, self._dialect) for each in earlier + own[: self._count]]
        results = self.op.results(own[-1])
        absent = [x.name for x in results if x.optional and x.name not in self._words]
        agreements = [each for each in agreements if each.name not in absent]
        return Calls(self.trial, laid_out[: len(earlier)], laid_out[len(earlier) :], agreements)

    def _inputs(self) -> tuple[list[Inputs], list[Agreement]]:
        op, law, case = self.op, self.trial.law, self.op.parse(self.trial.case)
        caller = Rehearsal(op, self._promise, self._shapes)
        if law == REPEATED:
            caller.rehearse(_same_twice, inputs := op.build(case))
            return [inputs], caller.agreements
        if law not in (*_ONE_CALL, *_ONE_MEMORY):
            caller.rehearse(laws_of(op)[law].check, case)
            return caller.calls or [op.build(case)], caller.agreements
        last = self._failing.case if self._failing else case
        aligned = case.but(views={x: y for x, y in case.views.items() if y not in UNALIGNED})
        cases = [aligned, last] if aligned != case and law == MATCHES else [last]
        if law == SECOND_CALL:
            cases = in_succession(op, case)
        if law == GRAPH_REPLAY:  # only the values change, as they may under any plan
            cases = [case, last if last != case else case.but(seed=case.seed + 1)]
        return [op.build(each) for each in cases], []

    def _shapes(self, inputs: Inputs) -> Shapes:
        return Call(self.op, inputs, self._dialect).shapes


def located(tensor: Tensor, offsets: Tensor) -> Tensor:
    """The indices of the elements at these offsets from the tensor's first."""
    found = torch.zeros(len(offsets), tensor.dim(), dtype=torch.int64)
    for axis in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        if tensor.shape[axis] > 1:
            found[:, axis], offsets = offsets // tensor.stride(axis), offsets % tensor.stride(axis)
    return found


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _identity(inputs: Inputs) -> tuple[Case, str]:
    return inputs.case, digest(inputs)


def _same_twice(caller: Caller, inputs: Inputs) -> None:
    one, other = (caller.op.defined(inputs, caller.call(inputs)) for _ in range(2))
    caller.agree("deterministic", other, one)


def _ignoring_errors(lines: list[str]) -> list[str]:
    opening = "with contextlib.suppress(SystemExit):  # it only leaves its traces in the kernel"
    return [opening, *_indented(lines)]


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]
