"""The `Op` that follows from a definition: it builds, packs and judges by the signature alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.expectations import Exact, Expectation, Expectations, Outputs, Satisfies, Within
from oracle.core.formats import bits, limits
from oracle.core.memory import Memory
from oracle.core.op import Explanation, Law, Result
from oracle.core.paged.pool import garbage
from oracle.core.violation import Violation
from oracle.declare import Kernel, UsageError
from oracle.spec import adopting, explain, laws, roles, values
from oracle.spec.case import D, DefinedCase, Tensors, case_type
from oracle.spec.cost import Steps
from oracle.spec.following import Following, StayingInTorch, Watching
from oracle.spec.reference import (
    Named,
    Overflow,
    as_returned,
    blamed_on_author,
    by_name,
    call,
    checked_results,
    located,
    raised_at,
    widened,
)
from oracle.spec.shrinking import Shrinking
from oracle.spec.spread import Spread, Verdicts, WithinSpread

if TYPE_CHECKING:
    from oracle.spec.definition import Definition, Piece

_UNWRITTEN = 0xFE  # in each byte of an integer result, where the usual poison would be a valid -1


class Evaluation(NamedTuple):
    """The exact run of a reference. If a value overflowed, `overflow` says where."""

    results: dict[str, Tensor]
    steps: Steps
    decisions: Sequence[Tensor]
    overflow: str | None = None


class DefinedOp(Shrinking[D]):
    """`Definition.extend` takes a subclass, which may have a `case_base` with further fields."""

    case_base: ClassVar[type[DefinedCase]] = DefinedCase

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        self._verdicts = Verdicts()
        # Drawing a case builds and evaluates it, and running it would do both again.
        self._built: Tensors[D] | None = None
        self._last: tuple[Tensors[D], Evaluation] | None = None

    def __copy__(self) -> Self:
        """A copy gets other options, for which the last evaluation does not hold."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _built=None, _last=None)
        return other

    @classmethod
    @functools.cache
    def of(cls, definition: Definition) -> type[DefinedOp]:
        signature = definition.signature
        fields = {
            "name": definition.name,
            "definition": definition,
            "signature": signature,
            "case_type": case_type(definition, cls.case_base),
            "arguments": tuple(dict.fromkeys([*signature.parameters, *signature.results])),
            "hints": ("dtype", *signature.size_names),
            "features": tuple(signature.features),
            "retypable": roles.retypable(signature),
            "weight_names": cls.weight_names or roles.weights(signature),
            "written": (*cls.written, *signature.results),
            "repeatable": roles.batch_axis(signature) is not None,
        }
        return type(cls.__name__, (cls,), fields)

    @property
    def judge_name(self) -> str:  # type: ignore[override]
        definition, results = self.definition, self.signature.results
        kinds = ["predicate"] if definition.predicates else []
        if results.keys() - definition.predicates.keys():
            floats = any(shape.floating for shape in self.signature.tensors.values())
            kind = "spread of the reference" if floats else "exact"
            kinds.append("derived bound" if definition.derived_bound else kind)
        return " and ".join(kinds)

    def validate(self) -> None:
        super().validate()
        evaluation = self.evaluate(self.build(self._small_case()))
        require(
            evaluation.overflow is None,
            f"the reference {self.name} overflows on standard normal values{evaluation.overflow}."
            " Scale them in a `prepare` of the op, and mask with -inf",
        )

    # Inputs.

    def scalars(self, case: D) -> dict[str, object]:
        usual = {name: self.usual(name) for name in self.signature.scalars}
        return {**case.sizes, **usual, **case.scalars}

    def named(self, inputs: Tensors[D]) -> dict[str, Any]:
        """All that a reference or a piece may name, with fresh copies of the tensors."""
        tensors = {name: widened(inputs.tensors.get(name)) for name in self.signature.tensors}
        return {"case": inputs.case, **self.scalars(inputs.case), **tensors}

    def build(self, case: D) -> Tensors[D]:
        if not self._built or self._built.case != case:
            self._built = Tensors(case, values.build(case, self.scalars(case)))
        return self._built

    def pack(self, inputs: Tensors[D], memory: Memory) -> Mapping[str, Any]:
        case, tensors = inputs.case, inputs.tensors
        offered = {**self.scalars(case), **dict.fromkeys(self.signature.tensors), **tensors}
        for name, pool in self.signature.pools.items():
            offered[pool.indexed_by] = tensors[pool.indexed_by] + case.first_slot
            offered[name] = self._place_pool(name, inputs, memory)
            slots = self.signature.tensors[name].dims[0]
            offered[slots] = case.sizes[slots] + case.first_slot
        if not any(shape.floating for shape in self.signature.results.values()):
            memory.poison = _UNWRITTEN
        return offered

    def _place_pool(self, name: str, inputs: Tensors[D], memory: Memory) -> Tensor:
        case, logical = inputs.case, inputs.tensors[name]
        used = self.used_slots(name, inputs)
        filled = garbage(case.unused, logical.dtype).expand(logical.shape).clone()
        bits(filled)[used] = bits(logical)[used]
        shape = (case.first_slot + len(logical), *logical.shape[1:])
        pool = memory.empty(name, shape, logical.dtype, sparse=case.sparse_pool)
        bits(pool)[case.first_slot :] = bits(filled).to(pool.device)
        memory.label(name, pool, ("slot",))
        if name in self.signature.results:
            memory.writable(name, pool, (used + case.first_slot).to(pool.device))
        return pool

    def used_slots(self, pool: str, inputs: Tensors[D]) -> Tensor:
        return inputs.tensors[self.signature.pools[pool].indexed_by].flatten().long()

    def results(self, inputs: Tensors[D]) -> Sequence[Result]:
        case, found = inputs.case, []
        for name, shape in self.signature.results.items():
            dims = shape.at(case.sizes)
            dims = (dims[0] + case.first_slot, *dims[1:]) if name in self.signature.pools else dims
            dtype = case.kept_in(name, shape.dtype_name or "auto")
            found.append(Result(name, dims, dtype, shape.optional, shape.dims))
        return found

    # Judging.

    def _run(self, formula: Piece, inputs: Tensors[D], named: Named, mode: Following) -> Outputs:
        """Of a pool, the slots in use."""
        with blamed_on_author(f"the reference {formula.__name__}, with {inputs.case.sizes}"):
            with mode:
                returned = call(formula, named)
            found = checked_results(self.signature, formula, returned, inputs.case.sizes)
        for name in found.keys() & self.signature.pools.keys():
            found[name] = found[name][self.used_slots(name, inputs)]
        return found

    def evaluate(self, inputs: Tensors[D], formula: Piece | None = None) -> Evaluation:
        """The exact results of the reference, or of another formula."""
        if not formula and self._last and self._last[0] is inputs:
            return self._last[1]
        named, case = self.named(inputs), inputs.case
        judged = "spread" in self.judge_name
        largest_sum = self.drawn_precision(case.dtype).sums.largest
        watch = Watching(named, largest_sum, judged)
        try:
            with StayingInTorch() if judged else contextlib.nullcontext():
                results = dict(
                    self._run(formula or self.definition.reference, inputs, named, watch)
                )
            # Building an input and judging a result each cost as much as a few steps.
            ends = [3 * each.numel() for each in (*inputs.tensors.values(), *results.values())]
            steps = [*ends, *watch.elements]
            found = Evaluation(results, steps, watch.decisions, self._too_large(case, results))
        except Overflow as overflow:
            found = Evaluation({}, [], [], raised_at(overflow))
        self._last = self._last if formula else (inputs, found)
        return found

    def _too_large(self, case: D, results: Outputs) -> str | None:
        """Where the reference is, if one of its finite results does not fit its dtype."""
        for name, exact in results.items():
            dtype = self.signature.results[name].dtype(case.dtype)
            if dtype.is_floating_point and exact.numel() and not self.definition.derived_bound:
                peak = float(exact.nan_to_num(0, 0, 0).abs_().max())
                if peak > limits(dtype)[1]:
                    return located(self.definition.reference, last=True)
        return None

    def steps(self, case: D) -> Steps | None:
        evaluation = self.evaluate(self.build(case))
        return evaluation.steps if evaluation.overflow is None else None

    def expectations(self, inputs: Tensors[D], formula: Piece | None = None) -> Expectations:
        """`formula` stands in for the reference. Where a value overflows, nothing is expected."""
        exact, _, decisions, overflow = self.evaluate(inputs, formula)
        if overflow is not None:
            return {}
        case, definition = inputs.case, self.definition
        precision, formula = self.precision(case.dtype), formula or definition.reference
        spread = Spread(
            lambda mode: self._run(formula, inputs, self.named(inputs), mode),
            exact,
            decisions,
            precision,
        )
        bounds = self._bounds(inputs, exact) if definition.derived_bound else None
        found: dict[str, Expectation] = {}
        for name, shape in self.signature.results.items():
            if name in definition.predicates:
                found[name] = self._predicate(name, inputs, exact)
            elif bounds is None and "spread" in self.judge_name:
                found[name] = WithinSpread(spread, name, self._verdicts)
            elif bounds and isinstance(bounds[name], Expectation):
                found[name] = bounds[name]
            elif bounds is None or bounds[name] is None or not shape.floating:
                found[name] = Exact(exact[name].to(case.kept_in(name, shape.dtype_name or "auto")))
            else:
                bound = torch.as_tensor(bounds[name]).double().expand(exact[name].shape)
                judged = None if not exact[name].isnan().any() else ~exact[name].isnan()
                found[name] = Within(exact[name], bound, judged)
        return found

    def _bounds(self, inputs: Tensors[D], exact: Outputs) -> dict[str, Any]:
        bound = self.definition.derived_bound
        assert bound
        extras = {"exact": as_returned(self.signature, exact)}
        extras["precision"] = self.precision(inputs.case.dtype)
        with blamed_on_author(f"the bound {bound.__name__}"):
            found = by_name(self.signature, call(bound, self.named(inputs) | extras))
            return {
                name: each.expand(exact[name].shape) if isinstance(each, Tensor) else each
                for name, each in found.items()
            }

    def _predicate(self, name: str, inputs: Tensors[D], exact: Outputs) -> Satisfies:
        predicate = self.definition.predicates[name]

        def holds(outputs: Outputs) -> Tensor | bool:
            got = {each: widened(tensor) for each, tensor in outputs.items()}
            extras = {
                x: as_returned(self.signature, y) for x, y in (("got", got), ("exact", exact))
            }
            try:
                return call(predicate, self.named(inputs) | extras)
            except Exception:
                # On the reference's own results it is the author's fault. Otherwise the kernel's
                # result is so wrong that the predicate cannot read it, as with an index of -1.
                with blamed_on_author(f"the predicate {predicate.__name__}"):
                    call(predicate, self.named(inputs) | extras | {"got": extras["exact"]})
                return False

        def checked(outputs: Outputs) -> Tensor | bool:
            verdict = holds(outputs)
            if not torch.as_tensor(verdict).all() and not torch.as_tensor(holds(exact)).all():
                where = located(predicate, last=True)
                raise UsageError(f"{predicate.__name__} rejects the reference's own result{where}")
            return verdict

        return Satisfies(checked, predicate.__name__, exact[name])

    def defined(self, inputs: Tensors[D], outputs: Outputs) -> Outputs:
        return {name: outputs[name] for name in self.signature.results if name in outputs}

    def laws(self) -> Sequence[Law]:
        return laws.of(self)

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return explain.explain(self, violation, caller)

    # A caller's own call.

    def adopted(self, arguments: Mapping[str, object]) -> Mapping[str, object]:
        """The arguments as the signature has them, with any size that only their values tell."""
        return arguments

    def waivers_needed(self, inputs: Tensors[D]) -> set[str]:
        """The hazards, by their waivers, and the features that a recorded call may have.

        Only those count that its case does not show.
        """
        return self.definition.hazards.keys() - self.waived

    def from_arguments(
        self, arguments: Mapping[str, Any], returned: Any
    ) -> tuple[Tensors[D], Outputs]:
        inputs = adopting.inputs_of(self, arguments)
        return inputs, adopting.outputs_of(self, inputs, arguments, returned)
