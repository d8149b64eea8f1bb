"""`pytest --oracle-target T`: one test for each kernel and law. Without the flag it adds none."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from oracle.api import Recorder, settings_of
from oracle.core.results import COMPILES, NO_SHARE, ONE_LAW, Report
from oracle.declare import UsageError
from oracle.engine import run
from oracle.engine.nursery import Nursery
from oracle.engine.settings import HELP, Settings
from oracle.engine.survey import Candidate, Survey, preview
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
_SWITCHES = ("fail_fast", "require_hardware", "sanitize")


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
    if config.getoption("oracle_target") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Collation(Path(config.getoption("oracle_out"))))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.getoption("oracle_target"):
        report.result.append(Kernels.from_parent(collector, name="oracle", nodeid="oracle"))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
    report = yield
    if isinstance(item, LawTest) and call.when == "call":
        report.oracle = item.part  # pytest-xdist carries it to the controller
    return report


class Collation:
    """Writes the one report of the run, wherever its tests ran."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._parts: list[str] = []
        self._notes: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if part := getattr(report, "oracle", None):
            self._parts.append(part)

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if self._parts:
            report = parts.whole(self._parts)
            report.interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
            Recorder(self._out).write(report)
            self._notes = [gone_text(report), f"oracle report: {self._out / 'report.json'}"]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for note in filter(None, self._notes):
            terminalreporter.write_line(note)


class Kernels(pytest.Collector):
    """The kernels of the targets. Their workers last as long as pytest does."""

    def collect(self) -> Iterator[pytest.Item]:
        given = {name: self.config.getoption(f"oracle_{name}") for name in (*_FLAGS, *_SWITCHES)}
        processes = getattr(self.config, "workerinput", {}).get("workercount", 1)
        if given["jobs"] is None:
            given["jobs"] = max(Settings().workers // processes, 1)
        try:
            settings = settings_of(
                **{name: value for name, value in given.items() if value is not None}
            )
            nursery = Nursery(python=settings.python)
            self.config.add_cleanup(nursery.close)
            candidates = Survey(nursery, settings).candidates(
                self.config.getoption("oracle_target")
            )
        except UsageError as error:
            raise self.CollectError(f"oracle: {error}") from None
        for candidate in candidates:
            if candidate.report.verdict == "load_error":
                raise self.CollectError(verdict_text(candidate.report))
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
                item.laws, item.order = laws, order
                item.seconds = settings.seconds * processes / len(candidates) / len(laws)
                if interpreted or law == COMPILES:
                    item.add_marker("interpreted" if interpreted else "compiled")
                elif candidate.device not in (None, "cpu"):
                    item.add_marker("tpu" if candidate.device == "tpu" else "gpu")
                yield item


class LawTest(pytest.Item):
    """The cases that `oracle check` gives one kernel for one law."""

    laws: Sequence[str] = ()  # all of its kernel's
    order = 0  # of its kernel
    seconds = 0.0  # its share of `--oracle-time`
    part: str | None = None  # its report, once it has run

    def __init__(self, *, candidate: Candidate, law: str, settings: Settings, **node: Any) -> None:
        super().__init__(**node)
        self.candidate = candidate
        self.law = law
        self.settings = replace(settings, law=law)

    def runtest(self) -> None:
        folder = re.sub(r"[^\w.]+", "-", self.name).strip("-.")
        out = Path(self.config.getoption("oracle_out")) / folder
        report = self._search(out)
        self.part = parts.packed(
            replace(report, scope=self.settings.focus.scope), self.law, self.laws, self.order
        )
        (kernel,) = report.kernels
        unfit = self.candidate.subject is None and not self.settings.require_hardware
        if unfit or kernel.reason == NO_SHARE:
            pytest.skip(f"not checked: {kernel.reason}")
        if not report.passed:
            if kernel.unexpected and self.settings.fail_fast:
                self.session.shouldfail = "stopping at the first finding"
            findings = [finding_text(kernel, finding, out) for finding in kernel.findings]
            pytest.fail(
                "\n\n".join([*findings, verdict_text(kernel), *report.errors]), pytrace=False
            )
        if kernel.findings:
            pytest.xfail(printable("; ".join(f"{f.cause}: {f.known}" for f in kernel.findings)))

    def _search(self, out: Path) -> Report:
        subject = self.candidate.subject and replace(self.candidate.subject, settings=self.settings)
        candidate = replace(
            self.candidate, report=copy.deepcopy(self.candidate.report), subject=subject
        )
        recorder, report = Recorder(out), run.new_report(self.settings, ONE_LAW)
        run.each_kernel(
            [candidate], report, recorder, lambda each: run.search(each, recorder, self.seconds)
        )
        if report.interrupted:
            raise KeyboardInterrupt
        return report

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, f"oracle {self.name}"
