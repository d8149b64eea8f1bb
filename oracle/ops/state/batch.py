"""The inputs of an op with a state: a batch's values, a small pool, and the indices into both.

The pool holds the case's slots from `first_slot` on, and `state_slots` counts from there.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from oracle.core.expectations import Outputs
from oracle.core.paged.pool import garbage
from oracle.core.stream import Stream
from oracle.ops.state.case import PADDING, StateCase
from oracle.reference import state as reference
from oracle.reference.state import Place, Run
from oracle.spec.case import Tensors
from oracle.spec.reference import Named, call
from oracle.spec.values import stored

S = TypeVar("S", bound=StateCase)


def values_of(case: StateCase, scalars: Named) -> dict[str, Tensor]:
    """The case's tensors in their dtypes, with the state that each sequence starts from."""
    definition, shapes = case.definition, case.definition.signature.tensors
    present = [name for name, shape in shapes.items() if not shape.optional or name in case.given]
    found: dict[str, Tensor] = {}
    for piece in (definition.probes.get(case.probe), definition.ordinary_values):
        if piece and not found.keys() >= set(present):
            random = Stream(case.seed, piece.__name__)
            more = {"case": case, "seqs": case.num_seqs, "random": random}
            found = call(piece, {**scalars, **more}) | found
    usual = case.but(other_dtypes={})  # so that either dtype holds the values
    return {x: stored(stored(found[x], usual.dtype_of(x)), case.dtype_of(x)) for x in present}


def assemble(case: S, values: Mapping[str, Tensor]) -> Tensors[S]:
    """Put each sequence's state where it starts from, and fill the rest of the pool."""
    has_state = torch.ones(case.num_seqs, dtype=torch.bool)
    has_state[list(case.fresh)] = False
    indices = {
        "state_slots": case.slots(),
        "query_start": torch.tensor(case.query_start, dtype=torch.int32),
        "has_state": has_state,
    }
    if case.drafts:
        indices["num_accepted"] = torch.tensor(case.accepted, dtype=torch.int32)
    states = values["state"]
    inputs = Tensors(case, {**values, **indices, "state": _filled(case, states)})
    for run in runs(inputs):
        if run.start:
            inputs.tensors["state"][run.start] = states[run.sequence]
    return inputs


def values_in(inputs: Tensors[S]) -> dict[str, Tensor]:
    """The reverse of `assemble`."""
    case, pool = inputs.case, inputs.tensors["state"]
    states = pool.new_zeros(case.num_seqs, *case.state_shape)
    for run in runs(inputs):
        states[run.sequence] = start_of(inputs, run)
    names = case.definition.signature.tensors
    return {name: x for name, x in inputs.tensors.items() if name in names} | {"state": states}


def _filled(case: StateCase, states: Tensor) -> Tensor:
    shape = case.num_slots, *case.slot_shape
    if case.unused != "stale":
        fill = 0 if case.unused == "zero" else garbage(case.unused, states.dtype).item()
        return states.new_full(shape, fill)
    # Small whole numbers, which an exact probe could have left. Slots overlap in one random run.
    run = Stream(case.seed, "stale").integers(9, case.slot_elements + case.num_slots) - 4
    slots = run.to(states.dtype).unfold(0, case.slot_elements, 1)[1:]
    return slots.clone(memory_format=torch.contiguous_format).view(shape)


def runs(inputs: Tensors[S]) -> list[Run]:
    tensors = inputs.tensors
    found = reference.runs(
        inputs.case.sizes["tokens"],
        tensors["state"].shape,
        tensors["state_slots"],
        tensors["query_start"],
        tensors["has_state"],
        PADDING,
        tensors.get("num_accepted"),
        inputs.case.window,
    )
    return list(found)


def judged_rows(case: StateCase) -> Tensor:
    """bool [tokens]: false for padding, and past the last sequence."""
    real = torch.ones(case.num_seqs + 1, dtype=torch.bool)
    real[[*case.padding, -1]] = False
    return real.repeat_interleave(torch.tensor([*case.query_lens, case.stale_rows]))


def written(batch: list[Run]) -> dict[int, int]:
    """The slots that a call writes, each with its index in the result `state`."""
    slots = dict.fromkeys(place[0] for run in batch for place in run.stores.values())
    return {slot: index for index, slot in enumerate(slots)}


def in_result(place: Place, slots: Mapping[int, int]) -> Place:
    return slots[place[0]], *place[1:]


def start_of(inputs: Tensors[S], run: Run) -> Tensor:
    pool = inputs.tensors["state"]
    return pool[run.start] if run.start else pool.new_zeros(inputs.case.state_shape)


def states_of(inputs: Tensors[S], outputs: Outputs, run: Run) -> list[Tensor]:
    """What the kernel stored for one sequence."""
    slots = written(runs(inputs))
    return [outputs["state"][in_result(place, slots)] for place in run.stores.values()]
