"""The life of a serving engine: one fixed tour, and a Hypothesis state machine."""

from __future__ import annotations

from collections.abc import Callable
from string import ascii_uppercase
from typing import cast

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from oracle.scenarios.serving.scheduler import MAX_REQUESTS, Scheduler, Step

MOST_STEPS = 24


class ServingEngine(RuleBasedStateMachine):
    """Each rule is one step, which is added to `steps`."""

    def __init__(self, scheduler: Scheduler, forks: bool = True) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.forks = forks
        self.steps: list[Step] = []
        self._names = (letter * n for n in range(1, 99) for letter in ascii_uppercase)

    @property
    def has_room(self) -> bool:
        return len(self.scheduler.lengths) < MAX_REQUESTS

    @property
    def running(self) -> list[str]:
        """The requests in the pool that can still grow."""
        scheduler = self.scheduler
        return [name for name in scheduler.tables if scheduler.lengths[name] < scheduler.max_len]

    @precondition(lambda self: self.has_room)
    @rule(data=st.data())
    def admit(self, data: st.DataObject) -> None:
        self._prefill(data, next(self._names))

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def prefill(self, data: st.DataObject) -> None:
        self._prefill(data, data.draw(st.sampled_from(self.running)))

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def decode(self, data: st.DataObject) -> None:
        order = data.draw(st.permutations(self.running))
        waiting = data.draw(st.integers(0, len(order) - 1))
        self._take(Step("run", tokens=dict.fromkeys(order[waiting:], 1)))

    @precondition(lambda self: self.forks and self.has_room and self.scheduler.tables)
    @rule(data=st.data())
    def fork(self, data: st.DataObject) -> None:
        """All of the parent, as for parallel sampling, or whole pages, as from a prefix cache."""
        parent, page = self._resident(data), self.scheduler.page_size
        length = self.scheduler.lengths[parent]
        kept = data.draw(st.just(length) | st.sampled_from([length, *range(page, length, page)]))
        self._take(Step("fork", parent, {next(self._names): kept}))

    @precondition(lambda self: self.scheduler.tables)
    @rule(data=st.data())
    def swap_out(self, data: st.DataObject) -> None:
        self._take(Step("swap out", self._resident(data)))

    @precondition(lambda self: self.scheduler.swapped)
    @rule(data=st.data())
    def swap_in(self, data: st.DataObject) -> None:
        self._take(Step("swap in", data.draw(st.sampled_from(list(self.scheduler.swapped)))))

    @precondition(lambda self: self.scheduler.tables)
    @rule(data=st.data())
    def free(self, data: st.DataObject) -> None:
        self._take(Step("free", self._resident(data)))

    def _prefill(self, data: st.DataObject, name: str) -> None:
        """A chunk that often ends at the edge of a page, in one batch with others' decodes."""
        page, length = self.scheduler.page_size, self.scheduler.lengths.get(name, 0)
        most = min(self.scheduler.max_len - length, 3 * max(page, 8))
        edges = [n for n in range(1, most + 1) if (length + n + 1) % page < 3]
        count = data.draw(st.integers(1, most) | st.sampled_from(edges or [most]))
        decodes = [other for other in self.running if other != name and data.draw(st.booleans())]
        batch = data.draw(st.permutations([(name, count), *((other, 1) for other in decodes)]))
        self._take(Step("run", tokens=dict(batch)))

    def _resident(self, data: st.DataObject) -> str:
        return data.draw(st.sampled_from(list(self.scheduler.tables)))

    def _take(self, step: Step) -> None:
        self.scheduler.apply(step)
        self.steps.append(step)


class SpeculatingEngine(ServingEngine):
    """The last tokens of a run may have been drafts, of which it rejects some."""

    @precondition(lambda self: any(self.scheduler.drafts.values()))
    @rule(data=st.data())
    def reject(self, data: st.DataObject) -> None:
        drafts = self.scheduler.drafts
        name = data.draw(st.sampled_from([name for name in drafts if drafts[name]]))
        self._take(Step("reject", name, {name: data.draw(st.integers(1, drafts[name]))}))


def lives(engine: Callable[[], ServingEngine], count: int, seed: int) -> list[list[Step]]:
    """The steps of so many lives, after a first one of a single step."""
    lived: list[list[Step]] = []

    def begin() -> ServingEngine:
        lived.append((made := engine()).steps)
        return made

    settings = hypothesis.settings(
        max_examples=count + 1,
        stateful_step_count=MOST_STEPS,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    factory = cast(type[ServingEngine], hypothesis.seed(seed)(begin))  # any callable will do
    run_state_machine_as_test(factory, settings=settings)
    return lived


def tour(page_size: int) -> list[Step]:
    """Every kind of step, in an order that reuses pages under other owners."""
    page = min(page_size, 700)
    return [
        Step("run", tokens={"A": page + 1}),
        Step("run", tokens={"A": max(page, 2), "B": 3}),
        Step("run", tokens={"A": 1, "B": 1}),
        Step("fork", "A", {"C": page + max(page, 2) + 2}),
        Step("run", tokens={"C": 1, "A": 1}),
        Step("fork", "A", {"D": page}),
        Step("swap out", "A"),
        Step("run", tokens={"D": 2, "B": page}),
        Step("free", "C"),
        Step("swap in", "A"),
        Step("free", "B"),
        Step("run", tokens={"E": page + 2, "A": 1}),
        Step("run", tokens={"A": 1, "D": 1, "E": 1}),
    ]


def hybrid_tour(page_size: int) -> list[Step]:
    """The tour goes on, with short runs that any kernel of a recurrent layer takes."""
    return [
        *tour(page_size),
        Step("run", tokens={"A": 3, "D": 2, "E": 3}),
        Step("reject", "A", {"A": 2}),
        Step("reject", "E", {"E": 1}),
        Step("fork", "E", {"F": min(page_size, 700) + 5}),
        Step("run", tokens={"F": 1, "A": 1, "E": 1}),
        Step("fork", "E", {"G": min(page_size, 700) + 6}),
        Step("run", tokens={"G": 2, "D": 3}),
        Step("free", "D"),
        Step("free", "F"),
        Step("run", tokens={"H": 1, "I": 2, "G": 1}),
    ]
