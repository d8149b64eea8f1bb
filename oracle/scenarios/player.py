"""A worker whose requests go to a scenario's module, and what is done with its failures."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from oracle.core.results import Finding, Outcome, Trial
from oracle.engine.subject import Worker, WorkerSpec

SHRINK_SECONDS = 30
INTERPRETED = "interpreted_launches"  # a measure of each outcome
_OURS = re.compile(r'/oracle/scenarios/.*", line \d+ in ')  # in a dump of the stack
Attempt = Callable[[Trial], Outcome]


class Player(Worker):
    """`ask(name, **arguments)` calls `module.name(service, **context, **arguments)` in the worker.

    So the module's `run` takes trials, and a crash or a hang is an outcome as for any kernel.
    """

    def __init__(self, subject: WorkerSpec, module: str, **context: Any) -> None:
        super().__init__(replace(subject, name=None))
        self.module = module
        self.context = context

    def _is_small(self, trial: Trial) -> bool:
        return False  # a scenario's case does not say what memory it takes

    def ask(self, request: str, patience: float | None = None, **arguments: Any) -> Any:
        arguments.pop("lifted", None)  # a scenario measures no waiver
        arguments |= self.context
        return super().ask("extend", patience, module=self.module, function=request, **arguments)


class Failure:
    """A failing trial. The player's module lists its `simpler` cases and its `conditions`."""

    def __init__(self, player: Player, trial: Trial, outcome: Outcome) -> None:
        self.player = player
        self.trial = trial
        self.outcome = outcome

    def recurs(self, attempt: Attempt, trial: Trial) -> bool:
        """Whether this trial fails in the same way. If so, it takes the present one's place."""
        outcome = attempt(trial)
        if outcome.status != "failed" or outcome.symptom != self.outcome.symptom:
            return False
        self.trial, self.outcome = trial, outcome
        return True

    def shrink(self, attempt: Attempt) -> None:
        """Take simpler cases that still fail, until there is none or the time is up."""
        deadline, tried, resume = time.monotonic() + SHRINK_SECONDS, [self.trial.case], 0
        while True:
            cases = list(enumerate(self.player.ask("simpler", case=self.trial.case)))
            for index, case in cases[resume:] + cases[:resume]:
                if time.monotonic() > deadline:
                    return
                if case not in tried:
                    tried.append(case)
                    if self.recurs(attempt, replace(self.trial, case=case)):
                        resume = index
                        break
            else:
                return

    def needs(self, attempt: Attempt) -> list[dict[str, Any]]:
        """The features and hazards without which the case passes."""
        return [
            each
            for each in self.player.ask("conditions", case=self.trial.case)
            if attempt(replace(self.trial, case=each["without"])).status == "passed"
        ]

    def finding(self, needs: list[dict[str, Any]]) -> Finding:
        """The outcome's first line is the headline, and so is the description's of the case."""
        outcome = self.outcome
        headline, *facts = outcome.message.splitlines()
        smallest, *steps = self.player.ask("describe", case=self.trial.case)
        if needs:
            facts.append(f"It fails only with {' and '.join(each['phrase'] for each in needs)}.")
        hazards = [each for each in needs if each["waiver"]]
        return Finding(
            cause="-".join([outcome.symptom, *(each["name"] for each in needs)]).replace("_", "-"),
            kind="hazard" if hazards and outcome.kind == "wrong value" else outcome.kind,
            law=self.trial.law,
            headline=headline,
            smallest=smallest,
            details=[*steps, *facts],
            remedy=f'assumes=["{hazards[0]["waiver"]}"]' if hazards else None,
            traceback="\n".join(
                line for line in outcome.trace.splitlines() if not _OURS.search(line)
            ),
            symptom=outcome.symptom,
            needs=[each["name"] for each in needs],
            explained=False,
            trial=self.trial,
            hazards=[each["name"] for each in hazards],
        )
