"""One run of a scenario over some targets, from the survey to the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oracle.core.results import Report, SavedCase
from oracle.declare import COLLECTIVES, UsageError
from oracle.engine.listener import Listener
from oracle.engine.replay import replay as replay_op
from oracle.engine.run import each_kernel, session
from oracle.engine.settings import Settings
from oracle.engine.survey import FoundKernel
from oracle.engine.targets import recorded
from oracle.scenarios.ranks import search as on_ranks
from oracle.scenarios.search import Search
from oracle.scenarios.serving import search as on_a_pool


def serving(specs: Iterable[Any], settings: Settings, listener: Listener) -> Report:
    """Play a serving engine against each write and attention of these targets."""
    with session(settings, None) as (report, survey):
        _each(on_a_pool.searches(survey, specs, listener), report, listener, Search.run)
    return report


def ranks(
    specs: Iterable[Any], settings: Settings, listener: Listener, sizes: Sequence[int] = ()
) -> Report:
    """Run the collectives of these targets on groups of each size."""
    sizes = on_ranks.checked_sizes(sizes)
    with session(settings, None) as (report, survey):
        _each(on_ranks.searches(survey, specs, listener, sizes), report, listener, Search.run)
    return report


def replay(saved: SavedCase, specs: list[Any], settings: Settings, listener: Listener) -> Report:
    """Run a saved case again, be it a scenario's or an op's."""
    if saved.op not in (on_a_pool.NAME, *COLLECTIVES):
        return replay_op(saved, specs, settings, listener)
    if settings.debug:
        raise UsageError(f"--debug takes one kernel's case, and {saved.source} is a scenario's")
    if not specs and not saved.target:
        raise UsageError(f"{saved.source} names no target; give one with --target")
    with session(settings, "a replay") as (report, survey):
        if saved.op == on_a_pool.NAME:
            place, _, names = recorded(saved.target or "").rpartition(":")
            specs = specs or [f"{place}:{name}" for name in names.split("+")]
            found = on_a_pool.searches(survey, specs, listener)
        else:
            found = on_ranks.searches(survey, specs or [recorded(saved.target or "")], listener, ())
        _each(found, report, listener, lambda search: search.replay(saved.trial))
    return report


def _each(
    found: list[Search | FoundKernel],
    report: Report,
    listener: Listener,
    act: Callable[[Search], None],
) -> None:
    """A bare candidate is one that cannot run."""
    searches = {id(each.candidate): each for each in found if isinstance(each, Search)}
    candidates = [each.candidate if isinstance(each, Search) else each for each in found]
    each_kernel(candidates, report, listener, lambda each: act(searches[id(each)]))
