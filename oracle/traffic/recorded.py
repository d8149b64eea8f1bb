"""Finds the form of an op whose cases can take their values from a capture."""

from __future__ import annotations

import dataclasses
import functools
import importlib

from oracle.core import registry
from oracle.core.op import Op
from oracle.core.recorded.op import RECORDERS, Recorded
from oracle.core.syntax import PACKAGE
from oracle.declare import Kernel, UsageError
from oracle.spec.op import DefinedOp
from oracle.spec.recorded import RecordedDefinition

for _path in PACKAGE.glob("ops/**/recorded.py"):
    importlib.import_module(".".join(_path.relative_to(PACKAGE.parent).with_suffix("").parts))


@functools.cache
def find(op: type[Op]) -> type[Recorded]:
    """The op under its recorder. A defined op needs none of its own."""
    recorder = RECORDERS.get(op.name, RecordedDefinition if issubclass(op, DefinedOp) else None)
    if not recorder:
        why = op.lacks.get("capture", "it has no recorder")
        raise UsageError(f"calls of {op.name} cannot be captured: {why}")
    bases = recorder.excerpt_type, op.case_type
    case = dataclasses.make_dataclass(bases[1].__name__, [], bases=bases, frozen=True, kw_only=True)
    return type(op.__name__, (recorder, op), {"case_type": case})


def bind(kernel: Kernel, device: str = "cpu") -> Recorded:
    return find(registry.type_of(kernel))(kernel, device)
