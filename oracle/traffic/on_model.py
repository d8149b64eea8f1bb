"""`--model` in the process that runs it: which kernels to check, and what they covered."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from oracle.core.layers import LEFT_OUT, LayerCoverage
from oracle.core.results import KernelReport, Report
from oracle.declare import UsageError
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import Focus, FoundKernel, concerned
from oracle.models.model import Model
from oracle.models.needs import OPTIONAL, PARTS, Need, Values, goal, needs
from oracle.traffic import remote

_PART_OF = {op: part for part, ops in PARTS.items() for op in ops}


def on_model(model: Model) -> OnModel:
    needed = needs(model)
    kinds = json.loads(json.dumps({op: _kinds(needed, op) for op in _PART_OF}))
    planner = functools.partial(remote.model_plan, kinds=kinds, dtype=model.dtype)
    return OnModel(f"the model {model.name}", planner, None, model.name, needed, kinds, model.dtype)


def _kinds(needed: Sequence[Need], op: str) -> list[Values]:
    """Layers that differ in nothing that this op sees are one kind to it."""
    return list({goal(each.values): each.values for each in needed if op in each.ops}.values())


@dataclass(frozen=True)
class OnModel(Focus):
    name: str = ""
    needs: Sequence[Need] = ()
    kinds: dict[str, object] = field(default_factory=dict)  # of layer, for each op, as JSON
    dtype: str | None = None
    # What `choose` learnt: why a kernel cannot serve a goal, and why one was left out.
    obstacles: dict[tuple[str, str], str] = field(default_factory=dict, compare=False)
    left_out: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def arguments(self) -> dict[str, object]:
        """Those of its planner."""
        return {"kinds": self.kinds, "dtype": self.dtype}

    def choose(self, candidates: list[FoundKernel], spec: WorkerSpec) -> list[FoundKernel]:
        reasons = [self._unused(each.report.op) for each in candidates]
        # Attention of the wrong kind is passed over only if the right kind is there too.
        attending = [
            x for x, each in zip(reasons, candidates, strict=True) if _attends(each.report)
        ]
        kept = concerned(candidates, reasons, served=not attending or None in attending)
        for each, reason in zip(candidates, reasons, strict=True):
            if reason and not any(each is other for other in kept):
                self.left_out[_label(each.report)] = reason
            elif each.spec:
                with contextlib.suppress(UsageError):  # its search will report that
                    self._ask(each)
        return kept

    def _unused(self, op: str | None) -> str | None:
        """Why the model has no use for this op, if it has none."""
        if op not in _PART_OF or any(op in each.ops for each in self.needs):
            return None
        alike = [each for each in self.needs if each.part == _PART_OF[op]]
        if not alike:
            return f"no layer of the model has a use for {op}"
        words = (f"{x.gap}, for which there is no op yet" if x.gap else x.ops[0] for x in alike)
        return f"the model does not need {op}, but {'; '.join(dict.fromkeys(words))}"

    def _ask(self, candidate: FoundKernel) -> None:
        """A kernel that can serve no kind of layer is not run."""
        kernel = candidate.report
        with Worker(replace(candidate.runnable, name=None)) as worker:
            reasons = worker.call(remote.obstacles, kernel.name, self.kinds, self.dtype)
        for values, reason in zip(_kinds(self.needs, kernel.op or ""), reasons, strict=False):
            if reason:
                self.obstacles[_label(kernel), goal(values)] = reason
        if all(reasons):
            candidate.spec, kernel.mode = None, None
            why = "; ".join(dict.fromkeys(filter(None, reasons)))
            kernel.reason = f"it cannot serve {self.name}: {why}"

    def conclude(self, report: Report) -> None:
        attending = any(map(_attends, report.kernels))
        report.layers = [
            self._coverage(need, able, required=attending and need.mixes and not need.gap)
            for need in self.needs
            if (able := [each for each in report.kernels if each.op in need.ops])
            or need.part not in OPTIONAL
        ]
        report.layers += [
            LayerCoverage(LEFT_OUT, part=name, reasons=[why]) for name, why in self.left_out.items()
        ]

    def _coverage(self, need: Need, able: list[KernelReport], required: bool) -> LayerCoverage:
        lacks = {_label(each): self._lack(each, goal(need.values)) for each in able}
        kernels = [name for name, lack in lacks.items() if not lack]
        reasons = [] if kernels else list(_reasons(need, lacks))
        return LayerCoverage(need.layer, kernels, need.part, reasons, need.mixes, required)

    def _lack(self, kernel: KernelReport, goal: str) -> str | None:
        """Why the kernel's result says nothing for this kind of layer, if it does not."""
        if obstacle := self.obstacles.get((_label(kernel), goal)):
            return obstacle
        if kernel.verdict != "pass":
            return "it failed" if kernel.verdict == "fail" else kernel.verdict.replace("_", " ")
        if kernel.mode == "compiled only":
            return "it was only compiled"
        return None if goal in kernel.reached else "no case of this kind was judged"


def _reasons(need: Need, lacks: dict[str, str | None]) -> Iterator[str]:
    if need.gap:
        yield f"there is no op yet for {need.gap}"
    elif not lacks:
        yield f"no {need.ops[0]} kernel was checked"
    yield from (f"{name}: {lack}" for name, lack in lacks.items())


def _attends(kernel: KernelReport) -> bool:
    return kernel.op in PARTS["attention"]


def _label(kernel: KernelReport) -> str:
    return ":".join(filter(None, (kernel.target, kernel.name)))
