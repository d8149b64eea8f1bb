"""`--model` in the process that runs it: which kernels to check, and what they covered."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oracle.core.layers import LEFT_OUT, LayerCoverage
from oracle.core.results import KernelReport, Report
from oracle.core.workloads import PARTS, Values
from oracle.declare import UsageError
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.finder import Focus, FoundKernel, concerned
from oracle.models.model import Model
from oracle.models.needs import Need, goal, needs
from oracle.traffic import remote

Obstacles = dict[str, str | None]  # by the goal of a kind of layer, why a kernel cannot serve it


class Demands(NamedTuple):
    """What a worker is told of the model."""

    kinds: dict[str, list[Values]]  # for each op that does a part of a layer
    axes: list[dict[str, int]]  # for any other op, the named sizes of each kind of attention
    dtype: str | None


def on_model(model: Model) -> OnModel:
    needed = needs(model)
    able = [each.ops for each in needed]
    kinds = {op: [each[op] for each in able if op in each] for op in PARTS}
    axes = [model.axis_sizes(layer) for layer in model.attention] or [model.axis_sizes(None)]
    demands = Demands(kinds, axes, model.dtype)
    planner = functools.partial(remote.model_plan, demands=demands)
    return OnModel(
        f"the model {model.name}", planner, name=model.name, needs=needed, demands=demands
    )


@dataclass(frozen=True, kw_only=True)
class OnModel(Focus):
    name: str
    needs: Sequence[Need]
    demands: Demands
    # What `choose` learnt, by the kernel: what stands in its way, and why it was left out.
    obstacles: dict[str, Obstacles] = field(default_factory=dict, compare=False)
    left_out: dict[str, str] = field(default_factory=dict, compare=False)

    def choose(self, candidates: list[FoundKernel], spec: WorkerSpec) -> list[FoundKernel]:
        for each in candidates:
            if each.spec and not self._unused(each.report):
                with contextlib.suppress(UsageError):  # its search will report that
                    self.obstacles[_label(each.report)] = self._ask(each)
        kernels = [each.report for each in candidates]
        reasons = [self._unused(each) or self._spare(each, kernels) for each in kernels]
        # Attention of the wrong kind is passed over only if the right kind is there too.
        attending = [x for x, y in zip(reasons, kernels, strict=True) if _part(y) == "attention"]
        kept = concerned(candidates, reasons, served=not attending or None in attending)
        for each, reason in zip(candidates, reasons, strict=True):
            if reason and not any(each is other for other in kept):
                self.left_out[_label(each.report)] = reason
            elif why := self._unable(each.report):
                each.spec, each.report.mode, each.report.reason = None, None, why
        return kept

    def _ask(self, candidate: FoundKernel) -> Obstacles:
        with Worker(replace(candidate.runnable, name=None)) as worker:
            return worker.call(remote.obstacles, candidate.report.name, self.demands)

    def _unused(self, kernel: KernelReport) -> str | None:
        """Why the model has no use for the kernel's op, if it has none."""
        if (op := kernel.op) not in PARTS or self.demands.kinds[op]:
            return None
        alike = [each for each in self.needs if each.part == _part(kernel) and not each.optional]
        if not alike:
            return f"no layer of the model has a use for {op}"
        words = (next(iter(x.ops), f"{x.gap}, for which there is no op yet") for x in alike)
        return f"the model does not need {op}, but {'; '.join(dict.fromkeys(words))}"

    def _unable(self, kernel: KernelReport) -> str | None:
        """Why the kernel can serve no kind of layer, if it can serve none."""
        reasons = self.obstacles.get(_label(kernel), {}).values()
        if not reasons or not all(reasons):
            return None
        return f"it cannot serve {self.name}: {'; '.join(dict.fromkeys(filter(None, reasons)))}"

    def _spare(self, kernel: KernelReport, kernels: Sequence[KernelReport]) -> str | None:
        """The same, if nothing is lost by it: other kernels serve all that it is needed for."""
        wanted = [each for each in self.needs if kernel.op in each.ops and not each.optional]
        served = all(any(self._serves(other, need) for other in kernels) for need in wanted)
        return self._unable(kernel) if served and kernel.op in PARTS else None

    def _serves(self, kernel: KernelReport, need: Need) -> bool:
        known, values = self.obstacles.get(_label(kernel)), need.ops.get(kernel.op or "")
        return known is not None and values is not None and not known[goal(values)]

    def conclude(self, report: Report) -> None:
        """The run must cover a part that mixes tokens if it has any kernel for that part."""
        parts = set(map(_part, report.kernels))
        report.layers = [
            self._coverage(need, [each for each in report.kernels if each.op in need.ops], parts)
            for need in self.needs
            if not need.optional or any(self._serves(each, need) for each in report.kernels)
        ]
        report.layers += [
            LayerCoverage(LEFT_OUT, part=name, reasons=[why]) for name, why in self.left_out.items()
        ]

    def _coverage(
        self, need: Need, able: list[KernelReport], parts: set[str | None]
    ) -> LayerCoverage:
        lacks = {_label(each): self._lack(each, goal(need.ops[each.op or ""])) for each in able}
        kernels = [name for name, lack in lacks.items() if not lack]
        reasons = [] if kernels else list(_reasons(need, lacks))
        required = need.mixes and need.part in parts and not need.gap and not need.variant
        return LayerCoverage(
            need.layer, kernels, need.label, reasons, need.mixes, required, need.sizes
        )

    def _lack(self, kernel: KernelReport, goal: str) -> str | None:
        """Why the kernel's result says nothing for this kind of layer, if it does not."""
        if obstacle := self.obstacles.get(_label(kernel), {}).get(goal):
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
        yield f"no {next(iter(need.ops))} kernel was checked"
    yield from (f"{name}: {lack}" for name, lack in lacks.items())


def _part(kernel: KernelReport) -> str | None:
    return PARTS[kernel.op].name if kernel.op in PARTS else None


def _label(kernel: KernelReport) -> str:
    return ":".join(filter(None, (kernel.target, kernel.name)))
