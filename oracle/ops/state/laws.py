"""A sequence's results depend on its own tokens and state alone, however the work is arranged.

Each call is judged from the pool that it is given, so errors do not pile up. Equal bits are traits.
"""

from __future__ import annotations

import functools
from itertools import pairwise
from random import Random
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.expectations import Outputs
from oracle.core.op import Law
from oracle.core.sizes import edgy
from oracle.ops.state import batch
from oracle.ops.state.batch import S
from oracle.ops.state.drawing import CHUNKS
from oracle.reference.state import Run
from oracle.spec.case import Tensors

if TYPE_CHECKING:
    from oracle.ops.state.op import StateOp

_CHUNKED = "chunked against whole"


def of(op: StateOp[S]) -> list[Law]:
    listed = [
        ("batch_invariant", "alone against batched", alone_against_batched, 3),
        ("page_invariant", "slots moved", slots_moved, 3),
    ]
    if op.kernel.names("num_accepted"):
        listed.append(("chunk_invariant", "draft then accept", draft_then_accept, 7))
    elif op.kernel.names("query_start"):
        listed.append(("chunk_invariant", _CHUNKED, chunked_against_whole, 7))
    laws = [op.measuring(x, name, functools.partial(law, op), n) for x, name, law, n in listed]
    rounds = not op.sliding and "float32" not in op.axes()["state_dtype"]  # so no bits can agree
    return [x._replace(trait=None) if rounds and x.name == _CHUNKED else x for x in laws]


def slots_moved(op: StateOp[S], caller: Caller, case: S) -> None:
    """The same states in other slots give the same results."""
    inputs = op.build(case)
    moved = case.but(slot_seed=(case.slot_seed or 0) + 1, spare_slots=case.spare_slots + 1)
    elsewhere = batch.assemble(moved, batch.values_in(inputs))
    here, there = (op.defined(each, caller.call(each)) for each in (inputs, elsewhere))
    caller.agree("page_invariant", there, here)


def alone_against_batched(op: StateOp[S], caller: Caller, case: S) -> None:
    """The shortest and the longest sequence each give alone what they give in the batch."""
    inputs = op.build(case)
    together, runs = caller.call(inputs), sorted(batch.runs(inputs), key=_length)
    for run in runs[:1] + runs[1:][-1:] if case.num_seqs > 1 else ():
        alone = _part(inputs, run, 0, _length(run))
        if not op.refusal(alone.case):
            got = _results(alone, caller.call(alone))
            _agree(caller, "batch_invariant", got, _results(inputs, together, run))


def chunked_against_whole(op: StateOp[S], caller: Caller, case: S) -> None:
    """A sequence is cut anywhere, and perhaps ends in decodes. The kernel's own state goes on."""
    inputs = op.build(case)
    run = max(batch.runs(inputs), key=_length, default=None)
    whole = _part(inputs, run, 0, _length(run)) if run and _length(run) > 1 else None
    if not run or not whole or op.refusal(whole.case):
        caller.call(inputs)
        return
    (out, last), state, rng = _results(whole, caller.call(whole)), None, Random(case.seed)
    cuts = {edgy(rng, len(out) - 1, 1, CHUNKS), *range(len(out))[len(out) - rng.randrange(3) :]}
    # A state that is rounded at each cut cannot be the one that was carried in float32.
    exact = op.sliding or case.dtype_of("state") == torch.float32
    for first, end in pairwise(sorted({0, *cuts, len(out)})):
        part = _part(inputs, run, first, end, state)
        if op.refusal(part.case):
            return
        rows, stored = _results(part, caller.call(part))
        state = _kernels_own(case, end, stored)
        if exact:
            expected = [out[first:end], last] if end == len(out) else [out[first:end]]
            _agree(caller, "chunk_invariant", [rows, stored], expected)


def draft_then_accept(op: StateOp[S], caller: Caller, case: S) -> None:
    """Drafts of which some are accepted leave the state that those tokens alone would leave."""
    inputs = op.build(case)
    outputs, run = caller.call(inputs), max(batch.runs(inputs), key=_length, default=None)
    caller.call(_going_on(inputs, outputs, case.seed))
    if not run or _length(run) < 2:
        return
    count = 1 + case.seed % (_length(run) - 1)
    parts = [_part(inputs, run, 0, end) for end in (count, _length(run))]
    if not any(op.refusal(part.case) for part in parts):
        accepted, (out, *states) = (_results(part, caller.call(part)) for part in parts)
        _agree(caller, "chunk_invariant", accepted, [out[:count], *states])


def _going_on(inputs: Tensors[S], outputs: Outputs, seed: int) -> Tensors[S]:
    """The same rows again, on the pool that the kernel left, with some of its drafts accepted."""
    case, pool = inputs.case, inputs.tensors["state"].clone()
    pool[list(batch.written(batch.runs(inputs)))] = _kernels_own(case, 0, outputs["state"])
    accepted = tuple(1 + (seed + index) % max(n, 1) for index, n in enumerate(case.query_lens))
    changes = {
        "state": pool,
        "num_accepted": torch.tensor(accepted, dtype=torch.int32),
        "has_state": torch.ones(case.num_seqs, dtype=torch.bool),
    }
    return Tensors(case.but(accepted=accepted, fresh=()), inputs.tensors | changes)


@functools.lru_cache(maxsize=1)
def _states_seen(case: str) -> dict[int, Tensor]:
    return {}


def _kernels_own(case: S, step: int, state: Tensor) -> Tensor:
    """A failure's script is written by rehearsing the law on made-up float64 results.

    It then goes on from the state that the kernel stored at this step when it failed.
    """
    seen = _states_seen(repr(case))
    if state.dtype != torch.float64:
        seen[step] = state
    return seen.get(step, torch.zeros_like(state, dtype=case.dtype_of("state")))


def _length(run: Run) -> int:
    return run.rows.stop - run.rows.start


def _part(
    inputs: Tensors[S], run: Run, first: int, end: int, state: Tensor | None = None
) -> Tensors[S]:
    """Some tokens of one sequence as a batch, from `state` or from where the sequence starts."""
    case = inputs.case.keep([run.sequence]).but(query_lens=(end - first,), stale_rows=0)
    start = batch.start_of(inputs, run) if state is None else state
    values = {x: y for x, y in inputs.tensors.items() if x in case.definition.signature.tensors}
    values |= {x: values[x][run.rows][first:end] for x in case.definition.rows if x in values}
    case = case if state is None else case.but(fresh=())
    return batch.assemble(case, values | {"state": start[None]})


def _results(inputs: Tensors[S], outputs: Outputs, run: Run | None = None) -> list[Tensor]:
    """A sequence's rows of `out`, and then its stored states. By default, the first sequence's."""
    run = run or batch.runs(inputs)[0]
    return [outputs["out"][run.rows], *batch.states_of(inputs, outputs, run)]


def _agree(caller: Caller, trait: str, got: list[Tensor], expected: list[Tensor]) -> None:
    for index, (one, other) in enumerate(zip(got, expected, strict=False)):
        name = "state" if index else "out"
        caller.agree(trait, {name: one}, {name: other})
