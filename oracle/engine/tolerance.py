"""What a kernel waives is still measured: it is a trait, and never a finding."""

from __future__ import annotations

from collections.abc import Iterator

from oracle.core.results import MATCHES, Trial
from oracle.engine.subject import Worker


def tolerance(waiver: str, avoid: list[str], worker: Worker) -> Iterator[tuple[str, bool]]:
    """Whether the kernel copes with the hazard. Nothing, if no case could tell."""
    coped = False
    for case, control in worker.ask("exposing", waiver=waiver, avoid=avoid):
        outcome = worker.run(Trial(MATCHES, case), lifted=waiver)
        coped |= outcome.status == "passed" and outcome.informative
        if outcome.status == "failed":
            worker.reset()  # it may have written anywhere
            if control is None or worker.run(Trial(MATCHES, control)).status == "passed":
                yield waiver, False
                return
    if coped:
        yield waiver, True
