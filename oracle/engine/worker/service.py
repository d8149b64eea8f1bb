"""What a worker does on request."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import os
import resource
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from random import Random
from typing import TypeVar

import torch

from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.case import Case
from oracle.core.op import Op
from oracle.core.picture import picture
from oracle.core.results import SANITIZERS, Outcome, Recipe, Trial
from oracle.core.violation import Violation
from oracle.declare import COLLECTIVES, Kernel, Unsupported, UsageError
from oracle.engine import messages
from oracle.engine.messages import Calling, Cause, Contents, Environment, Inspected, Outline, Send
from oracle.engine.targets import IN_WORKER, Target
from oracle.engine.worker import (
    loading,
    neighbours,
    reading,
    redeclared,
    sanitized,
    script,
    shortage,
    trials,
)
from oracle.engine.worker.hygiene import (
    Defaults,
    flush_c_streams,
    has_room,
    same_gpus,
    visible_devices,
)
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.plan import Plan, Planner
from oracle.engine.worker.questions import Questions
from oracle.engine.worker.runner import Interpreted, Runner
from oracle.engine.worker.sources import Sources
from oracle.runtimes import card, compiled, interpreters, paths
from oracle.runtimes.frameworks import FRAMEWORKS, Torch, has_accelerator
from oracle.runtimes.hooks import after_import
from oracle.runtimes.triton_hash import hash_every_constant

T = TypeVar("T")
_RARE_TRIES = 3  # to see a rare failure once more, for its script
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

    def send(message: object) -> None:
        channel.sendall(messages.encoded(message))

    service: object = None
    for line in channel.makefile("rb"):
        try:
            request = messages.decoded(line)
            if isinstance(request, messages.NewService):
                service, answer = request.made(send), None
            else:
                assert isinstance(request, messages.Request)
                answer = request.function(service, *request.args, **request.kwargs)
            send(messages.Answer(answer))
        except UsageError as error:
            send(messages.Error(str(error), usage=True))
        except Exception:
            send(messages.Error(traceback.format_exc(), usage=False))


class Service(Questions):
    """One target and, after `select`, one of its kernels."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.interpreted_launches = 0
        self._stops_interpreters = False  # not while the target is loading
        self._runners: list[Runner] = []
        self._lifted: dict[str, Plan] = {}
        self._compiled: set[str] = set()
        self._tracer = paths.Tracer(())
        compiled.listeners.append(lambda started: send(Calling(True, started)))

    def environment(self) -> Environment:
        versions = {"python": sys.version.split()[0]}
        for name in _LIBRARIES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        return Environment(has_accelerator(), same_gpus(), list(registry.ops()), versions)

    def load(self, target: Target, path: list[str], on_cpu: bool, gpu: str | None = None) -> bool:
        """Returns whether the target needs `ml_dtypes`."""
        if gpu is not None:
            os.environ[visible_devices()] = gpu
        sys.path += [entry for entry in path if entry not in sys.path]
        interpreters.prepare(on_cpu, self._on_interpreted_launch)
        if not on_cpu:
            after_import("triton.runtime.jit", hash_every_constant)
        self.target = target
        self._sources = Sources(target)
        self.kernels, self.version, self._siblings = loading.load_with_siblings(target)
        self._loaded = self._sources.news()
        self._defaults = Defaults()
        gc.freeze()  # so that a collection, as before a graph's capture, does not walk all this
        numpy = any(each.options.framework == "numpy" for each in self.kernels.values())
        return "ml_dtypes" in sys.modules or numpy

    def contents(self) -> Contents:
        kernels = [_inspected(name, kernel) for name, kernel in self.kernels.items()]
        siblings = {name: kernel.op for name, kernel in self._siblings.items()}
        return Contents(kernels, self.version, siblings, self._loaded)

    def select(
        self,
        name: str,
        effort: str,
        seed: int,
        interpreted: bool,
        compiled_only: bool = False,
        planner: Planner | None = None,
    ) -> None:
        self.name, self._compiled_only = name, compiled_only
        self._plan_for = lambda op: (planner or Plan)(op, effort, seed, interpreted, compiled_only)
        self._bind(self.kernels[name])
        self._stops_interpreters = not interpreted

    def warm_up(self) -> None:
        """What a first call would spend a second or two on, short of running the kernel's code."""
        torch.zeros(1, device=self.runner.device)
        if triton_key := getattr(sys.modules.get("triton.runtime.cache"), "triton_key", None):
            triton_key()

    def runner_for(self, kernel: Kernel) -> tuple[Op, Runner]:
        framework = _framework(kernel)
        op = registry.bind(kernel, framework.device)
        self._runners.append(
            Runner(framework, functools.partial(self._announce, op), self._defaults)
        )
        return op, self._runners[-1]

    def why_not_sanitized(self) -> str | None:
        if SANITIZERS.keys().isdisjoint(self.plan.laws):
            return "only kernels that take torch's tensors run under compute-sanitizer"
        return card.unreachable()

    def sanitizer_cases(self, whole: bool) -> list[Recipe]:
        return [case.to_json() for case in sanitized.cases(self.plan, whole)]

    def launched(self, case: Recipe) -> list[str] | None:
        """The GPU's kernels that a call launches: none if it is refused, and None if unknown."""
        return sanitized.launched(lambda law: self.run(Trial(law, case)))

    def triton_kernels(self) -> set[str]:
        return sanitized.triton_kernels()

    def uses_mbarriers(self, launched: list[str] | None) -> bool:
        return sanitized.uses_mbarriers(self.plan.op.kernel.function, launched)

    def plant(self, tool: str) -> None:
        card.plant(tool)

    def outline(self) -> Outline:
        op, plan = self.op, self.plan
        laws, waived = list(plan.weights), op.options.assumes
        goals, limits = (plan.goals(), list(plan.required)), (op.not_applicable(), plan.untested())
        outline = Outline(laws, plan.total, plan.block, *goals, waived, *limits, plan.marks)
        return outline._replace(promised=plan.promised())

    def law(self, index: int, goal: str | None = None) -> str:
        """The law that is planned for an index."""
        plan, index = self.plan.locate(index)
        return plan.promised().get(goal, plan.first_law) if goal else plan.law(index)

    def draw(
        self, index: int, attempt: int = 0, goal: str | None = None, avoid: Sequence[str] = ()
    ) -> Trial:
        """The trial at this index, without the conditions to `avoid`."""
        law = self.law(index, goal)
        plan, index = (self.plan, index) if goal else self.plan.locate(index)
        case = neighbours.stripped(self.op, plan.case(index, attempt, goal), set(avoid))
        whole = not goal and index in plan.compiled_whole
        return Trial(compiled.WHOLE_LAW if whole else law, case.to_json())

    def exposing(self, waiver: str, avoid: list[str]) -> list[tuple[Recipe, Recipe | None]]:
        """Cases with a waived hazard, each with its control. `run` takes them as `lifted`."""
        pairs = redeclared.exposing(self.op, self._plan_without(waiver), waiver, set(avoid))
        return [(case.to_json(), control.to_json() if control else None) for case, control in pairs]

    def run(self, trial: Trial, lifted: str | None = None) -> Outcome:
        plan = self._plan_without(lifted) if lifted else None
        attempt = functools.partial(self._attempt, trial, plan=plan)
        with self._tracer.trial() as path:
            outcome = self._judged(lambda: shortage.confirmed(attempt, self.runner.device))
        return replace(outcome, path=path)

    def coarser(self, failing: list[Trial]) -> dict[str, str] | None:
        """The least change to `numerics` under which these trials pass, with bounds that tell."""
        for kernel in redeclared.coarser_kernels(self.kernels[self.name], failing[0].case["dtype"]):
            plan = self._plan_for(self.runner_for(kernel)[0])
            first, *later = (self._attempt(each, plan=plan) for each in failing)
            if first.informative and all(each.status == "passed" for each in later):
                return dict(kernel.options.numerics)
        return None

    def has_room(self) -> bool:
        return has_room(self.runner.device)

    def has_interpreted_kernels(self) -> bool:
        """Whether the target has Triton or Pallas kernels, which would not run on hardware."""
        signs = ("oracle.runtimes.triton_repair.launch", "jax.experimental.pallas")
        return self.op.device == "cpu" and any(name in sys.modules for name in signs)

    def explain(self, trial: Trial, experiments: bool = True) -> Cause | None:
        """Run a failing trial again, and ask the op why it failed. It may make further calls."""

        def ask(violation: Violation) -> Cause | None:
            if "inputs" in violation.evidence and not self.runner.needs_restart:
                with contextlib.suppress(Unsupported):
                    caller = Caller(self.op, self.runner) if experiments else None
                    found = self.op.explain(violation, caller)
                    return Cause(*found) if found else None
            return None

        return self._study(trial, ask)

    def picture(self, trial: Trial) -> Recipe | None:
        """Run a failing trial again, and describe what went wrong for `oracle report` to draw."""

        def draw(violation: Violation) -> Recipe | None:
            caller = None if self.runner.needs_restart else Caller(self.op, self.runner)
            return picture(self.op, violation, caller)

        return self._study(trial, draw)

    def script(self, trial: Trial, headline: str, call: bool) -> str | None:
        """The failure as a standalone script. Without `call`, the kernel is not run for it."""

        def write(failure: Violation | None) -> str | None:
            caller = Caller(self.op, self.runner)
            return script.standalone(caller, trial, failure, self.target, self.name, headline)

        if not call:
            return write(None)
        tries = range(_RARE_TRIES if trial.repeats > 1 else 1)
        return next(filter(None, (self._study(trial, write) for _ in tries)), None)

    def _bind(self, kernel: Kernel) -> None:
        op, self.runner = self.runner_for(kernel)
        self.plan = self._plan_for(op)
        self.op = self.plan.op
        self._tracer = paths.Tracer(reading.read(kernel.function).codes)

    def _plan_without(self, waiver: str) -> Plan:
        if waiver not in self._lifted:
            op, _ = self.runner_for(redeclared.lifted(self.kernels[self.name], waiver))
            self._lifted[waiver] = self._plan_for(op)
        return self._lifted[waiver]

    def _attempt(
        self,
        trial: Trial,
        on_violation: trials.OnViolation = lambda _: None,
        plan: Plan | None = None,
    ) -> Outcome:
        runner, plan = self.runner, plan or self.plan
        runner.alone = runner.took_turn = False
        outcome = trials.attempt(plan, runner, trial, on_violation)
        if outcome.status == "out of memory" and runner.took_turn:
            runner.alone = True
            outcome = trials.attempt(plan, runner, trial, on_violation)
        return outcome

    def _study(self, trial: Trial, look: Callable[[Violation], T | None]) -> T | None:
        """Run a trial again, and look at its failure while the evidence is in memory."""
        found: list[T | None] = []
        self._attempt(trial, lambda violation: found.append(look(violation)))
        return found[0] if found else None

    def _judged(self, calls: Callable[[], Outcome]) -> Outcome:
        """How the calls ended, and what else the process has learnt from them."""
        launches, skipped = self.interpreted_launches, compiled.skipped
        outcome = trials.outcome_of(calls)
        if compiled.skipped > skipped and not self._compiled_only:
            outcome = Outcome("compiled only", needs_restart=True)
        elif self.interpreted_launches > launches and self._stops_interpreters:
            outcome = Outcome("interpreted", needs_restart=True)  # even if a framework caught it
        flush_c_streams()
        return replace(
            outcome,
            needs_restart=outcome.needs_restart or any(x.needs_restart for x in self._runners),
            compiled_for=sorted(compiled.chips),
            sources=self._sources.news(),
            held=shortage.large_gain(self._runners[0]),
        )

    def _announce(self, op: Op, case: Case | None) -> None:
        """Tell the engine when the kernel's code is running, and whether it may be compiling."""
        if case is None:
            self._tracer.calling(False)
            self._send(Calling(False))
            return
        config = f"{op.name} {op.config(case)}"
        self._send(Calling(True, op.device != "cpu" and config not in self._compiled))
        self._compiled.add(config)
        self._tracer.calling(True)

    def _on_interpreted_launch(self) -> None:
        self.interpreted_launches += 1
        if self._stops_interpreters:
            raise Interpreted


def _inspected(name: str, kernel: Kernel) -> Inspected:
    """Where a kernel runs, or why it cannot."""
    found = Inspected(name, None, kernel.problem, arguments=kernel.wants)
    if kernel.op in COLLECTIVES and not kernel.problem:
        reason = "it runs on several ranks; check it with `oracle ranks`"
        return found._replace(missing=reason, declares_device=True)
    try:
        if not kernel.problem:
            framework = _framework(kernel)
            random_config(Random(0), op := registry.bind(kernel, framework.device))
            missing = framework.missing()
            found = found._replace(
                missing=missing,
                judge=op.judge_name,
                device=framework.device,
                device_name=None if missing else framework.device_name(),
                declares_device=kernel.options.device is not None,
            )
    except (UsageError, ImportError) as error:
        found = found._replace(invalid=loading.describe_failure(error))
    return found._replace(op=kernel.op if kernel.op in registry.names() else None)


def _framework(kernel: Kernel) -> Torch:
    return FRAMEWORKS[kernel.options.framework](kernel.options.device)
