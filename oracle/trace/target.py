"""A Trace file as a module with one kernel."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import torch

from oracle.core.violation import Violation
from oracle.declare import UsageError
from oracle.spec.reference import blamed_on_author
from oracle.trace import defined, files, ours, programs
from oracle.trace.files import Argument, Definition, Solution
from oracle.trace.mappings import Mapped
from oracle.trace.programs import Reference

_OUR_LINE = re.compile(rf" \({re.escape(str(Path(__file__).parent))}[^()]*\)")
_SAME_OP_CASES = 16
_OWN_OP_CASES = 3


def load(path: Path) -> ModuleType:
    found = files.read(path)
    if isinstance(found, Solution) and found.language not in ("python", "triton"):
        built = "only Python and Triton solutions are built"
        raise UsageError(f"its language is {found.language}, and {built}, {files.NOT_RUN}")
    definition = files.definition_of(found, path) if isinstance(found, Solution) else found
    reference, mapped = mapping(definition)
    assumes = mapped.options["assumes"]
    if isinstance(found, Solution):
        program = programs.of_solution(found, reference)
        if found.language == "python":
            assumes = [*assumes, "small_pool"]  # torch code converts a whole pool, as references do
    else:
        program = programs.of_flashinfer(reference.definition)
    module = ModuleType(name := files.identifier(found.name))
    setattr(module, name, mapped.kernel(program, assumes=assumes))
    return module


def mapping(definition: Definition) -> tuple[Reference, Mapped]:
    """The op that the definition's reference is a right kernel of: one of ours, or its own."""
    needs = Reference(definition).needs
    inputs = {name: _typed(name, each, needs(name)) for name, each in definition.inputs.items()}
    reference = Reference(replace(definition, inputs=inputs))
    try:
        return reference, _chosen(reference)
    except UsageError as error:
        reason = _OUR_LINE.sub("", str(error))
        raise UsageError(f"the definition {definition.name} cannot be checked: {reason}") from None


def _typed(name: str, argument: Argument, needed: bool) -> Argument:
    """FlashInfer records no dtype for what a call was not given, as a wrapper's planned tables."""
    if argument.dtype != "unknown" or not (argument.optional and needed):
        return argument
    indices = re.search("indptr|indices|_ids|lens?$", name)
    return argument._replace(dtype="int32" if indices else "float32")


def _chosen(reference: Reference) -> Mapped:
    """Every worker asks this, so the answer is kept for as long as none of its grounds change."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    grounds = programs.digest(reference.definition, code, torch.__version__)
    memo = programs.folder() / f"{grounds}.txt"
    candidates = list(ours.candidates(reference))
    with contextlib.suppress(OSError, ValueError):
        index = int(memo.read_text())
        return candidates[index] if index < len(candidates) else defined.as_own_op(reference)
    agreeing = (i for i, each in enumerate(candidates) if _agrees(each, reference))
    index = next(agreeing, len(candidates))
    mapped = candidates[index] if index < len(candidates) else _own_op(reference)
    with contextlib.suppress(OSError):
        memo.write_text(str(index))
    return mapped


def _agrees(mapped: Mapped, reference: Reference) -> bool:
    try:
        mapped.try_out(reference.as_solution, _SAME_OP_CASES)
    except Exception:
        return False
    return True


def _own_op(reference: Reference) -> Mapped:
    """Its reference must pass as a solution, or else a right one could be accused."""
    mapped = defined.as_own_op(reference)
    try:
        with blamed_on_author("its reference, in the stated dtypes"):
            mapped.try_out(reference.as_solution, _OWN_OP_CASES)
    except Violation as violation:
        differs = "its reference gives other results in the stated dtypes than in float64"
        raise UsageError(f"{differs}. {violation.facts}") from None
    return mapped
