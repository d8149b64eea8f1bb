"""One run over some targets, from finding their kernels to the report."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime

import oracle
from oracle.core import digests
from oracle.core.results import ONE_LAW, KernelReport, Report
from oracle.declare import UsageError
from oracle.engine.check import Check
from oracle.engine.client import Worker
from oracle.engine.finder import Focus, FoundKernel, KernelFinder
from oracle.engine.fork_server import ForkServer, OurError
from oracle.engine.listener import Listener
from oracle.engine.sanitize import sanitize
from oracle.engine.settings import Settings
from oracle.engine.verdict import CannotRun, give

A_REPLAY = "a replay"


def check(
    targets: Iterable[object], settings: Settings, listener: Listener, focus: Focus | None = None
) -> Report:
    """Search every kernel of these targets. Ctrl-C gives a report of what was done by then."""
    if settings.debug:
        raise UsageError("debug is for a replay: check first, and replay the case that fails")
    deadline, focus = time.monotonic() + settings.seconds, focus or Focus()
    with session(settings, ONE_LAW if settings.law else focus.scope, focus) as (report, finder):
        kernels = finder.candidates(targets)
        left = deadline - time.monotonic()
        each_kernel(kernels, report, listener, lambda x, time: search(x, listener, time), left)
    focus.conclude(report)
    return report


def search(kernel: FoundKernel, listener: Listener, seconds: float = 0) -> None:
    """After its plan, the search goes on until `seconds` have passed."""
    spec = kernel.runnable
    with Worker(spec) as worker:
        Check(worker, kernel.report, listener, seconds).run()
    if spec.settings.sanitize and spec.settings.leads and kernel.report.cases:
        sanitize(spec, kernel.report, listener)


def new_report(settings: Settings, scope: str | None = None) -> Report:
    number, shards = settings.part
    return Report(
        oracle=oracle.__version__,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        effort=settings.effort,
        seed=settings.seed,
        checks=digests.of_checks(),
        shard=f"{number}/{shards}" if shards > 1 else None,
        scope=scope,
    )


@contextlib.contextmanager
def session(
    settings: Settings, scope: str | None = "not a check", focus: Focus | None = None
) -> Iterator[tuple[Report, KernelFinder]]:
    """A report to fill, and workers to fill it with. The report records how the run ended."""
    started, report = time.monotonic(), new_report(settings, scope)
    with ForkServer(python=settings.python) as fork_server, _recorded(report):
        finder = KernelFinder(fork_server, settings, focus)
        yield report, finder
        report.environment = finder.environment.versions
    report.seconds = round(time.monotonic() - started, 2)


def each_kernel(
    kernels: list[FoundKernel],
    report: Report,
    listener: Listener,
    examine: Callable[[FoundKernel, float], None],
    seconds: float = 0,
) -> None:
    """Whatever happens to one kernel, the next gets its turn, and its share of the `seconds`."""
    deadline, waiting = time.monotonic() + seconds, sum(bool(each.spec) for each in kernels)
    report.kernels += [each.report for each in kernels]
    for own in report.kernels:
        if own.op:
            own.sources[digests.OP + own.op] = digests.of_op(own.op)
    listener.listed(report)
    for kernel in kernels:
        own = kernel.report
        if kernel.spec and not report.interrupted:
            if kernel.spec.settings.fail_fast and any(each.unexpected for each in report.kernels):
                give(own, "not_run", "the run stopped at the first finding")
            else:
                with _recorded(report), _unjudged(own):
                    examine(kernel, (deadline - time.monotonic()) / waiting)
                waiting -= 1
        if own.verdict in ("not_run", "load_error") and own.mode == "hardware":
            own.mode = None
        listener.finished(own, report)
    report.settle_known()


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
def _unjudged(kernel: KernelReport) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        give(kernel, "load_error", str(error))
    except CannotRun as error:
        give(kernel, "not_run", str(error))
