"""`pytest --oracle-target T`: one test for each kernel and law. Without the flag it adds none."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pytest

from oracle.api import Recorder
from oracle.declare import UsageError
from oracle.engine import run
from oracle.engine.nursery import Nursery
from oracle.engine.settings import HELP, Settings
from oracle.engine.survey import Candidate, Survey, preview
from oracle.report.text import finding_text, verdict_text

MARKERS = {
    "gpu": "runs a kernel on a GPU",
    "tpu": "runs a kernel on a TPU",
    "interpreted": "runs a kernel in an interpreter, which is no evidence about hardware",
}
_FLAGS = {
    "op": str,
    "effort": str,
    "seed": int,
    "jobs": int,
    "timeout": float,
    "compile_timeout": float,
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


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.getoption("oracle_target"):
        report.result.append(Kernels.from_parent(collector, name="oracle", nodeid="oracle"))
    return report


class Kernels(pytest.Collector):
    """The kernels of the targets. Their workers last as long as pytest does."""

    def collect(self) -> Iterator[pytest.Item]:
        given = {
            each.name: self.config.getoption(f"oracle_{each.name}", None)
            for each in fields(Settings)
        }
        try:
            settings = Settings(
                **{name: value for name, value in given.items() if value is not None}
            )
            nursery = Nursery()
            self.config.add_cleanup(nursery.close)
            candidates = Survey(nursery, settings).candidates(
                self.config.getoption("oracle_target")
            )
        except UsageError as error:
            raise self.CollectError(f"oracle: {error}") from None
        for candidate in candidates:
            if candidate.report.verdict == "load_error":
                raise self.CollectError(verdict_text(candidate.report))
        for candidate in candidates:
            interpreted, laws = (
                preview(candidate.subject) if candidate.subject else (False, ["runs"])
            )
            for law in laws:
                kernel = candidate.report
                name = f"{kernel.target}:{kernel.name}[{law}]"
                item = LawTest.from_parent(
                    self, name=name, candidate=candidate, law=law, settings=settings
                )
                if interpreted:
                    item.add_marker("interpreted")
                elif candidate.device not in (None, "cpu"):
                    item.add_marker("tpu" if candidate.device == "tpu" else "gpu")
                yield item


class LawTest(pytest.Item):
    """The cases that `oracle check` gives one kernel for one law."""

    def __init__(self, *, candidate: Candidate, law: str, settings: Settings, **node: Any) -> None:
        super().__init__(**node)
        self.candidate = candidate
        self.settings = replace(settings, law=law)

    def runtest(self) -> None:
        kernel, subject = copy.deepcopy(self.candidate.report), self.candidate.subject
        if subject is None:
            if self.settings.require_hardware:
                pytest.fail(verdict_text(kernel), pytrace=False)
            pytest.skip(f"not checked: {kernel.reason}")
        out = Path(self.config.getoption("oracle_out")) / re.sub(r"[^\w.]+", "-", self.name).strip(
            "-."
        )
        recorder, report = Recorder(out), run.new_report(self.settings)
        candidate = replace(
            self.candidate, report=kernel, subject=replace(subject, settings=self.settings)
        )
        run.each_kernel([candidate], report, recorder, lambda each: run.search(each, recorder))
        if report.interrupted:
            raise KeyboardInterrupt
        if not report.passed:
            if kernel.findings and self.settings.fail_fast:
                self.session.shouldfail = "stopping at the first finding"
            findings = [finding_text(kernel, finding, out) for finding in kernel.findings]
            pytest.fail(
                "\n\n".join([*findings, verdict_text(kernel), *report.errors]), pytrace=False
            )

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, f"oracle {self.name}"
