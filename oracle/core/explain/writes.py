"""Writes that should not have happened, and writes that did not: to results or to scratch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oracle.core.caller import Launch
from oracle.core.explain.diagnosis import Call, Diagnosis, complaint
from oracle.core.explain.words import extent
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Explanation

_MARK = 0x5A  # in every byte: a finite number that no result is likely to be
_ALLOCATORS = ("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros")


def stray_write(diagnosis: Diagnosis) -> Explanation | None:
    """What kind of place was written. The violation's own facts give the element."""
    evidence = diagnosis.violation.evidence
    if diagnosis.violation.kind != "stray write" or "offset" not in evidence:
        return None
    name = evidence["buffer"]
    if evidence["index"] is None:
        return Explanation("stray-write-outside", f"A write lands outside {name}.")
    if name in (result.name for result in diagnosis.op.results(diagnosis.inputs)):
        headline = f"A write lands in a part of {name} that is not this call's to write."
        return Explanation("stray-write", headline)
    return Explanation("stray-write-input", f"The kernel overwrites its input {name}.")


def unwritten(diagnosis: Diagnosis) -> Explanation | None:
    """Every wrong element holds what it held before the call, whatever that was."""
    if not diagnosis.first or not (launch := diagnosis.launch(diagnosis.inputs)):
        return None
    name, wrong = (diagnosis.violation.evidence[key] for key in ("result", "wrong"))
    if name not in diagnosis.first.outputs:
        return None
    before = launch.memory.harvest().get(name)
    if before is None or (bits(before) == -1).all():
        left = _still_marked(diagnosis, launch, diagnosis.first.outputs[name])
    else:  # it works in place
        del launch  # a GPU may have no room for its pools beside the next
        left = wrong if _stays_unchanged(diagnosis) else None
    if left is None:
        return None
    headline = f"{'' if left.all() else 'Part of '}{name} is not written."
    detail = f"{extent(name, left)} still holds what it held before the call."
    return Explanation("unwritten-output", headline, (detail,))


def stale_scratch(diagnosis: Diagnosis) -> Explanation | None:
    """The call is right when its scratch buffers start at 0 instead of poison."""
    if not diagnosis.first or not diagnosis.caller:
        return None
    runner = diagnosis.caller.runner
    memory = _ZeroedScratch(runner.device, runner.kept)
    launch = diagnosis.launch(diagnosis.inputs, memory)
    assert launch
    results = [result.name for result in launch.results]
    names = [
        name for name in diagnosis.first.outputs if name in launch.values and name not in results
    ]
    if not names and not diagnosis.op.kernel.names("scratch"):
        return None
    for name in names:
        bits(memory.tensors[name]).zero_()
    after = diagnosis.peek(launch) or {}
    again = {name: after[name].cpu() for name in results if name in after}
    if not again or complaint(diagnosis.op, diagnosis.inputs, {**diagnosis.first.outputs, **again}):
        return None
    detail = f"It is right when {', '.join(names) or 'its scratch buffers'} hold zeros beforehand."
    headline = "The kernel reads scratch memory that it has not written."
    return Explanation("leaked-slot-scratch", headline, (detail,))


class _ZeroedScratch(Memory):
    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype, zeroed: bool) -> Tensor:
        tensor = super().scratch(name, shape, dtype, zeroed)
        if not zeroed:
            bits(tensor).zero_()
        return tensor


def _stays_unchanged(diagnosis: Diagnosis) -> bool:
    """A turn by position 0 changes nothing either, so it is also tried at other positions."""
    case = diagnosis.case
    again = diagnosis.call(diagnosis.build(case.but(seed=case.seed + 1)))
    if not all(_unchanged(diagnosis, call) for call in (diagnosis.first, again)):
        return False
    if "max_position" not in vars(case):
        return True
    moved = case.but(order="random", max_position=max(case.max_position, 40))
    calls = (diagnosis.call(diagnosis.build(moved.but(seed=case.seed + n))) for n in (2, 3))
    return all(_unchanged(diagnosis, call) for call in calls if call and call.wrong)


def _unchanged(diagnosis: Diagnosis, call: Call | None) -> bool:
    if not call or not call.violation or not (launch := diagnosis.launch(call.inputs)):
        return False
    name, wrong = (call.violation.evidence.get(key, "") for key in ("result", "wrong"))
    before = launch.memory.harvest().get(name)
    if before is None:
        return False
    return bool((bits(before) == bits(call.outputs[name])).reshape(wrong.shape)[wrong].all())


def _still_marked(diagnosis: Diagnosis, launch: Launch, got: Tensor) -> Tensor | None:
    """A computed NaN can have poison's bits, so call again with the result marked otherwise."""
    name, wrong = (diagnosis.violation.evidence[key] for key in ("result", "wrong"))
    if wrong.shape != got.shape or not torch.isin(bits(got)[wrong], torch.tensor([0, -1])).all():
        return None
    mark = int.from_bytes(bytes([_MARK] * got.itemsize), "little")
    if name in launch.memory.tensors:
        bits(launch.memory.tensors[name]).fill_(mark)
        after = diagnosis.peek(launch)
    else:
        after = diagnosis.peek(launch, _Marking(got, mark))
    if not after or name not in after:
        return None
    again = bits(after[name]).cpu()
    marked = again == mark
    return marked if (marked | ((again == bits(got)) & ~wrong)).all() else None


class _Marking(TorchFunctionMode):
    """Marks each tensor that the kernel allocates with the size and dtype of a result."""

    def __init__(self, result: Tensor, mark: int) -> None:
        super().__init__()
        self._like = result.numel(), result.dtype
        self._mark = mark

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        made = func(*args, **(kwargs or {}))
        if (
            getattr(func, "__name__", "") in _ALLOCATORS
            and (made.numel(), made.dtype) == self._like
        ):
            bits(made).fill_(self._mark)
        return made
