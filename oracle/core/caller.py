"""Calls a kernel on logical inputs: packs them, calls, checks the memory, judges."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, Protocol

import torch
from torch import Tensor

from oracle.core.buffer import Buffer
from oracle.core.case import Case
from oracle.core.compare import Score, same_bits
from oracle.core.formats import bits, torch_dtype
from oracle.core.memory import Memory
from oracle.core.mirror import memory_on
from oracle.core.op import AnyWidth, Op, Outputs, Result
from oracle.core.sizes import counted
from oracle.core.violation import Violation
from oracle.declare import dtype_name

REPEAT_SECONDS = 3.0


class Runner(Protocol):
    """The kernel's framework and device."""

    device: torch.device
    kept: dict[str, Buffer]

    def send(self, tensor: Tensor) -> Any:
        """A tensor as the kernel takes it."""

    def receive(self, returned: Any) -> Any:
        """What the kernel returned, with its arrays as torch tensors."""

    def guard(self, case: Case, memory: Memory) -> AbstractContextManager[None]:
        """Surrounds the kernel's code: waits for the device, and makes errors `Violation`s."""


class Caller:
    """What a law is handed. It keeps the score, and the traits that were measured."""

    def __init__(self, op: Op, runner: Runner, repeats: int = 1) -> None:
        self.op = op
        self.runner = runner
        self.repeats = repeats
        self.score = Score()
        self.traits: dict[str, bool] = {}
        self.measures: dict[str, float] = {}

    def call(self, inputs: Any) -> Outputs:
        """The kernel's outputs, which are right: otherwise this raises `Violation`."""
        return Launch(self, inputs).run()

    def agree(self, trait: str, got: Outputs, expected: Outputs) -> None:
        """Measure a trait that holds if the results of two calls have the same bits."""
        with self.trait(trait):
            for name in got.keys() & expected.keys():
                same_bits(name, got[name], expected[name])

    @contextlib.contextmanager
    def trait(self, name: str) -> Iterator[None]:
        """Measure a trait. A violation inside breaks a law only if the trait is promised."""
        try:
            yield
        except Violation as violation:
            self.traits[name] = False
            if name in self.op.options.promises:
                facts = f"The kernel promises {name}. {violation.facts}"
                raise Violation(
                    "broken promise", facts, symptom=f"not-{name}", trace=violation.trace
                ) from None
        else:
            self.traits.setdefault(name, True)


class Launch:
    """One call's arguments in guarded memory. It can be made again and again."""

    def __init__(self, caller: Caller, inputs: Any, memory: Memory | None = None) -> None:
        self.caller = caller
        self.inputs = inputs
        self.memory = memory or memory_on(caller.runner.device, caller.runner.kept)
        self.results = caller.op.results(inputs)
        self.values = packed_arguments(caller.op, inputs, self.memory)
        self.planned: Any = None  # what a kernel that plans first returned
        self._accepted: Outputs | None = None

    def run(self) -> Outputs:
        """Call and judge; as often as the caller says, when a rare failure is being pinned down."""
        deadline = time.monotonic() + REPEAT_SECONDS
        for _ in range(self.caller.repeats):
            self.planned = None
            outputs = self.again()
            if time.monotonic() > deadline:
                break
        return outputs

    def again(self) -> Outputs:
        """Call and judge once, without planning anew."""
        return self.judge(self.unjudged())

    def unjudged(self) -> Outputs:
        """Call once and check the memory, but leave the values to the caller."""
        with self._evidence():
            with self.guard():
                returned = self.fire()
            return self.collect(returned)

    def guard(self) -> AbstractContextManager[None]:
        return self.caller.runner.guard(self.inputs.case, self.memory)

    def fire(self) -> Any:
        """Start the kernel. This belongs inside `guard`."""
        runner = self.caller.runner
        # A JAX plan may have donated its arguments in the last call.
        if self.planned is None or self.caller.op.options.framework == "jax":
            returned = self.caller.op.kernel.function(
                **hand_over(self.caller.op, self.values, self.memory, runner.send)
            )
            if not callable(returned):
                return runner.receive(returned)
            self.planned = returned
        return runner.receive(self.planned())

    def collect(self, returned: Any) -> Outputs:
        """Every result on the CPU, whether it was returned or written in place."""
        outputs = {}
        for name, tensor in match_results(returned, self.results, self.memory.tensors).items():
            if name in self.memory.tensors:
                self._take_in_place(name, tensor)
            else:
                outputs[name] = tensor.to("cpu", copy=True)
        return outputs | self.memory.harvest()

    def judge(self, outputs: Outputs) -> Outputs:
        if self._accepted is None or differing(outputs, self._accepted):
            with self._evidence(outputs=outputs):
                self.caller.score |= self.caller.op.judge(self.inputs, outputs)
            self._accepted = outputs
        return outputs

    def _take_in_place(self, name: str, tensor: Tensor) -> None:
        """Treat a new tensor that stands for an argument as if it had been written there."""
        own = self.memory.tensors[name]
        if tensor.data_ptr() == own.data_ptr() and tensor.stride() == own.stride():
            return
        new = bits(tensor).to(own.device, copy=True)
        if self.memory.changed(name) and not torch.equal(new, bits(own)):
            facts = f"The kernel returned a new {name}, and left other values in its argument."
            raise Violation("stray write", facts, buffer=name)
        bits(own).copy_(new)

    @contextlib.contextmanager
    def _evidence(self, **more: Any) -> Iterator[None]:
        try:
            yield
        except Violation as violation:
            violation.evidence |= {"inputs": self.inputs, **more}
            raise


def packed_arguments(op: Op, inputs: Any, memory: Memory) -> dict[str, Any]:
    """The arguments that the kernel names, with every tensor in `memory`."""
    memory.begin(inputs.case.views, inputs.case.leftover_byte)
    offered = op.pack(inputs, memory)
    results = {result.name: result for result in op.results(inputs)}
    values: dict[str, Any] = {}
    for name in op.kernel.wants:
        if name in memory.tensors:
            values[name] = memory.tensors[name]
        elif name != "scratch":
            if name in offered:
                values[name] = _placed(name, offered[name], memory)
            else:
                values[name] = memory.result(name, results[name].shape, results[name].dtype)
            if name in results:
                memory.writable(name, values[name])
    memory.seal()
    return {name: _handed(value, memory) for name, value in values.items()}


def hand_over(
    op: Op, values: Mapping[str, Any], memory: Memory, send: Callable[[Tensor], Any]
) -> dict[str, Any]:
    """Packed values as the kernel's keyword arguments, in its framework."""
    sent: dict[int, Any] = {}

    def convert(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        # One tensor under two names is one object, unless the kernel could donate one of them.
        if id(value) not in sent or op.options.framework == "jax":
            sent[id(value)] = send(value)
        return sent[id(value)]

    def scratch(name: str, shape: Any, dtype: Any, zeroed: bool = False) -> Any:
        sizes = [int(size) for size in shape] if isinstance(shape, Sequence) else [int(shape)]
        return send(memory.scratch(name, sizes, torch_dtype(dtype_name(dtype)), zeroed))

    arguments = {
        name: list(map(convert, value)) if isinstance(value, list) else convert(value)
        for name, value in values.items()
    }
    return arguments | ({"scratch": scratch} if op.kernel.names("scratch") else {})


def _placed(name: str, offered: Any, memory: Memory) -> Any:
    value = offered() if callable(offered) else offered
    if isinstance(value, list):
        return [_placed(f"{name}[{index}]", each, memory) for index, each in enumerate(value)]
    return memory.put(name, value) if isinstance(value, Tensor) else value


def _handed(value: Any, memory: Memory) -> Any:
    if isinstance(value, list):
        return [_handed(each, memory) for each in value]
    return memory.handed(value) if isinstance(value, Tensor) else value


def flattened(returned: Any) -> list[Any]:
    """A kernel's results as one list, however it nested them."""
    if isinstance(returned, tuple | list):
        return [item for each in returned for item in flattened(each)]
    return [returned]


def match_results(
    returned: Any, results: Sequence[Result], in_place: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Name what a kernel returned, and check its count, shapes and dtypes."""
    items = flattened(returned)
    if len(items) > len(results):
        names = ", ".join(result.name for result in results)
        raise _bad_result(f"{counted(len(items), 'value')}; it should return no more than {names}")
    found = {}
    for result, item in zip(results, items + [None] * len(results), strict=False):
        if item is not None:
            found[result.name] = _checked(item, result)
        elif result.name not in in_place and not result.optional:
            raise _bad_result(f"no {result.name}, and takes no `{result.name}` to fill")
    return found


def _checked(item: Any, result: Result) -> Tensor:
    if result.dtype == torch.int64:
        item = _as_index(item, result)
    if not isinstance(item, Tensor):
        raise _bad_result(
            f"a {type(item).__name__} for {result.name}, not an array of its framework"
        )
    if isinstance(result.shape, AnyWidth) and item.shape[:-1] == result.shape[:-1]:
        item = _to_width(item, result.shape[-1])
    if item.shape != result.shape:
        shapes = f"{list(item.shape)}; it should be {list(result.shape)}"
        raise _bad_result(f"{result.name} with shape {shapes}", "wrong-shape")
    if item.dtype != result.dtype:
        dtypes = f"{dtype_name(item.dtype)}; it should be {dtype_name(result.dtype)}"
        raise _bad_result(f"{result.name} with dtype {dtypes}", "wrong-dtype")
    if item.is_meta or item.layout != torch.strided:
        raise _bad_result(f"{result.name} as a tensor without ordinary memory")
    return item.detach()


def _to_width(item: Tensor, width: int) -> Tensor:
    """Columns that are missing count as NaN."""
    missing = width - item.shape[-1]
    if missing <= 0 or not item.is_floating_point():
        return item[..., :width]
    return torch.nn.functional.pad(item, (0, missing), value=torch.nan)


def _as_index(item: Any, result: Result) -> Any:
    """An index or a count may come in any integer type."""
    if isinstance(item, Tensor):
        return item if item.is_floating_point() or item.dtype == torch.bool else item.long()
    if not isinstance(item, Integral) or isinstance(item, bool):
        return item
    if abs(int(item)) >= 2**63:
        raise _bad_result(f"a {result.name} that does not fit in 64 bits")
    return torch.tensor(int(item))


def _bad_result(what: str, symptom: str = "wrong-results") -> Violation:
    return Violation("bad result", f"The kernel returned {what}.", symptom=symptom)


def differing(a: Outputs, b: Outputs) -> list[str]:
    """The results that are not the same bit for bit."""
    both = [name for name in a if name in b]
    return [name for name in both if not torch.equal(bits(a[name]), bits(b[name]))]
