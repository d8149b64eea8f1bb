"""One run of a scenario over some targets, from finding their kernels to the report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from oracle.core.results import KernelReport, Report, SavedCase
from oracle.declare import COLLECTIVES, UsageError
from oracle.engine import replay as of_an_op
from oracle.engine.client import Worker
from oracle.engine.finder import FoundKernel, KernelFinder
from oracle.engine.listener import Listener
from oracle.engine.run import A_REPLAY, each_kernel, session
from oracle.engine.search import Search
from oracle.engine.settings import Settings
from oracle.scenarios.ranks import search as on_ranks
from oracle.scenarios.serving import search as on_a_pool

Targets = Sequence[object]


def serving(targets: Targets, settings: Settings, listener: Listener) -> Report:
    """Play a serving engine against each write and attention of these targets."""
    return _run(on_a_pool.find, on_a_pool.ServingSearch, targets, settings, listener)


def ranks(
    targets: Targets, settings: Settings, listener: Listener, sizes: Sequence[int] = ()
) -> Report:
    """Run the collectives of these targets on groups of each size."""
    search = functools.partial(on_ranks.RanksSearch, on_ranks.checked_sizes(sizes))
    return _run(on_ranks.find, search, targets, settings, listener)


def replay(saved: SavedCase, targets: Targets, settings: Settings, listener: Listener) -> Report:
    """Run a saved case again, be it a scenario's or an op's."""
    if saved.op not in (on_a_pool.NAME, *COLLECTIVES):
        return of_an_op.replay(saved, targets, settings, listener)
    if settings.debug:
        raise UsageError(f"--debug takes one kernel's case, and {saved.source} is a scenario's")
    if not targets:
        place, colon, names = of_an_op.origin(saved).rpartition(":")
        targets = [f"{place}{colon}{name}" for name in names.split("+")]
    find = on_a_pool.find if saved.op == on_a_pool.NAME else on_ranks.find
    search = functools.partial(of_an_op.Replay, [saved])
    return _run(find, search, targets, settings, listener, A_REPLAY)


def _run(
    find: Callable[[KernelFinder, Targets], list[tuple[FoundKernel, Worker | None]]],
    search: Callable[[Worker, KernelReport, Listener, float], Search],
    targets: Targets,
    settings: Settings,
    listener: Listener,
    scope: str | None = None,
) -> Report:
    """`find` gives each kernel with its worker, if it can run."""
    if settings.model or settings.inputs:
        raise UsageError("model and inputs are for a check of single kernels, and not a scenario")
    with session(settings, scope) as (report, finder):
        found = find(finder, targets)
        workers = {id(kernel): worker for kernel, worker in found if worker}

        def examine(kernel: FoundKernel, seconds: float) -> None:
            with workers[id(kernel)] as worker:
                search(worker, kernel.report, listener, seconds).run()

        each_kernel([kernel for kernel, _ in found], report, listener, examine, settings.seconds)
    return report
