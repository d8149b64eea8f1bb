"""Reads outside a tensor, which on hardware show only by the guard zone's poison in a result."""

from __future__ import annotations

from collections.abc import Callable

from oracle.core.buffer import SparseBuffer
from oracle.core.caller import Caller
from oracle.core.explain.diagnosis import Diagnosis
from oracle.core.memory import Memory
from oracle.core.op import Explanation

_TRIES = 4  # so that a race does not pass for a read


def overread(diagnosis: Diagnosis) -> Explanation | None:
    """The call is right when guard zones hold zeros, and wrong when only one keeps its poison."""
    if not diagnosis.first or not (zones := _zeroed_if_right(diagnosis, lambda _: True)):
        return None

    def spoils(zone: str) -> bool:
        return not any(_zeroed_if_right(diagnosis, lambda x: x != zone) for _ in range(_TRIES))

    if not (read := next(filter(spoils, zones), None)):
        return None
    detail = "It is right when zeros lie there, as if what it loads were masked by a factor of 0."
    return Explanation("out-of-bounds-read", f"The kernel reads {read}.", (detail,))


def _zeroed_if_right(diagnosis: Diagnosis, chosen: Callable[[str], bool]) -> list[str]:
    """Call with zeros in the chosen zones. If the call is right, those zones in words."""
    if not diagnosis.caller:
        return []
    memory = _ZeroedGuards(diagnosis.caller, chosen)
    call = diagnosis.call(diagnosis.inputs, memory=memory)
    return memory.zeroed if call and not call.wrong else []


class _ZeroedGuards(Memory):
    def __init__(self, caller: Caller, chosen: Callable[[str], bool]) -> None:
        super().__init__(caller.runner.device, caller.runner.kept)
        self.chosen = chosen
        self.zeroed: list[str] = []

    def seal(self) -> None:
        for name, buffer in self.buffers.items():
            zones = {
                f"past the end of {name}": buffer.bytes[buffer.end :],
                f"before the start of {name}": buffer.bytes[: buffer.start],
            }
            for words in () if isinstance(buffer, SparseBuffer) else filter(self.chosen, zones):
                zones[words].zero_()
                self.zeroed.append(words)
        super().seal()
