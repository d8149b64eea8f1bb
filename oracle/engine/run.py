"""One run over some targets, from the survey to the report."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import oracle
from oracle.core import digests
from oracle.core.results import MATCHES, ONE_LAW, Report
from oracle.declare import UsageError
from oracle.engine.fork_server import ForkServer, OurError
from oracle.engine.listener import Listener
from oracle.engine.sanitize import sanitize
from oracle.engine.search import Search
from oracle.engine.settings import Settings
from oracle.engine.survey import FoundKernel, Survey


def check(specs: Iterable[Any], settings: Settings, listener: Listener) -> Report:
    """Search every kernel of these targets. Ctrl-C gives a report of what was done by then."""
    if settings.debug:
        raise UsageError("debug is for a replay: check first, and replay the case that fails")
    deadline = time.monotonic() + settings.seconds
    with session(settings, scope=ONE_LAW if settings.law else None) as (report, survey):
        candidates = survey.candidates(specs)
        waiting = sum(bool(each.subject) for each in candidates)

        def examine(candidate: FoundKernel) -> None:
            nonlocal waiting
            seconds, waiting = (deadline - time.monotonic()) / waiting, waiting - 1
            search(candidate, listener, seconds)

        each_kernel(candidates, report, listener, examine)
    report.settle_known()
    settings.focus.conclude(report)
    return report


def search(candidate: FoundKernel, listener: Listener, seconds: float = 0) -> None:
    """After its plan, the search goes on until `seconds` have passed."""
    assert candidate.subject
    Search(candidate.subject, candidate.report, listener, seconds).run()
    settings = candidate.subject.settings
    first_part = settings.law in (None, MATCHES) and settings.part[0] == 1
    if settings.sanitize and first_part and candidate.report.cases:
        sanitize(candidate.subject, candidate.report, listener)


def new_report(settings: Settings, scope: str | None = None) -> Report:
    number, shards = settings.part
    return Report(
        oracle=oracle.__version__,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        effort=settings.effort,
        seed=settings.seed,
        checks=digests.of_checks(),
        shard=f"{number}/{shards}" if shards > 1 else None,
        scope=scope or settings.focus.scope,
    )


@contextlib.contextmanager
def session(
    settings: Settings, scope: str | None = "not a check"
) -> Iterator[tuple[Report, Survey]]:
    """A report to fill, and workers to fill it with. The report records how the run ended."""
    started, report = time.monotonic(), new_report(settings, scope)
    with ForkServer(python=settings.python) as fork_server, _recorded(report):
        survey = Survey(fork_server, settings)
        yield report, survey
        report.environment = survey.environment["versions"]
    report.seconds = round(time.monotonic() - started, 2)


def each_kernel(
    candidates: list[FoundKernel],
    report: Report,
    listener: Listener,
    examine: Callable[[FoundKernel], None],
) -> None:
    """Whatever happens to one kernel, the next gets its turn."""
    report.kernels += [each.report for each in candidates]
    for kernel in report.kernels:
        if kernel.op:
            kernel.sources[digests.OP + kernel.op] = digests.of_op(kernel.op)
    listener.surveyed(report)
    for candidate in candidates:
        kernel = candidate.report
        if candidate.subject and not report.interrupted:
            if candidate.subject.settings.fail_fast and any(
                each.unexpected for each in report.kernels
            ):
                kernel.reason = "the run stopped at the first finding"
            else:
                with _recorded(report), _unloadable(candidate):
                    examine(candidate)
        if kernel.verdict in ("not_run", "load_error") and kernel.mode == "hardware":
            kernel.mode = None
        listener.finished(kernel, report)


@contextlib.contextmanager
def _recorded(report: Report) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        report.interrupted = True
    except UsageError:
        raise
    except OurError as error:
        report.errors.append(str(error))
    except Exception:
        report.errors.append(traceback.format_exc())


@contextlib.contextmanager
def _unloadable(candidate: FoundKernel) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        kernel = candidate.report
        kernel.verdict, kernel.reason = "fail" if kernel.unexpected else "load_error", str(error)
