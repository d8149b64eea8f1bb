"""Calls the kernel on a case whose rows may lie past element 2^31, or off a 16-byte boundary."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from oracle.core.buffer import FAR
from oracle.core.caller import Caller, Launch, match_results
from oracle.core.case import Case
from oracle.core.formats import bits
from oracle.core.views import UNALIGNED
from oracle.core.violation import Violation
from oracle.declare import Unsupported, UsageError

STRIDED_OUTPUTS = "strided_outputs"
_PIECE = 2**28  # elements that are compared at once


def call(caller: Caller, case: Case) -> None:
    """Call the kernel on any case, and judge it."""
    aligned = {name: view for name, view in case.views.items() if view not in UNALIGNED}
    if aligned != case.views:  # a launch that is cached by shape would be the aligned one
        caller.call(caller.op.build(case.but(views=aligned)))
    if case.repeated_past:
        _call_repeated(caller, caller.op.build(case))
    else:
        caller.call(caller.op.build(_as_far_as_taken(caller, case) if case.far_rows else case))


def _as_far_as_taken(caller: Caller, case: Case) -> Case:
    """Outputs and scratch are promised to be contiguous. A kernel that heeds their strides all the
    same, as a call with ordinary gaps shows, must heed long ones too."""
    contiguous = [name for name, x in caller.op.activations(case).items() if x.contiguous]
    names = [name for name in (*contiguous, "scratch") if case.views.get(name) in FAR]
    if not names:
        return case
    near = {name: view for name, view in case.views.items() if view not in FAR}
    caller.traits[STRIDED_OUTPUTS] = False
    with contextlib.suppress(Violation, Unsupported, UsageError):
        gapped = case.but(views=near | dict.fromkeys(names, "fused"))
        Caller(caller.op, caller.runner).call(caller.op.build(gapped))
        caller.traits[STRIDED_OUTPUTS] = True
        return case
    return case.but(views={name: x for name, x in case.views.items() if name not in names})


def _call_repeated(caller: Caller, inputs: Any) -> None:
    """Judge the first copy of the rows, the last, and the first whose results have other bits."""
    op, launch = caller.op, Launch(caller, inputs)
    axes, copies = op.row_axes(inputs.case), op.copies(inputs.case)
    tensors = {name: x for name, x in launch.values.items() if isinstance(x, Tensor)}
    whole = {name: _repeat(x, axes[name], copies) for name, x in tensors.items() if name in axes}
    launch.values |= {**whole, **op.repeated_metadata(launch.values, copies)}
    with launch.guard():
        returned = launch.fire()
    results = [
        each._replace(shape=_longer(each.shape, axes.get(each.name, 0), copies))
        for each in launch.results
    ]
    found = {each.name: whole[each.name] for each in results if each.name in whole}
    found |= match_results(returned, results, whole)
    split = {name: _copies(x, axes.get(name, 0), copies) for name, x in found.items()}
    for copy in sorted({0, _first_unlike(split), copies - 1}):
        try:
            launch.judge({name: each[copy].cpu().contiguous() for name, each in split.items()})
        except Violation as violation:
            facts = f"{violation.facts} That is in copy {copy + 1:,} of {copies:,} of the rows."
            raise Violation(violation.kind, facts, symptom=violation.symptom) from None


def _longer(shape: tuple[int, ...], axis: int, copies: int) -> tuple[int, ...]:
    return *shape[:axis], copies * shape[axis], *shape[axis + 1 :]


def _repeat(tensor: Tensor, axis: int, copies: int) -> Tensor:
    return bits(tensor).repeat(_longer((1,) * tensor.dim(), axis, copies)).view(tensor.dtype)


def _copies(tensor: Tensor, axis: int, copies: int) -> Tensor:
    """A view with a first axis that counts the copies."""
    return tensor.unflatten(axis, (copies, -1)).movedim(axis, 0)


def _first_unlike(results: Mapping[str, Tensor]) -> int:
    """The first copy whose results differ from those of copy 0, or else 0."""
    unlike = []
    for each in map(bits, results.values()):
        pieces = each.split(max(_PIECE // max(each[0].numel(), 1), 1))
        unlike.append(torch.cat([(piece != each[0]).flatten(1).any(1) for piece in pieces]))
    return int(torch.stack(unlike).any(0).int().argmax())
