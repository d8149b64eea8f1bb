"""In a worker: how a scenario's calls ended, as the outcome that the engine reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from oracle.core.compare import Score
from oracle.core.results import Outcome
from oracle.core.violation import Violation
from oracle.declare import Unsupported
from oracle.engine.worker.runner import out_of_memory
from oracle.engine.worker.service import Service
from oracle.scenarios.player import INTERPRETED


def judged(service: Service, calls: Callable[[], tuple[Score, Iterable[str]]]) -> dict[str, Any]:
    """`calls` returns its score and the goals that it reached, or raises."""
    try:
        with torch.no_grad():
            score, reached = calls()
        outcome = Outcome(
            "passed", share=score.share, informative=score.informative, reached=sorted(reached)
        )
    except Violation as broken:
        needs_restart = broken.kind == "crash"
        outcome = Outcome(
            "failed",
            broken.facts,
            broken.kind,
            broken.symptom,
            broken.trace,
            needs_restart=needs_restart,
        )
    except Unsupported as refusal:
        outcome = Outcome("refused", str(refusal)[:600] or "the kernel raised Unsupported")
    except Exception as error:
        if not out_of_memory(error):
            raise
        outcome = Outcome("out of memory", str(error)[:200], needs_restart=True)
    return vars(outcome) | {"measures": {INTERPRETED: service.interpreted_launches}}
