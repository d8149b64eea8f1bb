"""The calls that a trial makes, as a script's data and the lines that run them."""

from __future__ import annotations

import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.buffer import POISON, SparseBuffer
from oracle.core.caller import Caller, packed_arguments
from oracle.core.case import Case, digest
from oracle.core.compare import shares
from oracle.core.expectations import Interval
from oracle.core.formats import bits, limits
from oracle.core.laws import follower, laws_of
from oracle.core.memory import Memory, Region
from oracle.core.op import AnyWidth, Op
from oracle.core.picks import Picks
from oracle.core.results import MATCHES, REPEATED, SANITIZERS, SECOND_CALL, Trial
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.engine.worker.script import literals
from oracle.engine.worker.script.literals import array, block
from oracle.engine.worker.script.rehearsal import Agreement, Inputs, Rehearsal, Shapes, shapes_of
from oracle.runtimes.compiled import WHOLE_LAW

_MORE_REPEATS = 3  # a script tries a rare failure this many times as often as the search did
_SAME_INPUTS = 21
_COMMON_LAWS = (
    MATCHES,
    SECOND_CALL,
    REPEATED,
    *SANITIZERS,
    WHOLE_LAW,
    "stream order",
    "graph replay",
)


class Calls:
    """`data` defines each call, and `lines` are the body of the script's `test(caller)`."""

    def __init__(self, op: Op, trial: Trial, violation: Violation | None) -> None:
        self.op = op
        self.data: list[str] = []
        self.lines: list[str] = []
        self._evidence = violation.evidence if violation else {}
        self._promise = violation.symptom.removeprefix("not-") if violation else ""
        self._failing = _identity(self._evidence["inputs"]) if "inputs" in self._evidence else None
        for earlier in trial.before:
            self.lines.append(f"caller.earlier({self._define(op.build(op.parse(earlier)), False)})")
        lines = self._law(trial.law, op.parse(trial.case))
        if trial.repeats > 1:  # the first call again, where it is, and then the rest
            first, rest = lines[0], [lines[0].replace("fresh", "in_the_same_memory"), *lines[1:]]
            loop = f"for _ in range({_MORE_REPEATS * trial.repeats}):"
            lines = [first, loop, *(f"    {line}" for line in rest)]
        self.lines += lines

    def _law(self, law: str, case: Case) -> list[str]:
        op = self.op
        if law not in _COMMON_LAWS:
            return self._rehearsed(laws_of(op)[law].check, case)
        inputs = op.build(case)
        first = self._define(inputs)
        lines = [f"caller.fresh({first})"]
        if law == SECOND_CALL:
            lines.append(f"caller.in_the_same_memory({self._define(op.build(follower(op, case)))})")
        elif law == REPEATED:
            lines += [f"for _ in range({_SAME_INPUTS}):", f"    caller.with_the_same_plan({first})"]
            caller = Rehearsal(op, self._promise, self._shapes)
            caller.rehearse(_same_twice, inputs)
            lines += [f"    {_agree(each, 2)}" for each in caller.agreements]
        elif law == "stream order":
            lines.append(f"behind_other_work(caller, {first})")
        elif law == "graph replay":  # only the values change, as they may under any plan
            second = self._evidence.get("inputs") or op.build(case.but(seed=case.seed + 1))
            lines.append(f"as_a_graph(caller, {self._define(second)})")
        return lines

    def _rehearsed(self, law: Callable[[Caller, Case], None], case: Case) -> list[str]:
        """An op's own law, up to the call that failed."""
        caller = Rehearsal(self.op, self._promise, self._shapes)
        caller.rehearse(law, case)
        calls, identities = caller.calls, [_identity(each) for each in caller.calls]
        if self._failing in identities:
            calls = calls[: identities.index(self._failing) + 1]
        elif self._failing:  # its inputs came from an earlier result
            calls = [self._evidence["inputs"]]
        lines = [f"caller.fresh({self._define(each)})" for each in calls or [self.op.build(case)]]
        return lines + [_agree(each, len(calls)) for each in caller.agreements]

    def _packed(self, inputs: Inputs) -> tuple[dict[str, object], Memory]:
        memory = Memory(torch.device("cpu"), {})
        return packed_arguments(self.op, inputs, memory), memory

    def _shapes(self, inputs: Inputs) -> Shapes:
        return shapes_of(self.op, inputs, self._packed(inputs)[1])

    def _define(self, inputs: Inputs, judged: bool = True) -> str:
        """Add a call to the data, and give its name."""
        values, memory = self._packed(inputs)
        results = {
            name: repr((dtype_name(dtype), _shape(shape), *["optional"] * optional))
            for name, shape, dtype, optional, _ in self.op.results(inputs)
        }
        fields = {**_arguments(self.op, values, memory), "results": results}
        fields["writes"] = {name: _region(each, memory) for name, each in memory.regions.items()}
        fields["heap"] = {} if memory.poison == POISON else {"poison": hex(memory.poison)}
        fields["heap"] |= {} if memory.leftover == POISON else {"scratch": hex(memory.leftover)}
        own = {name: x.poison for name, x in memory.buffers.items() if x.poison != POISON}
        fields["heap"] |= {f"around {name}": hex(poison) for name, poison in own.items()}
        if judged:
            fields["expected"] = self._expected(inputs, memory)
            fields["watch"] = self._watch(memory)
        name = f"CALL_{len(self.data) + 1}"
        body = _mapping(
            {key: _mapping(items) for key, items in fields.items() if items or key == "arguments"}
        )
        self.data.append(f"# {self.op.describe(inputs.case)}\n{name} = {body}")
        return name

    def _expected(self, inputs: Inputs, memory: Memory) -> dict[str, str]:
        shapes, expectations = shapes_of(self.op, inputs, memory), self.op.expectations(inputs)
        picks = {name: each for name, each in expectations.items() if isinstance(each, Picks)}
        if picks.keys() == expectations.keys():
            return {
                name: block("Picks(", [array(each.example), array(each.grades)], ")")
                for name, each in picks.items()
            }
        exact = {
            name: interval.reshaped(shapes[name][0])
            for name, each in expectations.items()
            if name in shapes and (interval := each.interval(shapes[name][1]))
        }
        short = {
            name: each
            if each.bounds is None
            else Interval(*literals.tidy(each.values, each.bounds))
            for name, each in exact.items()
        }
        wrong = self._evidence.get("outputs", {}) if _identity(inputs) == self._failing else {}
        for chosen in (short, exact):  # a failure by a hair needs every digit
            if not wrong or any(_rejects(x, wrong[n]) for n, x in chosen.items() if n in wrong):
                return {name: _expectation(each, shapes[name][1]) for name, each in chosen.items()}
        result = self._evidence.get("result", "")
        name = result if result in wrong else next(iter(wrong))
        written = {name: _expectation(each, shapes[name][1]) for name, each in short.items()}
        return written | {name: f"AnythingBut({array(wrong[name])})"}

    def _watch(self, memory: Memory) -> dict[str, str]:
        """Where a huge pool is compared: around the stray write."""
        name, offset = self._evidence.get("buffer", ""), self._evidence.get("offset")
        if offset is None or not isinstance(memory.buffers.get(name), SparseBuffer):
            return {}
        return {name: repr((offset, offset + 4096))}


def _shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A last axis that may have any size is written as negative."""
    return (*shape[:-1], -shape[-1]) if isinstance(shape, AnyWidth) else tuple(shape)


def _identity(inputs: Inputs) -> tuple[Case, str]:
    return inputs.case, digest(inputs)


def _same_twice(caller: Caller, inputs: Inputs) -> None:
    one, other = (caller.op.defined(inputs, caller.call(inputs)) for _ in range(2))
    caller.agree("deterministic", other, one)


def _agree(agreement: Agreement, calls: int) -> str:
    sides = [repr((call - calls, ranges)) for call, ranges in agreement.sides]
    return f"agree(caller, {agreement.name!r}, {', '.join(sides)})"


def _arguments(op: Op, values: dict[str, object], memory: Memory) -> dict[str, dict[str, str]]:
    """A tensor that is passed under a second name is an alias."""
    owners = {name: _owner(x, memory) for name, x in values.items() if isinstance(x, Tensor)}
    aliases = {name: repr(own) for name, own in owners.items() if name != own and own in values}
    arguments = {
        name: "scratch" if name == "scratch" else _argument(values[name], memory)
        for name in op.kernel.wants
        if name not in aliases
    }
    return {"arguments": arguments, "aliases": aliases}


def _argument(value: object, memory: Memory) -> str:
    if isinstance(value, list):
        return block("[", [_argument(each, memory) for each in value], "]")
    if not isinstance(value, Tensor):
        return literals.value(value)
    buffer = memory.buffers[_owner(value, memory)]
    if not isinstance(buffer, SparseBuffer):
        return array(value)
    starts = (buffer.written() * mmap.PAGESIZE - buffer.start) // value.itemsize
    return array(value, [(x, x + mmap.PAGESIZE // value.itemsize) for x in starts.tolist()])


def _owner(view: Tensor, memory: Memory) -> str:
    """The buffer that a tensor lies in."""
    address = view.untyped_storage().data_ptr()
    return next(name for name, x in memory.buffers.items() if x.bytes.data_ptr() == address)


def _region(region: Region, memory: Memory) -> str:
    """(argument, index), and the view's shape, strides and offset if it is not the argument."""
    view, name = region.view, _owner(region.view, memory)
    own = memory.tensors[name]
    layout = tuple(view.shape), view.stride(), view.storage_offset() - own.storage_offset()
    same = layout == (tuple(own.shape), own.stride(), 0)
    return literals.value((name, region.index, *(() if same else layout)))


def _rejects(interval: Interval, got: Tensor) -> bool:
    values, bounds = interval
    if bounds is None:
        return not torch.equal(bits(got), bits(values))
    return bool(((shares(got, values, bounds) > 1) & bounds.isfinite()).any())


def _expectation(expectation: Interval, dtype: torch.dtype) -> str:
    values, bounds = expectation  # either may be expanded, and so have strides of 0
    if bounds is None:
        return f"Exactly({array(values.contiguous())})"
    words = [f"values={array(values.contiguous())}", f"bounds={array(bounds.contiguous())}"]
    if ((values.abs() + bounds).nan_to_num(0, 0) > limits(dtype)[1]).any():
        words.append(f"largest={limits(dtype)[1]}")
    return block("Within(", words, ")")


def _mapping(items: dict[str, str]) -> str:
    return block("{", [f"{key!r}: {text}" for key, text in items.items()], "}")
