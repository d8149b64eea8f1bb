"""Builds, packs and judges the calls of an op with a state, one sequence at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.compare import Score
from oracle.core.expectations import Exact, Expectation, Expectations, Outputs, Within
from oracle.core.formats import FORMATS, bits
from oracle.core.memory import Memory
from oracle.core.op import Explanation, Law, Result
from oracle.core.violation import Violation
from oracle.declare import dtype_name
from oracle.ops.state import adopting, batch, explain, laws
from oracle.ops.state.batch import S
from oracle.ops.state.case import PADDING
from oracle.ops.state.running import LONGEST_CHUNK
from oracle.ops.state.shrinking import StateShrinking
from oracle.spec.case import Tensors
from oracle.spec.reference import call

if TYPE_CHECKING:
    from oracle.spec.definition import Piece


class StateOp(StateShrinking[S]):
    """Of the pool, the result `state` holds the slots that the call writes, by sequence."""

    def build(self, case: S) -> Tensors[S]:
        return batch.assemble(case, batch.values_of(case, self.scalars(case)))

    def pack(self, inputs: Tensors[S], memory: Memory) -> Mapping[str, object]:
        case, tensors, padding_slot = inputs.case, inputs.tensors, self.options.padding_slot
        slots = tensors["state_slots"]
        slots = torch.where(slots == PADDING, padding_slot or 0, slots + case.first_slot)
        return {
            **self.scalars(case),
            **dict.fromkeys(self.signature.tensors),
            **tensors,
            "state": self._pool(inputs, memory),
            "state_slots": slots,
            "draft_slots": slots.view(case.num_seqs, -1).expand(-1, max(case.drafts, 1)),
            "padding_slot": padding_slot,
        }

    def _pool(self, inputs: Tensors[S], memory: Memory) -> Tensor:
        case, logical = inputs.case, inputs.tensors["state"]
        inner = logical.shape[1:][:: -1 if case.transposed else 1]
        shape = case.first_slot + len(logical), *inner
        pool = memory.empty("state", shape, logical.dtype, sparse=case.sparse_pool)
        pool = memory.tensors["state"] = pool.mT if case.transposed else pool
        if not case.sparse_pool:
            pool[: case.first_slot] = 0
        bits(pool)[case.first_slot :] = bits(logical).to(pool.device)
        slots = torch.tensor(list(batch.written(batch.runs(inputs))), dtype=torch.long)
        memory.label("state", pool, ("slot",))
        memory.writable("state", pool, (slots + case.first_slot).to(pool.device))
        if "scratch_null_slot" in self.waived:
            memory.writable("null slot", pool, 0)
        return pool

    def results(self, inputs: Tensors[S]) -> Sequence[Result]:
        case, pool, out = inputs.case, inputs.tensors["state"], self.signature.results["out"]
        return [
            Result("out", out.at(case.sizes), out.dtype(case.dtype), axes=out.dims),
            Result("state", (case.first_slot + len(pool), *pool.shape[1:]), pool.dtype),
        ]

    def expectations(self, inputs: Tensors[S], formula: Piece | None = None) -> Expectations:
        """`formula` stands in for the reference. Each sequence starts from the pool as given."""
        case, runs, bound = inputs.case, batch.runs(inputs), self.definition.derived_bound
        assert bound
        slots, result = batch.written(runs), self.results(inputs)[0]
        out = torch.zeros(result.shape, dtype=torch.float64)
        state = inputs.tensors["state"][list(slots)].double()
        out_bounds, state_bounds = torch.zeros_like(out), torch.zeros_like(state)
        named, exact_state = self._named(inputs), True
        rows = {x: y for x in self.definition.rows if isinstance(y := named[x], Tensor)}
        for run in runs:
            first = run.rows.start
            earlier = {x: y[max(first - LONGEST_CHUNK + 1, 0) : first] for x, y in rows.items()}
            named |= {"state": batch.start_of(inputs, run).double(), "earlier": earlier}
            for count, place in run.stores.items():
                part, place = slice(first, first + count), batch.in_result(place, slots)
                named |= {name: x[part] for name, x in rows.items()} | {"tokens": count}
                out[part], state[place] = exact = call(formula or self.definition.reference, named)
                out_bound, state_bound = call(bound, named | {"exact": exact})
                out_bounds[part] = 0 if out_bound is None else out_bound
                if state_bound is not None:
                    state_bounds[place], exact_state = state_bound, False
        kept = case.dtype_of("state")
        stored: Expectation = Exact(state.to(kept))
        if not exact_state:
            stored = Within(state, _rounded(state, state_bounds, kept), secondary=True)
        out_bounds = _rounded(out, out_bounds, result.dtype)
        return {"out": Within(out, out_bounds, batch.judged_rows(case)), "state": stored}

    def _named(self, inputs: Tensors[S]) -> dict[str, object]:
        case, names = inputs.case, self.signature.tensors.keys() - {"state"}
        tensors = {name: inputs.tensors[name].double() for name in names & inputs.tensors.keys()}
        more = {"case": case, "precision": self.precision(case.dtype)}
        return {**self.scalars(case), **dict.fromkeys(names), **tensors, **more}

    def judge(self, inputs: Tensors[S], outputs: Outputs) -> Score:
        try:
            return super().judge(inputs, outputs)
        except Violation as violation:
            violation.facts += f" {explain.whereabouts(inputs, violation)}"
            raise

    def defined(self, inputs: Tensors[S], outputs: Outputs) -> Outputs:
        """Only the stored states count: the rest of a sliding slot is as the pool was filled."""
        runs, state = batch.runs(inputs), outputs["state"]
        if runs and self.sliding and inputs.case.drafts:
            slots = batch.written(runs)
            places = (batch.in_result(x, slots) for run in runs for x in run.stores.values())
            state = torch.stack([state[place] for place in places])
        return {"out": outputs["out"][batch.judged_rows(inputs.case)], "state": state}

    def laws(self) -> Sequence[Law]:
        return laws.of(self)

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return explain.explain(self, violation, caller)

    def case_for(self, case: S, tensors: Mapping[str, Tensor]) -> S:
        """The case of a caller's own tensors, with any fields that the op adds."""
        return case

    def from_arguments(
        self, arguments: Mapping[str, object], returned: object
    ) -> tuple[Tensors[S], Outputs]:
        """`returned` has `out` and the pool after the call, and `arguments` the pool before it."""
        inputs, slots = adopting.inputs_of(self, arguments)
        return inputs, adopting.outputs_of(self, inputs, slots, arguments, returned)


def _rounded(values: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    """The bounds, with the rounding of a result to its dtype."""
    unit, tiny, _ = FORMATS[dtype_name(dtype)]
    bounds = bounds.nan_to_num_(torch.inf, torch.inf).mul_(1 + unit)
    return bounds.add_(values.abs(), alpha=unit).add_(2 * tiny)
