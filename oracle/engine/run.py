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
from oracle.engine.foresight import WorkerWithSpare
from oracle.engine.fork_server import ForkServer, OurError
from oracle.engine.listener import Listener
from oracle.engine.sanitizer import beside_the_search
from oracle.engine.settings import Settings
from oracle.engine.side_by_side import InTurn, side_by_side
from oracle.engine.verdict import CannotRun, give

A_REPLAY = "a replay"


def check(
    targets: Iterable[object],
    settings: Settings,
    listener: Listener,
    focus: Focus | None = None,
    fork_server: ForkServer | None = None,
) -> Report:
    """Search every kernel of these targets. Ctrl-C gives a report of what was done by then."""
    if settings.debug:
        raise UsageError("debug is for a replay: check first, and replay the case that fails")
    deadline, focus = time.monotonic() + settings.seconds, focus or Focus()
    scope = ONE_LAW if settings.law else focus.scope
    with session(settings, scope, focus, fork_server) as (report, finder):
        search_all(finder.candidates(targets), report, settings, listener, deadline)
    focus.conclude(report)
    return report


def search_all(
    kernels: list[FoundKernel],
    report: Report,
    settings: Settings,
    listener: Listener,
    deadline: float,
) -> None:
    """At once, unless the first finding or the time that is left depends on their order."""
    if settings.fail_fast or settings.seconds or settings.workers == 1:
        left = deadline - time.monotonic()
        each_kernel(kernels, report, listener, lambda x, time: search(x, listener, time), left)
        return
    _list(kernels, report, listener)
    in_turn = InTurn(listener)

    def examine(kernel: FoundKernel) -> None:
        if not report.interrupted:
            with _recorded(report), _unjudged(kernel.report):
                search(kernel, in_turn)

    def finish(kernel: FoundKernel) -> None:
        _finish(kernel.report, report, in_turn)

    side_by_side(kernels, report, examine, finish, settings.workers)
    report.settle_known()


def search(kernel: FoundKernel, listener: Listener, seconds: float = 0) -> None:
    """After its plan, the search goes on until `seconds` have passed."""
    spec = kernel.runnable
    worker = Worker(spec) if spec.on_cpu else WorkerWithSpare(spec)
    with beside_the_search(spec, kernel.report, listener), worker:
        Check(worker, kernel.report, listener, seconds).run()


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
    settings: Settings,
    scope: str | None = "not a check",
    focus: Focus | None = None,
    fork_server: ForkServer | None = None,
) -> Iterator[tuple[Report, KernelFinder]]:
    """A report to fill, and workers to fill it with. The report records how the run ended."""
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        fork_server = fork_server or stack.enter_context(ForkServer(python=settings.python))
        report = new_report(settings, scope)
        with _recorded(report):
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
    _list(kernels, report, listener)
    for kernel in kernels:
        own = kernel.report
        if kernel.spec and not report.interrupted:
            if kernel.spec.settings.fail_fast and any(each.unexpected for each in report.kernels):
                give(own, "not_run", "the run stopped at the first finding")
            else:
                with _recorded(report), _unjudged(own):
                    examine(kernel, (deadline - time.monotonic()) / waiting)
                waiting -= 1
        _finish(own, report, listener)
    report.settle_known()


def _list(kernels: list[FoundKernel], report: Report, listener: Listener) -> None:
    report.kernels += [each.report for each in kernels]
    for own in report.kernels:
        if own.op:
            own.sources[digests.OP + own.op] = digests.of_op(own.op)
    listener.listed(report)


def _finish(own: KernelReport, report: Report, listener: Listener) -> None:
    if own.verdict in ("not_run", "load_error") and own.mode == "hardware":
        own.mode = None
    listener.finished(own, report)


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
