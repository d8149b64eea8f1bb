"""In a worker: lays out and judges cases of a gigabyte on the device, by the op's own code."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from oracle.core.caller import Launch
from oracle.core.case import Case
from oracle.core.compare import Score
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Op, Outputs
from oracle.core.workloads import work_of
from oracle.ops.state.op import StateOp
from oracle.spec.case import DefinedCase
from oracle.spec.op import DefinedOp
from oracle.tools.bench import repeating

T = TypeVar("T")


class Unpoisoned(Memory):
    """Poisons a scratch buffer only when it is new, so that the poison is not timed."""

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype, zeroed: bool) -> Tensor:
        known = self.tensors.get(f"scratch {name!r}")
        if known is not None and (known.shape, known.dtype) == (tuple(shape), dtype):
            return known
        return super().scratch(name, shape, dtype, zeroed)


def fitted(op: Op, case: Case) -> Case:
    """The case with the values that the kernel has built in, for what it cannot be told."""
    if (work := work_of(op.name)) and work.fitted:
        return work.fitted(op, case)
    if isinstance(op, DefinedOp) and isinstance(case, DefinedCase):
        return case.having(**{name: op.usual(name) for name in case.scalars})
    fixed = {"k_scale": 1.0, "v_scale": 1.0, "eps": op.options.eps}
    unnamed = (fixed.keys() & vars(case).keys()) - set(op.named_features())
    return case.but(**{name: fixed[name] for name in unnamed})


def inputs(op: Op, case: Case, store: Path, device: torch.device) -> object:
    """The class of a defined op's case exists only at run time, so its inputs are not stored."""
    work = work_of(op.name)
    if isinstance(op, DefinedOp) and isinstance(case, DefinedCase):
        return op.build(case) if work and work.lay_out else repeating.build(op, case)
    made = _built(op, case, store)
    if work and work.staged and device.type == "cuda":
        return work.staged(made, functools.partial(_on, device, moved={}))
    return made


def _built(op: Op, case: Case, store: Path) -> object:
    """A case's inputs take seconds to build, so the first worker leaves them for the others."""
    path = store / hashlib.sha256(f"{op.name} {op.options.layout} {case}".encode()).hexdigest()
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            built, draft = op.build(case), path.with_suffix(".draft")
            with contextlib.suppress(OSError, RuntimeError):  # the disk may be full
                torch.save(built, draft)
                draft.rename(path)
            draft.unlink(missing_ok=True)
            return built
    return torch.load(path, weights_only=False)


def judge(launch: Launch, outputs: Outputs) -> Score:
    op, device = launch.caller.op, launch.memory.device
    if isinstance(op, DefinedOp) and isinstance(launch.inputs, repeating.Repeated):
        return repeating.judged(op, launch.inputs, outputs)
    # A user's reference may keep to the CPU. There a recurrence's would take minutes.
    if device.type != "cuda" or (isinstance(op, DefinedOp) and not isinstance(op, StateOp)):
        return op.judge(launch.inputs, outputs)
    given, returned = _on(device, [launch.inputs, dict(outputs)], {})
    with device:
        return op.judge(cast(Any, given), returned)


def poison(launch: Launch, returned: Sequence[object]) -> list[Tensor]:
    """Spoil the results that a call allocated itself, and return them as integers."""
    ours = {tensor.untyped_storage().data_ptr() for tensor in launch.memory.tensors.values()}
    tensors = [each for each in returned if isinstance(each, Tensor)]
    return [bits(t).fill_(-1) for t in tensors if t.untyped_storage().data_ptr() not in ours]


def _on(device: torch.device, thing: T, moved: dict[int, Tensor]) -> T:
    """The same structure with its tensors on the device. What was one tensor stays one."""
    return cast(T, _moved(device, thing, moved))


def _moved(device: torch.device, thing: object, moved: dict[int, Tensor]) -> object:
    if isinstance(thing, Tensor):
        if id(thing) not in moved:
            moved[id(thing)] = thing.to(device)
        return moved[id(thing)]
    if isinstance(thing, dict):
        return {name: _on(device, each, moved) for name, each in thing.items()}
    if isinstance(thing, list):
        return [_on(device, each, moved) for each in thing]
    if hasattr(thing, "_asdict"):
        return type(thing)(**_on(device, thing._asdict(), moved))
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type | Case):
        return dataclasses.replace(thing, **_on(device, vars(thing), moved))
    return thing
