"""Reads a caller's own call of an op with a state, for `oracle.verify` and `oracle.capture`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from oracle.core.caller import flattened, match_results
from oracle.core.case import require
from oracle.core.expectations import Outputs
from oracle.core.formats import bits
from oracle.core.op import Result
from oracle.core.recorded.arrays import Array, gathered
from oracle.core.violation import Violation
from oracle.declare import UsageError, dtype_name
from oracle.ops.state import batch
from oracle.ops.state.batch import S
from oracle.ops.state.case import PADDING
from oracle.reference.state import runs
from oracle.spec import adopting
from oracle.spec.case import Tensors

if TYPE_CHECKING:
    from oracle.ops.state.op import StateOp

Arguments = Mapping[str, object]
_COMPARED_AT_ONCE = 2**26  # elements of the pool


def inputs_of(
    op: StateOp[S], arguments: Arguments, pool: Array | None = None
) -> tuple[Tensors[S], Tensor]:
    """The inputs, whose pool has only the slots in use, and the caller's numbers for those.

    `pool` is the array to read them from, if that is not the argument `state`.
    """
    shape = op.given(arguments, "state", 1 + len(op.signature.tensors["state"].dims)).shape
    case, values = _values(op, arguments)
    indices, padding_slot = _indices(op, arguments), _padding_slot(op, arguments)
    slots, accepted = indices["state_slots"], indices.get("num_accepted")
    tokens, seqs = len(values[op.definition.rows[0]]), len(slots)
    batch_of = indices.get("query_start"), indices.get("has_state"), padding_slot, accepted
    try:
        list(runs(tokens, shape, slots, *batch_of, case.window))
    except ValueError as error:
        hint = ". If that marks padding, pass padding_slot=" if "got -1" in str(error) else ""
        raise UsageError(f"{error}{hint}") from None
    starts = indices.get("query_start", torch.arange(seqs + 1, dtype=torch.int32))
    has_state = indices.get("has_state", torch.ones(seqs)).bool()
    firsts = slots.view(seqs, -1)[:, 0].tolist() if seqs else []
    real = torch.tensor([slot != padding_slot for slot in firsts], dtype=torch.bool)
    drafts = shape[-1] - case.window + 1 if case.window else slots.shape[-1]
    case = case.but(
        query_lens=tuple(starts.diff().tolist()),
        stale_rows=tokens - int(starts[-1]),
        fresh=tuple((~has_state).nonzero()[:, 0].tolist()),
        padding=tuple((~real).nonzero()[:, 0].tolist()),
        drafts=0 if accepted is None else drafts,
        accepted=() if accepted is None else tuple(accepted.clamp(1, drafts).tolist()),
        state_dtype=dtype_name(op.given(arguments, "state").dtype),
        null_slot=True,
    )
    case.validate()
    complaint = f"a slot of state has the shape {list(shape[1:])}, not {list(case.slot_shape)}"
    require(shape[1:] == case.slot_shape, complaint)
    used, own = slots[real].long().unique(), torch.full_like(slots, PADDING)
    own[real] = torch.searchsorted(used, slots[real].long()).int()
    state = gathered(op.given(arguments, "state") if pool is None else pool, 0, used)
    indices |= {"state_slots": own, "query_start": starts, "has_state": has_state}
    return Tensors(case, {**values, **indices, "state": state}), used


def _values(op: StateOp[S], arguments: Arguments) -> tuple[S, dict[str, Tensor]]:
    """The case of one sequence with these sizes and scalars, and every tensor but the pool."""
    shapes = op.signature.tensors
    named = [x for x, shape in shapes.items() if x in arguments or not shape.optional]
    values = {x: op.given(arguments, x, len(shapes[x].dims)) for x in named if x != "state"}
    dtype = dtype_name(next(iter(values.values())).dtype)
    sizes = {dim: n for x in values for dim, n in zip(shapes[x].dims, values[x].shape, strict=True)}
    # Only shapes and dtypes are read here. Gates come in float32 or in the dtype.
    blanks = {"state": torch.empty((), dtype=shapes["state"].dtype(dtype))}
    blanks["state"] = blanks["state"].expand(shapes["state"].at(sizes))
    for name, x in values.items():
        gate = (shapes[name].dtype_name or x.dim() < 3) and dtype_name(x.dtype) in (
            dtype,
            "float32",
        )
        kind = shapes[name].dtype(dtype) if gate else x.dtype
        blanks[name] = torch.empty((), dtype=kind).expand(x.shape)
    case = adopting.inputs_of(op, {**arguments, **blanks}).case
    return op.case_for(cast(S, case), values), {name: x.cpu() for name, x in values.items()}


def _indices(op: StateOp[S], arguments: Arguments) -> dict[str, Tensor]:
    """`draft_slots` goes by the name `state_slots`."""
    drafts, both = "num_accepted" in arguments, {"draft_slots", "state_slots"} <= arguments.keys()
    require(drafts or "draft_slots" not in arguments, "draft_slots comes with num_accepted")
    require(op.sliding or not both, "pass draft_slots or state_slots, and not both")
    if drafts and not (op.sliding and "state_slots" in arguments):
        slots = op.given(arguments, "draft_slots", 2)
        slots = slots[:, 0] if op.sliding else slots
    else:
        slots = op.given(arguments, "state_slots", 1)
    named = [name for name in ("query_start", "has_state", "num_accepted") if name in arguments]
    found = {"state_slots": slots} | {name: op.given(arguments, name, 1) for name in named}
    for name, x in found.items():
        require(not x.is_floating_point(), f"{name} is {dtype_name(x.dtype)}; it holds integers")
    return {name: x.cpu().int().contiguous() for name, x in found.items()}


def _padding_slot(op: StateOp[S], arguments: Arguments) -> int | None:
    slot = arguments.get("padding_slot", op.options.padding_slot)
    require(slot in (None, -1, 0), f"padding_slot is -1 or 0, not {slot!r}")
    return cast(int | None, slot)


def outputs_of(
    op: StateOp[S], inputs: Tensors[S], used: Tensor, arguments: Arguments, returned: object
) -> Outputs:
    """Of the pool, the slots that the call writes. The others must be as they were."""
    before = op.given(arguments, "state")
    require(
        len(flattened(returned)) == 2, "pass (out, state) as the result: the pool is judged too"
    )
    results = op.results(inputs)[0], Result("state", tuple(before.shape), before.dtype)
    out, after = match_results(returned, results, {}).values()
    require(after.data_ptr() != before.data_ptr(), "pass a clone of state from before the call")
    written = used[list(batch.written(batch.runs(inputs)))]
    step = max(_COMPARED_AT_ONCE // inputs.case.slot_elements, 1)
    parts = zip(bits(before).split(step), bits(after).split(step), strict=True)
    changed = torch.cat([(x != y.to(x.device)).flatten(1).any(1).cpu() for x, y in parts])
    changed[written] = False
    if "scratch_null_slot" in cast(str, arguments.get("assumes", op.waived)):
        changed[0] = False
    for slot in changed.nonzero()[:1, 0].tolist():
        facts = f"The kernel wrote to slot {slot:,} of state, which it must leave alone."
        raise Violation("stray write", facts, buffer="state")
    return {"out": out.cpu(), "state": gathered(after, 0, written)}
