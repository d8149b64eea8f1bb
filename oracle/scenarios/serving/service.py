"""What a worker does for the serving scenario. A case is a setup's fields and `steps`."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.compare import Score
from oracle.core.paged.op import heads_in_words
from oracle.core.results import Recipe
from oracle.declare import Kernel, Unsupported
from oracle.engine import discovery
from oracle.engine.targets import Target
from oracle.engine.worker import loading
from oracle.engine.worker.service import Service
from oracle.ops.attention.case import AttentionCase
from oracle.scenarios.judging import judged
from oracle.scenarios.serving import scheduler
from oracle.scenarios.serving.deployment import Deployment, Part
from oracle.scenarios.serving.scheduler import ALONE, Scheduler, Step
from oracle.scenarios.serving.session import Session

Json = Any
_unfinished: list[Session] = []  # the latest session, unless it failed


def outline(service: Service, parts: str) -> Json:
    deployment = _deployment(service, parts)
    named = {hazard for part in deployment.parts for hazard in part.caller.op.options.assumes}
    return {"waived": sorted(named)}


def draw(service: Service, parts: str, seed: int, index: int) -> Recipe:
    return _deployment(service, parts).draw(Random(f"{seed} {index}"), index == 0).to_json()


def run(service: Service, parts: str, trial: Json) -> Json:
    """Play a case. If it only adds a step to the last one, that session goes on."""
    deployment = _deployment(service, parts)
    setup, steps = _parse(deployment, trial["case"])

    def play() -> tuple[Score, set[str]]:
        if refusal := deployment.refusal(setup):
            raise Unsupported(refusal)
        session, alone = _unfinished.pop() if _unfinished else None, trial["law"] == ALONE
        if alone or not session or (session.setup, session.steps) != (setup, steps[:-1]):
            session = Session(deployment, setup)
        score, reached = Score(), set()
        for number in range(len(session.steps) + 1, len(steps) + 1):
            reached |= session.take(steps[number - 1], rehearsed=alone and number < len(steps))
            score |= session.score
        _unfinished.append(session)
        return score, reached

    return judged(service, play)


def simpler(service: Service, parts: str, case: Recipe) -> list[Recipe]:
    deployment = _deployment(service, parts)
    setup, steps = _parse(deployment, case)
    shorter = scheduler.shorter(steps, setup.page_size)
    lists = (scheduler.playable(_scheduler(setup), each) for each in shorter)
    setups = (each for each in _plainer(deployment, setup) if not deployment.refusal(each))
    return [
        *(_recipe(setup, each) for each in lists if each),
        *(_recipe(each, steps) for each in setups),
    ]


def conditions(service: Service, parts: str, case: Recipe) -> Json:
    deployment = _deployment(service, parts)
    setup, steps = _parse(deployment, case)
    return [
        vars(each) | {"without": _recipe(each.without, steps)}
        for each in deployment.attends.conditions(setup)
    ]


def describe(service: Service, parts: str, case: Recipe) -> list[str]:
    """The setup, and then a line for each step."""
    deployment = _deployment(service, parts)
    setup, steps = _parse(deployment, case)
    pool = deployment.attends.describe_pool(setup, heads_in_words(*setup.heads))
    engine = _scheduler(setup)
    return [pool, *(f"  {n}. {scheduler.narrated(engine, s)}" for n, s in enumerate(steps, 1))]


def _plainer(deployment: Deployment, setup: AttentionCase) -> Iterator[AttentionCase]:
    op = deployment.attends
    yield from (each.without for each in op.conditions(setup))
    for axis in ("heads", "head_size"):
        if (least := min(op.axes()[axis])) != getattr(setup, axis):
            yield op.reconfigure(setup, axis, least)
    if setup.quantised:
        yield op.reconfigure(setup, "cache_dtype", "auto")


def _scheduler(setup: AttentionCase) -> Scheduler:
    return Scheduler(setup.page_size, setup.page_seed)


def _recipe(setup: AttentionCase, steps: Sequence[Step]) -> Recipe:
    return setup.to_json() | {"steps": steps}


def _parse(deployment: Deployment, case: Recipe) -> tuple[AttentionCase, list[Step]]:
    setup = deployment.attends.parse({key: case[key] for key in case if key != "steps"})
    steps = scheduler.parse_steps(case.get("steps"))
    allowed = scheduler.playable(_scheduler(setup), steps)
    require(allowed == steps, "the case has a step that no engine could take; save it again")
    return setup, steps


@functools.cache
def _deployment(service: Service, parts: str) -> Deployment:
    """`parts` is JSON: the target and the name of the write, the attention and perhaps a copy."""
    return Deployment(
        *(
            Part(name, Caller(*service.runner_for(_kernel(service, Target(**target), name))))
            for target, name in json.loads(parts)
        )
    )


def _kernel(service: Service, target: Target, name: str) -> Kernel:
    """A file is never loaded twice: its kernels may share state, as they do in an engine."""
    if target == service.target:
        return service.kernels[name]
    for module in list(sys.modules.values()) if target.file else ():
        loaded = getattr(module, "__dict__", {}).get("__file__") == target.file
        if loaded and (found := discovery.kernels_of(module)[0].get(name)):
            return found
    return loading.load(target)[0][name]
