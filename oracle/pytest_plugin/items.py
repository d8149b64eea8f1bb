"""The tests that the plugin adds: one for each kernel and law."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pytest

from oracle.api import settings_of
from oracle.core.results import COMPILES, NO_SHARE, ONE_LAW, KernelReport, Report
from oracle.declare import UsageError
from oracle.engine import run
from oracle.engine.finder import Focus, FoundKernel, KernelFinder, preview
from oracle.engine.fork_server import ForkServer
from oracle.engine.settings import FLAGS, Settings
from oracle.recorder import Recorder
from oracle.report import parts
from oracle.report.text import finding_text, printable, verdict_text
from oracle.traffic import run as traffic

OPTIONS = [name for name in FLAGS if name != "debug"]
_COMPILED_ONLY = "it can only be compiled here; --oracle-compile-only accepts that"


@functools.cache
def focus_from(config: pytest.Config) -> Focus:
    """Made once, since reading a model takes seconds and its focus learns from the kernels."""
    return traffic.focus(config.getoption("oracle_model"), config.getoption("oracle_inputs"))


def settings_from(config: pytest.Config) -> Settings:
    given = {name: config.getoption(f"oracle_{name}") for name in OPTIONS}
    if given["jobs"] is None:
        given["jobs"] = max(Settings().workers // _processes(config), 1)
    return settings_of(**{name: value for name, value in given.items() if value is not None})


def _processes(config: pytest.Config) -> int:
    return getattr(config, "workerinput", {}).get("workercount", 1)


class Kernels(pytest.Collector):
    """The kernels of the targets. Their workers last as long as pytest does."""

    refused = False  # whether a flag was
    unloadable: str | None = None  # the report, if a target did not load

    def collect(self) -> Iterator[pytest.Item]:
        try:
            settings, focus = settings_from(self.config), focus_from(self.config)
            fork_server = ForkServer(python=settings.python)
            self.config.add_cleanup(fork_server.close)
            candidates = KernelFinder(fork_server, settings, focus).candidates(
                self.config.getoption("oracle_target")
            )
            previews = [preview(x.spec) if x.spec else (False, ["runs"]) for x in candidates]
        except UsageError as error:
            self.refused = True
            raise self.CollectError(f"oracle: {error}") from None
        for candidate in candidates:
            if candidate.report.verdict == "load_error":
                self.unloadable = _unrun(candidates, self.config)
                raise self.CollectError(verdict_text(candidate.report))
        processes, announcement = _processes(self.config), self._announce()
        for order, candidate in enumerate(candidates):
            kernel, (interpreted, laws) = candidate.report, previews[order]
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

    def _announce(self) -> Iterator[str]:
        """The kernels whose tests were selected. The first test that starts takes them along."""
        tests = (item for item in self.session.items if isinstance(item, LawTest))
        yield _unrun(list({test.order: test.candidate for test in tests}.values()), self.config)


def _unrun(candidates: Sequence[FoundKernel], config: pytest.Config) -> str:
    report = run.new_report(settings_from(config), focus_from(config).scope)
    return parts.packed(replace(report, kernels=[each.report for each in candidates]))


class LawTest(pytest.Item):
    """The cases that `oracle check` gives one kernel for one law."""

    laws: Sequence[str] = ()  # all of its kernel's
    order = 0  # of its kernel
    seconds = 0.0  # its share of `--oracle-time`
    announcement: Iterator[str] = iter(())
    part: str | None = None  # its report, once it has run

    def __init__(
        self, name: str, parent: Kernels, candidate: FoundKernel, law: str, settings: Settings
    ) -> None:
        super().__init__(name, parent)
        self.candidate = candidate
        self.law = law
        # The search finds out by itself that a kernel only compiles, and then has no other law.
        self.settings = replace(settings, law=None if law == COMPILES else law)

    def runtest(self) -> None:
        folder = re.sub(r"[^\w.]+", "-", self.name).strip("-.")
        out = Path(self.config.getoption("oracle_out")) / folder[-200:]
        report = self._search(out)
        self.part = parts.packed(
            replace(report, scope=focus_from(self.config).scope), self.law, self.laws, self.order
        )
        (kernel,) = report.kernels
        unfit = self.candidate.spec is None and not self.settings.require_hardware
        if unfit or kernel.reason == NO_SHARE:
            pytest.skip(f"not checked: {kernel.reason}")
        compiled = kernel.mode == "compiled only" and not self.settings.compile_only
        if compiled and not kernel.findings and not report.errors:
            pytest.skip(f"not checked: {_COMPILED_ONLY}")
        if not report.passed:
            if kernel.unexpected and self.settings.fail_fast:
                self.session.shouldfail = "stopping at the first finding"
            pytest.fail(failure_text(kernel, report, out), pytrace=False)
        if kernel.laws.get(self.law) == 0:
            pytest.skip("not checked: no case could prove this law")
        if kernel.findings:
            pytest.xfail(printable("; ".join(f"{f.cause}: {f.known}" for f in kernel.findings)))

    def _search(self, out: Path) -> Report:
        spec = self.candidate.spec and replace(self.candidate.spec, settings=self.settings)
        candidate = replace(self.candidate, report=copy.deepcopy(self.candidate.report), spec=spec)
        recorder, report = Recorder(out, out.parent), run.new_report(self.settings, ONE_LAW)
        run.each_kernel(
            [candidate], report, recorder, lambda each, _: run.search(each, recorder, self.seconds)
        )
        recorder.write(report)
        if report.interrupted:
            raise KeyboardInterrupt
        return report

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, f"oracle {self.name}"


def failure_text(kernel: KernelReport, report: Report, out: Path) -> str:
    """The short summary shows how this begins, so what is known comes last."""
    known = [finding for finding in kernel.findings if finding.known is not None]
    new, old = ([finding_text(kernel, x, out) for x in each] for each in (kernel.unexpected, known))
    return "\n\n".join([*new, *report.errors, verdict_text(kernel), *old])
