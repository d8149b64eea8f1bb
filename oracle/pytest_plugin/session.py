"""What the process that was started does for the whole run: its report and its exit code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from oracle.core.results import Exit, Report
from oracle.declare import UsageError
from oracle.pytest_plugin.items import focus_from, settings_from
from oracle.recorder import Recorder
from oracle.report import parts
from oracle.report.layers import layers_text
from oracle.report.text import gone_text, printable


class _Closing:
    """Ends a session with some lines, and fails it if it would pass with nothing checked."""

    def __init__(self) -> None:
        self._notes: list[str] = []

    def _fail(self, session: pytest.Session, why: str) -> None:
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._notes.append(f"oracle: the run fails, because {why}")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for note in filter(None, self._notes):
            terminalreporter.write_line(note)


class HardwareTests(_Closing):
    """`pytest -m gpu` on a machine whose GPU is missing must not look like a pass."""

    def __init__(self, markers: Sequence[str]) -> None:
        super().__init__()
        self._markers = markers
        self._skipped = self._ran = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and not hasattr(report, "wasxfail"):
            self._skipped |= any(each in report.keywords for each in self._markers)
        elif report.when == "call":
            self._ran = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._skipped and not self._ran:
            self._fail(session, f"every {' or '.join(self._markers)} test was skipped")


class Collation(_Closing):
    """Writes the one report of the run, wherever its tests ran."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        self._out = Path(config.getoption("oracle_out")).absolute()
        self._recorder = Recorder(None)
        self._listed: Report | None = None
        self._refused = False
        self._parts: list[str] = []

    def pytest_sessionstart(self) -> None:
        try:
            settings, focus = settings_from(self._config), focus_from(self._config)
        except UsageError:
            return  # the collector reports it
        with _exiting():
            self._recorder = Recorder(self._out)
            self._recorder.begin(self._config.getoption("oracle_target"), settings, focus.scope)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._refused |= getattr(report, "oracle_refusal", False)
        self._note_kernels(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._note_kernels(report)
        if part := getattr(report, "oracle", None):
            self._parts.append(part)

    def _note_kernels(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self._listed is None and (kernels := getattr(report, "oracle_kernels", None)):
            self._listed = parts.unpacked(kernels)
            with _exiting():
                self._recorder.listed(self._listed)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        with _exiting():
            if (report := self._listed) is not None:
                report = parts.whole(self._parts, report.kernels) if self._parts else report
                report.interrupted = cut_short and report.exit_code != Exit.USAGE
                self._conclude(session, report)
            elif self._refused or not cut_short:
                self._recorder.withdraw()

    def _conclude(self, session: pytest.Session, report: Report) -> None:
        focus_from(self._config).conclude(report)
        self._recorder.write(report)
        where = Path(self._config.getoption("oracle_out"), "report.json")
        self._notes = [gone_text(report), layers_text(report), f"oracle report: {where}"]
        enough = self._config.getoption("oracle_compile_only")
        if (
            report.exit_code == Exit.USAGE
        ):  # as from a reference that raises, which blames no kernel
            session.exitstatus = Exit.USAGE
        elif not any(x.cases and (enough or x.mode != "compiled only") for x in report.kernels):
            self._fail(session, "no value of any kernel was checked; -rs shows why")
        elif any(each.missed for each in report.layers):
            self._fail(session, "no kernel covered one of the model's kinds of attention")

    def pytest_unconfigure(self) -> None:
        self._recorder.close()


@contextlib.contextmanager
def _exiting() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        pytest.exit(f"oracle: {printable(str(error))}", Exit.USAGE)
