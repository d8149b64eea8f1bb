"""`pytest --oracle-target T`: one test for each kernel and law. Without the flag it adds none."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from oracle.api import settings_of
from oracle.core.results import COMPILES, NO_SHARE, ONE_LAW, Exit, KernelReport, Report
from oracle.declare import UsageError
from oracle.engine import run
from oracle.engine.nursery import Nursery
from oracle.engine.settings import HELP, Settings
from oracle.engine.survey import Candidate, Survey, preview
from oracle.recorder import Recorder
from oracle.report import parts
from oracle.report.text import finding_text, gone_text, printable, verdict_text

MARKERS = {
    "gpu": "runs a kernel on a GPU",
    "tpu": "runs a kernel on a TPU",
    "interpreted": "runs a kernel in an interpreter, which is no evidence about hardware",
    "compiled": "only compiles a kernel, and checks no value",
}
_FLAGS = {
    "op": str,
    "effort": str,
    "seed": int,
    "jobs": int,
    "timeout": float,
    "compile_timeout": float,
    "time": str,
    "shard": str,
    "known": str,
    "python": str,
    "model": str,
    "inputs": str,
}
_SWITCHES = ("fail_fast", "require_hardware", "sanitize", "compile_only")
_COMPILED_ONLY = "it can only be compiled here; --oracle-compile-only accepts that"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oracle", "kernel-oracle")
    group.addoption(
        "--oracle-target", action="append", default=[], metavar="T", help=HELP["target"]
    )
    group.addoption("--oracle-out", default="reports/latest", metavar="DIR", help=HELP["out"])
    for name, kind in _FLAGS.items():
        group.addoption(f"--oracle-{name.replace('_', '-')}", type=kind, help=HELP[name])
    for name in _SWITCHES:
        group.addoption(f"--oracle-{name.replace('_', '-')}", action="store_true", help=HELP[name])


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    runs_tests = not config.getoption("collectonly") and not config.getoption("setuponly", False)
    if runs_tests and not hasattr(config, "workerinput"):
        if config.getoption("oracle_target"):
            config.pluginmanager.register(Collation(config))
        if asked := re.findall(r"(?<!not )\b[gt]pu\b", config.getoption("markexpr")):
            config.pluginmanager.register(HardwareTests(asked))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.getoption("oracle_target"):
        report.result.append(Kernels.from_parent(collector, name="oracle", nodeid="oracle"))
    if isinstance(collector, Kernels) and report.failed:
        report.oracle_refusal, report.oracle_kernels = collector.refused, collector.unloadable
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
    """pytest-xdist carries a report's attributes to the controller."""
    report = yield
    if isinstance(item, LawTest) and call.when == "call":
        report.oracle = item.part
    elif isinstance(item, LawTest) and call.when == "setup":
        report.oracle_kernels = next(item.announcement, None)
    return report


def _settings(config: pytest.Config) -> Settings:
    given = {name: config.getoption(f"oracle_{name}") for name in (*_FLAGS, *_SWITCHES)}
    if given["jobs"] is None:
        given["jobs"] = max(Settings().workers // _processes(config), 1)
    return settings_of(**{name: value for name, value in given.items() if value is not None})


def _processes(config: pytest.Config) -> int:
    return getattr(config, "workerinput", {}).get("workercount", 1)


class _Closing:
    """Ends a session with some lines, and fails it if it would pass with nothing checked."""

    def __init__(self) -> None:
        self._notes: list[str] = []

    def _fail(self, session: pytest.Session, why: str) -> None:
        if session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self._notes.append(f"oracle: the run fails, because {why}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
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
        self._surveyed: Report | None = None
        self._refused = False
        self._parts: list[str] = []

    def pytest_sessionstart(self) -> None:
        try:
            settings = _settings(self._config)
        except UsageError:
            return  # the collector reports it
        with _exiting():
            self._recorder = Recorder(self._out)
            self._recorder.begin(self._config.getoption("oracle_target"), settings)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._refused |= getattr(report, "oracle_refusal", False)
        self._note_kernels(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._note_kernels(report)
        if part := getattr(report, "oracle", None):
            self._parts.append(part)

    def _note_kernels(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if self._surveyed is None and (kernels := getattr(report, "oracle_kernels", None)):
            self._surveyed = parts.unpacked(kernels)
            with _exiting():
                self._recorder.surveyed(self._surveyed)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        with _exiting():
            if (report := self._surveyed) is not None:
                report = parts.whole(self._parts, report.kernels) if self._parts else report
                report.interrupted = cut_short and report.exit_code != Exit.USAGE
                self._conclude(session, report)
            elif self._refused or not cut_short:
                self._recorder.withdraw()

    def _conclude(self, session: pytest.Session, report: Report) -> None:
        self._recorder.write(report)
        where = Path(self._config.getoption("oracle_out"), "report.json")
        self._notes = [gone_text(report), f"oracle report: {where}"]
        enough = self._config.getoption("oracle_compile_only")
        if not any(x.cases and (enough or x.mode != "compiled only") for x in report.kernels):
            self._fail(session, "no value of any kernel was checked; -rs shows why")

    def pytest_unconfigure(self) -> None:
        self._recorder.close()


@contextlib.contextmanager
def _exiting() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        pytest.exit(f"oracle: {printable(str(error))}", Exit.USAGE)


class Kernels(pytest.Collector):
    """The kernels of the targets. Their workers last as long as pytest does."""

    refused = False  # whether a flag was
    unloadable: str | None = None  # the report, if a target did not load

    def collect(self) -> Iterator[pytest.Item]:
        try:
            settings = _settings(self.config)
            nursery = Nursery(python=settings.python)
            self.config.add_cleanup(nursery.close)
            candidates = Survey(nursery, settings).candidates(
                self.config.getoption("oracle_target")
            )
        except UsageError as error:
            self.refused = True
            raise self.CollectError(f"oracle: {error}") from None
        for candidate in candidates:
            if candidate.report.verdict == "load_error":
                self.unloadable = _unrun(candidates, settings)
                raise self.CollectError(verdict_text(candidate.report))
        processes, announcement = _processes(self.config), self._announce(settings)
        for order, candidate in enumerate(candidates):
            kernel, subject = candidate.report, candidate.subject
            interpreted, laws = preview(subject) if subject else (False, ["runs"])
            for law in laws:
                item = LawTest.from_parent(
                    self,
                    name=f"{kernel.target}:{kernel.name}[{law}]",
                    candidate=candidate,
                    law=law,
                    settings=settings,
                )
                item.laws, item.order, item.announcement = laws, order, announcement
                item.seconds = settings.seconds * processes / len(candidates) / len(laws)
                if interpreted or law == COMPILES:
                    item.add_marker("interpreted" if interpreted else "compiled")
                elif candidate.device not in (None, "cpu"):
                    item.add_marker("tpu" if candidate.device == "tpu" else "gpu")
                yield item

    def _announce(self, settings: Settings) -> Iterator[str]:
        """The kernels whose tests were selected. The first test that starts takes them along."""
        tests = (item for item in self.session.items if isinstance(item, LawTest))
        yield _unrun(list({test.order: test.candidate for test in tests}.values()), settings)


def _unrun(candidates: Sequence[Candidate], settings: Settings) -> str:
    kernels = [each.report for each in candidates]
    return parts.packed(replace(run.new_report(settings), kernels=kernels))


class LawTest(pytest.Item):
    """The cases that `oracle check` gives one kernel for one law."""

    laws: Sequence[str] = ()  # all of its kernel's
    order = 0  # of its kernel
    seconds = 0.0  # its share of `--oracle-time`
    announcement: Iterator[str] = iter(())
    part: str | None = None  # its report, once it has run

    def __init__(self, *, candidate: Candidate, law: str, settings: Settings, **node: Any) -> None:
        super().__init__(**node)
        self.candidate = candidate
        self.law = law
        self.settings = replace(settings, law=law)

    def runtest(self) -> None:
        folder = re.sub(r"[^\w.]+", "-", self.name).strip("-.")
        out = Path(self.config.getoption("oracle_out")) / folder[-200:]
        report = self._search(out)
        self.part = parts.packed(
            replace(report, scope=self.settings.focus.scope), self.law, self.laws, self.order
        )
        (kernel,) = report.kernels
        unfit = self.candidate.subject is None and not self.settings.require_hardware
        if unfit or kernel.reason == NO_SHARE:
            pytest.skip(f"not checked: {kernel.reason}")
        compiled = kernel.mode == "compiled only" and not self.settings.compile_only
        if compiled and not kernel.findings and not report.errors:
            pytest.skip(f"not checked: {_COMPILED_ONLY}")
        if not report.passed:
            if kernel.unexpected and self.settings.fail_fast:
                self.session.shouldfail = "stopping at the first finding"
            pytest.fail(_failure(kernel, report, out), pytrace=False)
        if kernel.findings:
            pytest.xfail(printable("; ".join(f"{f.cause}: {f.known}" for f in kernel.findings)))

    def _search(self, out: Path) -> Report:
        subject = self.candidate.subject and replace(self.candidate.subject, settings=self.settings)
        candidate = replace(
            self.candidate, report=copy.deepcopy(self.candidate.report), subject=subject
        )
        recorder, report = Recorder(out, out.parent), run.new_report(self.settings, ONE_LAW)
        run.each_kernel(
            [candidate], report, recorder, lambda each: run.search(each, recorder, self.seconds)
        )
        recorder.write(report)
        if report.interrupted:
            raise KeyboardInterrupt
        return report

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, f"oracle {self.name}"


def _failure(kernel: KernelReport, report: Report, out: Path) -> str:
    """The short summary shows how this begins, so what is known comes last."""
    known = [finding for finding in kernel.findings if finding.known is not None]
    new, old = ([finding_text(kernel, x, out) for x in each] for each in (kernel.unexpected, known))
    return "\n\n".join([*new, *report.errors, verdict_text(kernel), *old])
