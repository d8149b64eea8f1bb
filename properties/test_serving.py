"""After each step of a serving engine, attention equals dense attention over each history."""

from collections import Counter

import pytest

import oracle
from oracle.report.text import finding_text
from oracle.scenarios.serving.machine import SpeculatingEngine, hybrid_tour, lives, tour
from oracle.scenarios.serving.scheduler import GOALS, Scheduler, playable


def test_our_triton_kernels_serve():
    pytest.importorskip("triton")
    parts = [f"triton:{name}" for name in ("cache_write", "paged_attention", "copy_pages")]
    report = oracle.check_serving(parts, effort="quick")
    (kernel,) = report.kernels
    assert report.passed, [*report.errors, *(finding_text(kernel, f) for f in kernel.findings)]
    assert set(kernel.reached) >= set(GOALS)


@pytest.mark.parametrize("page_size", [3, 4, 16, 48, 256])
def test_the_tour_takes_every_kind_of_step(page_size):
    scheduler = Scheduler(page_size, 1)
    assert playable(Scheduler(page_size, 1), tour(page_size)) == tour(page_size)
    assert set().union(*(scheduler.apply(step).events for step in tour(page_size))) == set(GOALS)
    assert playable(Scheduler(page_size, 1), hybrid_tour(page_size)) == hybrid_tour(page_size)


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_each_request_finds_its_own_history_in_its_pages(page_size):
    """The scheduler is the premise of every finding, so it is held to a model without tensors."""
    events = Counter()

    def follow(steps):
        twin, pool, swap, history = Scheduler(page_size, 7), {}, {}, {}

        def slot(name, position):
            return twin.tables[name][position // page_size], position % page_size

        for step in steps:
            verb, request, tokens = step
            assert twin.allows(step)
            work = twin.apply(step)
            events.update([*work.events, *{verb} & {"reject"}])
            source = swap if verb == "swap in" else pool
            target = swap if verb == "swap out" else pool
            for old, new in work.copies:
                target[new] = dict(source[old])
            for page in work.freed:
                del pool[page]
            for name, count in tokens.items():
                if verb == "fork":
                    history[name] = history[request][:count]
                elif verb == "reject":
                    history[name] = history[name][:-count]
                for _ in range(count if verb == "run" else 0):
                    page, row = slot(name, len(history.setdefault(name, [])))
                    history[name].append(token := object())
                    pool.setdefault(page, {})[row] = token
            for name in twin.tables:
                slots = (slot(name, position) for position in range(twin.lengths[name]))
                assert [pool[page][row] for page, row in slots] == history[name]
            assert twin.null_page not in pool

    for steps in lives(lambda: SpeculatingEngine(Scheduler(page_size, 7)), 20, seed=0):
        follow(steps)
    assert set(events) == {*GOALS, "reject"} - ({"a copy on write"} if page_size == 1 else set())
