"""Shows a run as it goes: findings at once, and a progress bar unless the output is a pipe."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from oracle.core.results import Exit, Finding, KernelReport, Report
from oracle.recorder import Recorder
from oracle.report.layers import layers_text
from oracle.report.text import (
    causes_text,
    finding_text,
    gone_text,
    printable,
    printed_text,
    summary_text,
    verdict_text,
)

_COLOURS = {
    "PASS": "green",
    "FAIL|ERROR|WRONG": "red",
    "HAZARD|KNOWN|GONE|NOT RUN|NOT TIMED|REFUSED|INCOMPLETE": "yellow",
}
_LOADING = 0  # the key of that bar. A kernel's is the id of its report
_console = Console(soft_wrap=True)


class Terminal(Recorder):
    def __init__(self, out: Path | None, bar: bool = True) -> None:
        super().__init__(out)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=_console,
            transient=True,
            disable=not (bar and sys.stdout.isatty()),
        )
        self._bars = {_LOADING: self._progress.add_task("loading", total=None)}

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def planned(self, kernel: KernelReport, cases: int) -> None:
        self._remove_bars(_LOADING, id(kernel))
        self._bars[id(kernel)] = self._progress.add_task(printable(kernel.name), total=cases)

    def advanced(self, kernel: KernelReport) -> None:
        if id(kernel) in self._bars:
            self._progress.advance(self._bars[id(kernel)])

    def printed(self, kernel: KernelReport, text: str) -> None:
        say(printed_text(kernel, text) + "\n")

    def failing(self, kernel: KernelReport, facts: str) -> None:
        say(printable(f"{kernel.name} fails; shrinking. {facts}") + "\n")

    def found(self, kernel: KernelReport, finding: Finding) -> None:
        super().found(kernel, finding)
        if not finding.known:
            say(finding_text(kernel, finding, self.out) + "\n")

    def finished(self, kernel: KernelReport, report: Report) -> None:
        super().finished(kernel, report)
        self._remove_bars(id(kernel))
        say(verdict_text(kernel) + "\n")

    def _remove_bars(self, *keys: int) -> None:
        for key in self._bars.keys() & keys:
            self._progress.remove_task(self._bars.pop(key))

    def conclude(self, report: Report) -> Exit:
        """Write the report, which a second Ctrl-C must not tear, and say where it is."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.summarise(report)
        return report.exit_code

    def summarise(self, report: Report) -> None:
        self.write(report)
        for error in report.errors:
            print(f"oracle: an error of our own:\n{printable(error)}", file=sys.stderr)
        for closing in filter(None, (gone_text(report), layers_text(report), causes_text(report))):
            say(closing + "\n")
        where = f". Report: {self.out / 'report.json'}" if self.out else ""
        say(printable(summary_text(report) + where))


def say(words: str) -> None:
    """Print at once, with the status in colour on a terminal."""
    if sys.stdout.isatty():
        text = Text(words)
        for status, colour in _COLOURS.items():
            text.highlight_regex(f"^({status})", f"bold {colour}")
        _console.print(text)
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(words.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader has left; the report and the exit code still count
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
