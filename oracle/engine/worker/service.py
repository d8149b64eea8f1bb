"""What a worker does on request. Each line on its socket is one JSON message."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import json
import os
import resource
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any

import torch

from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.op import Op
from oracle.core.picture import picture
from oracle.core.results import Outcome, Trial
from oracle.core.violation import Violation
from oracle.declare import COLLECTIVES, Kernel, Unsupported, UsageError
from oracle.engine.targets import IN_WORKER, Target
from oracle.engine.worker import loading, neighbours, script, trials, waivers
from oracle.engine.worker.coarser import coarser_kernels
from oracle.engine.worker.hygiene import Defaults, flush_c_streams, has_room
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.questions import Questions
from oracle.engine.worker.runner import Interpreted, Runner
from oracle.engine.worker.sources import Sources
from oracle.runtimes import compiled, interpreters
from oracle.runtimes.frameworks import FRAMEWORKS, Torch, has_accelerator

Json = Any
_LIBRARIES = ("torch", "numpy", "triton", "jax")


def serve(channel: socket.socket) -> None:
    """Answer requests until the engine hangs up."""
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ[IN_WORKER] = "1"
    sys.breakpointhook = lambda *_, **__: print(
        "breakpoint() is skipped: use oracle replay --debug"
    )
    with contextlib.suppress(OSError):  # if memory runs out, let it be a worker that goes
        Path("/proc/self/oom_score_adj").write_text("1000")

    def send(**message: Json) -> None:
        channel.sendall(json.dumps(message).encode() + b"\n")

    service = Service(send)
    for line in channel.makefile("rb"):
        request = json.loads(line)
        try:
            send(answer=getattr(service, request.pop("do"))(**request))
        except UsageError as error:
            send(usage=str(error))
        except Exception:
            send(error=traceback.format_exc())


class Service(Questions):
    """One target and, after `select`, one of its kernels."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self.interpreted_launches = 0
        self._interpreted = False
        self._lifted: dict[str, Plan] = {}
        self._compiled: set[str] = set()
        compiled.listeners.append(lambda started: send(calling=True, compiling=started))

    def environment(self) -> Json:
        versions = {"python": sys.version.split()[0]}
        for name in _LIBRARIES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        found = {"accelerator": has_accelerator(), "gpus": _gpus()}
        return found | {"ops": list(registry.ops()), "versions": versions}

    def load(self, target: Json, path: list[str], on_cpu: bool, gpu: str | None = None) -> bool:
        """Returns whether the target needs `ml_dtypes`."""
        if gpu is not None:
            os.environ[_visible_devices()] = gpu
        sys.path += [entry for entry in path if entry not in sys.path]
        interpreters.prepare(on_cpu, self._on_interpreted_launch)
        self.target = Target(**target)
        self._sources = Sources(self.target)
        self.kernels, self.version, self._siblings = loading.load_with_siblings(self.target)
        self._loaded = self._sources.news()
        self._defaults = Defaults()
        numpy = any(each.options.framework == "numpy" for each in self.kernels.values())
        return "ml_dtypes" in sys.modules or numpy

    def survey(self) -> Json:
        """Each kernel's name and op, and where it runs or why it cannot."""
        siblings = {name: kernel.op for name, kernel in self._siblings.items()}
        shared = {"version": self.version, "siblings": siblings, "sources": self._loaded}
        found = [
            {"name": name, "op": kernel.op, **shared, **self._inspect(kernel)}
            for name, kernel in self.kernels.items()
        ]
        return [each | {"known": each["op"] in registry.names()} for each in found]

    def select(
        self,
        name: str,
        effort: str,
        seed: int,
        interpreted: bool,
        compiled_only: bool = False,
        planner: str | None = None,
        arguments: Json = None,
    ) -> None:
        """`planner` and `arguments` are those of a `Focus`."""
        make = importlib.import_module(planner).plan_for if planner else Plan
        self._plan_for = lambda op: make(
            op, effort, seed, interpreted, compiled_only, **arguments or {}
        )
        op, self.runner = self.runner_for(self.kernels[name])
        self.plan: Plan = self._plan_for(op)
        self.name, self.op = name, self.plan.op
        self._interpreted = interpreted

    def runner_for(self, kernel: Kernel) -> tuple[Op, Runner]:
        framework = _framework(kernel)
        op = registry.bind(kernel, framework.device)
        return op, Runner(framework, functools.partial(self._announce, op), self._defaults)

    def extend(self, module: str, function: str, **arguments: Json) -> Json:
        """For what is built on the engine: call `function(service, **arguments)` in this worker."""
        return getattr(importlib.import_module(module), function)(self, **arguments)

    def read_out_of_bounds(self) -> None:
        """A planted error, which a sanitizer that works must report."""
        small = torch.zeros(64, dtype=torch.uint8, device="cuda")
        larger = {"shape": (96,), "typestr": "|u1", "data": (small.data_ptr(), False), "version": 2}
        alias = SimpleNamespace(__cuda_array_interface__=larger)
        with contextlib.suppress(RuntimeError):
            torch.as_tensor(alias, device="cuda").add(1).cpu()

    def outline(self) -> Json:
        op, plan = self.op, self.plan
        return {
            "total": plan.total,
            "block": plan.block,
            "laws": [law.name for law in plan.laws.values() if law.weight],
            "first": plan.first_law,
            "required": list(plan.required),
            "goals": plan.goals(),
            "waived": list(op.options.assumes),
            "not_applicable": op.not_applicable(),
            "untested": op.untested(),
        }

    def draw(
        self, index: int, attempt: int, goal: str | None, law: str | None, avoid: list[str]
    ) -> Json:
        """The trial at this index, if it is of this law, without the conditions to `avoid`."""
        plan, index = (self.plan, index) if goal else self.plan.locate(index)
        planned = plan.first_law if goal else plan.law(index)
        if law not in (None, planned):
            return None
        case = neighbours.stripped(self.op, plan.case(index, attempt, goal), set(avoid))
        whole = not goal and index in plan.compiled_whole
        return {"law": compiled.WHOLE_LAW if whole else planned, "case": case.to_json()}

    def exposing(self, waiver: str, avoid: list[str]) -> Json:
        """Cases with a waived hazard, each with its control. `run` takes them as `lifted`."""
        pairs = waivers.exposing(self.op, self._plan_without(waiver), waiver, set(avoid))
        return [[case.to_json(), control and control.to_json()] for case, control in pairs]

    def run(self, trial: Json, lifted: str | None = None) -> Json:
        plan = self._plan_without(lifted) if lifted else self.plan
        outcome = self._attempt(Trial(**trial), lambda violation: None, plan)
        learnt = replace(outcome, compiled_for=sorted(compiled.chips), sources=self._sources.news())
        flush_c_streams()
        return vars(replace(learnt, held=self.runner.gained()))

    def coarser(self, trials: list[Json]) -> dict[str, str] | None:
        """The least change to `numerics` under which these trials pass, with bounds that tell."""
        for kernel in coarser_kernels(self.kernels[self.name], trials[0]["case"]["dtype"]):
            plan = self._plan_for(self.runner_for(kernel)[0])
            first, *later = (self._attempt(Trial(**each), lambda _: None, plan) for each in trials)
            if first.informative and all(each.status == "passed" for each in later):
                return dict(kernel.options.numerics)
        return None

    def has_room(self) -> bool:
        return has_room(self.runner.device)

    def has_interpreted_kernels(self) -> bool:
        """Whether the target has Triton or Pallas kernels, which would not run on hardware."""
        signs = ("oracle.runtimes.triton_repair.launch", "jax.experimental.pallas")
        return self.op.device == "cpu" and any(name in sys.modules for name in signs)

    def explain(self, trial: Json) -> Json:
        """Run a failing trial again, and ask the op why it failed."""
        found = []

        def ask(violation: Violation) -> None:
            if "inputs" in violation.evidence and not self.runner.needs_restart:
                with contextlib.suppress(Unsupported, MemoryError):
                    found.append(self.op.explain(violation, Caller(self.op, self.runner)))

        self._attempt(Trial(**trial), ask)
        return found[0]._asdict() if found and found[0] else None

    def picture(self, trial: Json) -> Json:
        """Run a failing trial again, and describe what went wrong for `oracle report` to draw."""
        found = []

        def draw(violation: Violation) -> None:
            caller = None if self.runner.needs_restart else Caller(self.op, self.runner)
            found.append(picture(self.op, violation, caller))

        self._attempt(Trial(**trial), draw)
        return found[0] if found else None

    def script(self, trial: Json, headline: str, call: bool) -> str | None:
        """The failure as a standalone script. Without `call`, the kernel is not run for it."""
        seen: list[Violation] = []
        if call:
            self._attempt(Trial(**trial), seen.append)
        violation = seen[0] if seen else None
        return script.standalone(
            self.op, Trial(**trial), violation, self.target, self.name, headline
        )

    def _inspect(self, kernel: Kernel) -> Json:
        if kernel.problem:
            return {"invalid": kernel.problem}
        if kernel.op in COLLECTIVES:
            reason = "it runs on several ranks; check it with `oracle ranks`"
            return {"device": None, "declares_device": True, "missing": reason}
        try:
            framework = _framework(kernel)
            random_config(Random(0), op := registry.bind(kernel, framework.device))
            missing = framework.missing()
        except (UsageError, ImportError) as error:
            return {"invalid": loading.describe_failure(error)}
        return {
            "judge": op.judge_name,
            "device": framework.device,
            "declares_device": kernel.options.device is not None,
            "device_name": None if missing else framework.device_name(),
            "missing": missing,
        }

    def _plan_without(self, waiver: str) -> Plan:
        if waiver not in self._lifted:
            op, _ = self.runner_for(waivers.lifted(self.kernels[self.name], waiver))
            self._lifted[waiver] = self._plan_for(op)
        return self._lifted[waiver]

    def _attempt(
        self, trial: Trial, on_violation: trials.OnViolation, plan: Plan | None = None
    ) -> Outcome:
        launches, skipped = self.interpreted_launches, compiled.skipped
        outcome = trials.attempt(plan or self.plan, self.runner, trial, on_violation)
        if compiled.skipped > skipped and not self.plan.compiled_only:
            return Outcome("compiled only", needs_restart=True)
        if self.interpreted_launches > launches and not self._interpreted:
            return Outcome("interpreted", needs_restart=True)  # a framework swallowed `Interpreted`
        return outcome

    def _announce(self, op: Op, case: Case | None) -> None:
        """Tell the engine when the kernel's code is running, and whether it may be compiling."""
        if case is None:
            self._send(calling=False)
            return
        config = f"{op.name} {op.config(case)}"
        compiling = op.device != "cpu" and config not in self._compiled
        self._compiled.add(config)
        self._send(calling=True, compiling=compiling)

    def _on_interpreted_launch(self) -> None:
        self.interpreted_launches += 1
        if hasattr(self, "plan") and not self._interpreted:  # not while the target is loading
            raise Interpreted


def _framework(kernel: Kernel) -> Torch:
    return FRAMEWORKS[kernel.options.framework](kernel.options.device)


def _visible_devices() -> str:
    """The variable that picks GPUs. On ROCm, torch heeds HIP's before CUDA's."""
    hip = torch.version.hip and "HIP_VISIBLE_DEVICES" in os.environ
    return "HIP_VISIBLE_DEVICES" if hip else "CUDA_VISIBLE_DEVICES"


def _gpus() -> list[str]:
    """The GPUs of the same model as the first, as that variable names them."""
    models = [torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())]
    visible = os.environ.get(_visible_devices())
    names = visible.split(",") if visible else map(str, range(len(models)))
    return [name for name, model in zip(names, models, strict=False) if model == models[0]]
