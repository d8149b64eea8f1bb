"""The laws that only a GPU can break: of streams, and under the sanitizer."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oracle.core.buffer import BareBuffer
from oracle.core.caller import Caller, Launch, flattened
from oracle.core.case import Case
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.results import OTHER_STREAM
from oracle.core.violation import Violation
from oracle.runtimes import card

_LEAST_PATIENCE, _MOST_PATIENCE = 0.005, 0.02  # seconds for which a gate stays closed
_TIMES_TO_BE_SURE = 3


class Unproved(Exception):
    """The calls were right, but the law's control shows that a wrong kernel might have passed."""


def stream_order(caller: Caller, case: Case) -> None:
    """The kernel waits for the work queued before it, and the work queued after it waits too."""
    launch = Launch(caller, caller.op.build(case))
    if card.unreachable():
        launch.run()
        raise Unproved
    streams = _Streams(launch)
    if not (streams.leaves_nothing_on_the_default() | streams.waits_for_its_inputs()):
        raise Unproved


@functools.cache
def _equipment() -> tuple[card.Gate, torch.cuda.Stream]:
    return card.Gate(), torch.cuda.Stream()


class _Streams:
    """Calls on a stream of their own, while a gate holds up that one or the default one.

    The host opens the gate, so no speed matters. Each test returns whether its control held: a
    read on the wrong stream, which must get the wrong contents.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.gate, self.own = _equipment()
        self.default = torch.cuda.default_stream()
        self.given = [bits(value) for value in launch.values.values() if _is_data(value)]
        self.saved = [each.clone() for each in self.given]
        self.control = torch.zeros(1, device="cuda")
        self._on_an_idle_card()  # compiling, planning and allocating all wait for the whole card
        self.patience = min(_LEAST_PATIENCE + 4 * self._on_an_idle_card(), _MOST_PATIENCE)

    def _on_an_idle_card(self) -> float:
        """A call that is right on any stream. Returns the seconds that the host spent in it."""
        with self._call():
            started = time.monotonic()
            returned = self.launch.fire()
            seconds = time.monotonic() - started
            self._copies(returned)
            self.control.fill_(0).item()
        self.launch.judge(self.launch.collect(returned))
        return seconds

    def leaves_nothing_on_the_default(self) -> bool:
        with self._call(), self.gate.closed(self.default, self.patience):
            with torch.cuda.stream(self.default):
                self.control.fill_(1)
            returned = self.launch.fire()
            early = self._copies(returned)
            held = self.control.item() == 0
        self._must_be_final(early, returned, "the default stream" if held else "another stream")
        self.launch.judge(self.launch.collect(returned))
        return held

    def waits_for_its_inputs(self) -> bool:
        """A race is wrong only now and then, so it takes several wrong results to blame this."""
        for _ in range(_TIMES_TO_BE_SURE):
            held, returned = self._with_late_inputs()
            outputs = self.launch.collect(returned)
            with contextlib.suppress(Violation):
                self.launch.judge(outputs)
                return held
            self._on_an_idle_card()
        raise _out_of_order("The kernel starts before the work that the current stream has queued.")

    def _with_late_inputs(self) -> tuple[bool, object]:
        for tensor in self.given:
            tensor.fill_(-1)
        self.control.fill_(0)
        with self._call(), self.gate.closed(self.own, self.patience):
            self.control.fill_(1)
            for tensor, contents in zip(self.given, self.saved, strict=True):
                tensor.copy_(contents)
            returned = self.launch.fire()
            early = self._copies(returned)
            with torch.cuda.stream(self.default):  # by then, all that did not wait has had its turn
                held = self.control.item() == 0
        self._must_be_final(early, returned, "another stream")
        return held, returned

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        with self.launch.guard():
            torch.cuda.synchronize()
            with torch.cuda.stream(self.own):
                yield

    def _watched(self, returned: object) -> list[Tensor]:
        regions = [region.view for region in self.launch.memory.regions.values()]
        tensors = [x for x in (*flattened(returned), *regions) if isinstance(x, Tensor)]
        return [bits(each) for each in tensors if each.numel() < 2**26]

    def _copies(self, returned: object) -> list[Tensor]:
        return [each.clone() for each in self._watched(returned)]

    def _must_be_final(self, early: Sequence[Tensor], returned: object, where: str) -> None:
        if not all(map(torch.equal, early, self._watched(returned))):
            raise _out_of_order(
                f"The kernel leaves work on {where}: its results changed after the current"
                " stream had finished."
            )


def _out_of_order(facts: str) -> Violation:
    return Violation("wrong value", facts, symptom=OTHER_STREAM)


def _is_data(value: object) -> bool:
    """Values, as opposed to indices: reading them too early gives NaN and no wild address."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() < 2**26


def unguarded(caller: Caller, case: Case) -> None:
    """Each tensor is an allocation of its own, so that a sanitizer sees a step outside it."""
    memory = Memory(caller.runner.device, {}, kind=BareBuffer)
    Launch(caller, caller.op.build(case), memory).run()


def unpoisoned(caller: Caller, case: Case) -> None:
    """Results and scratch start unwritten, so that a sanitizer sees a read of them.

    Nothing is judged, which spares the reference.
    """
    launch = Launch(caller, caller.op.build(case), _Unwritten(caller.runner.device, {}, BareBuffer))
    with launch.guard():
        launch.fire()


class _Unwritten(Memory):
    def result(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.tensors[name] = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        return self.tensors[name]

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype, zeroed: bool) -> Tensor:
        if zeroed:
            return super().scratch(name, shape, dtype, zeroed)
        return self.result(f"scratch {name!r}", shape, dtype)

    def writable(self, name: str, view: Tensor, index: object = ...) -> None:
        """Nothing is judged, so nothing is read here."""
