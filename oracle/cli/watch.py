"""`oracle check --watch`, as the terminal shows it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from oracle.cli.terminal import Terminal, say
from oracle.core.results import Exit, Finding, KernelReport, Outcome, Report
from oracle.declare import UsageError
from oracle.engine.settings import Settings
from oracle.recorder import Recorder
from oracle.report.text import STATUS, printable
from oracle.traffic import run as traffic
from oracle.watch.changes import POLL_SECONDS
from oracle.watch.files import drop_bytecode
from oracle.watch.rounds import Rounds, Viewer

_SAVED = {"failed": ("FAIL", "still fails"), "passed": ("GONE", "now passes")}


class _Screen(Terminal, Viewer):
    """Shows nothing that a save has overtaken."""

    def __init__(self, out: Path, rounds: Rounds) -> None:
        super().__init__(out)
        self._rounds = rounds
        self._kept: set[int] = set()
        self._sources: dict[int, int] = {}  # how many of each kernel's are watched

    def reran(self, kernel: KernelReport, case: str, outcome: Outcome) -> None:
        kernel.sources |= {x: y for x, y in outcome.sources.items() if x not in kernel.sources}
        if self._rounds.is_current(kernel):
            status, words = _SAVED.get(outcome.status, ("NOT RUN", "was not judged"))
            lines = [f"{status}  {kernel.name}  a saved failure {words}", case, outcome.message]
            say(printable("\n  ".join(filter(None, lines))) + "\n")

    def kept(self, kernel: KernelReport) -> None:
        self._kept.add(id(kernel))

    def advanced(self, kernel: KernelReport) -> None:
        super().advanced(kernel)
        if self._sources.get(id(kernel)) != len(kernel.sources):
            self._sources[id(kernel)] = len(kernel.sources)
            self._rounds.note(kernel)

    def failing(self, kernel: KernelReport, facts: str) -> None:
        if self._rounds.is_current(kernel):
            super().failing(kernel, facts)

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        if self._rounds.is_current(kernel):
            super().found(kernel, finding)

    def finished(self, kernel: KernelReport, report: Report) -> None:
        if not self._rounds.is_current(kernel):
            return
        if id(kernel) in self._kept:
            Recorder.finished(self, kernel, report)
            title = f"{STATUS[kernel.verdict]}  {kernel.target}:{kernel.name}  {kernel.op}"
            say(printable(f"{title}\n  Not searched again: its sources have not changed.") + "\n")
        else:
            super().finished(kernel, report)
            self._rounds.keep(kernel, report)


def watch(targets: Sequence[str], settings: Settings, out: Path) -> Exit:
    """Check after each save, until Ctrl-C. The exit code is that of the last round."""
    stopped: list[int] = []

    def stop(number: int, _: object) -> None:
        stopped.append(number)  # a round ends on Ctrl-C as it does on a save
        if len(stopped) == 1:
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    code, first = Exit.INTERRUPTED, True
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(Rounds(targets, settings, out)) as rounds,
    ):
        while True:
            try:
                code = _round(rounds, targets, settings, out)
            except UsageError as error:
                if first:
                    raise
                code = Exit.USAGE
                print(f"oracle: {printable(str(error))}", file=sys.stderr)
            if stopped:
                break
            _await_a_save(rounds)
            code, first = Exit.INTERRUPTED, False
            _begin_again(rounds)
    return code


def _round(rounds: Rounds, targets: Sequence[str], settings: Settings, out: Path) -> Exit:
    focus = traffic.focus(settings.model, settings.inputs)
    with _Screen(out, rounds) as screen, screen.recording(targets, settings, focus.scope):
        report = rounds.check(screen, focus)
    if rounds.changes.seen():
        report.interrupted = True
        screen.write(report)
    else:
        screen.summarise(report)
    return report.exit_code


def _await_a_save(rounds: Rounds) -> None:
    if not rounds.changes.seen():
        say("Watching for a save. Ctrl-C ends it.")
    while not rounds.changes.seen():
        time.sleep(POLL_SECONDS)


def _begin_again(rounds: Rounds) -> None:
    rounds.changes.settle()
    changed = sorted(rounds.changes.restart())
    for path in changed:
        drop_bytecode(path)
    names = ", ".join(map(os.path.relpath, changed[:3])) + (", and more" if changed[3:] else "")
    say(printable(f"\n{time.strftime('%H:%M:%S')}  Changed: {names}\n"))
