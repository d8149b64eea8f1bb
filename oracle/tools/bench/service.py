"""In a worker: what `oracle bench` asks of one kernel. Each function is a request."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable
from itertools import count, islice
from typing import Any

import torch

from oracle.core.bench import Bench, Launch
from oracle.core.case import Case
from oracle.core.compare import Score
from oracle.core.memory import Memory
from oracle.core.paged.case import PagedCase
from oracle.core.results import Outcome, Recipe
from oracle.declare import Unsupported
from oracle.engine.worker.runner import Interpreted
from oracle.engine.worker.service import Json, Service
from oracle.runtimes import compiled
from oracle.scenarios.judging import judged
from oracle.tools.bench import chains, clock, judging
from oracle.tools.bench.clock import Chain

_CACHES = 8  # the sets of inputs together are so many times the device's cache
_HOST_CACHE = 2**24


def ceilings(service: Service, device: str, dtypes: list[str]) -> Json:
    return clock.ceilings(device, dtypes)


def declared(service: Service, kernel: str) -> Json:
    op = _desk(service, kernel).op
    return [op.name, op.options.dtypes, op.options.cache_dtypes, op.options.page_sizes]


def fitted(service: Service, kernel: str, cases: list[Recipe]) -> Json:
    """The cases with the scalars that the kernel cannot be told, and why it refuses them."""
    desk = _desk(service, kernel)
    parsed = [desk.fit(desk.op.parse(case)) for case in cases]
    return [case.to_json() for case in parsed], desk.refusal(parsed[-1])


def describe(service: Service, kernel: str, case: Recipe) -> str:
    op = _desk(service, kernel).op
    return op.describe(op.parse(case))


def can_chain(service: Service, kernel: str) -> bool:
    desk = _desk(service, kernel)
    return bool(desk.jax) or desk.runner.device.type == "cuda"


def run(service: Service, kernel: str, trial: Json, **_: Json) -> Json:
    """A trial's law is a step of `Desk`."""
    desk, skipped = _desk(service, kernel), compiled.skipped
    step, case = getattr(desk, trial["law"]), desk.op.parse(trial["case"])
    try:
        outcome = judged(service, lambda: (step(case), ()))
    except Interpreted:
        outcome = {}
    if compiled.skipped > skipped:
        return vars(Outcome("compiled only", spoiled=True))
    if service.interpreted_launches > desk.interpreted_launches:
        return vars(Outcome("interpreted", spoiled=True))
    return outcome | {"spoiled": outcome["spoiled"] or desk.runner.spoiled}


def measured(service: Service, kernel: str) -> Json:
    """The samples and the method of the last timing."""
    return _desk(service, kernel).measured


def tidy(service: Service, kernel: str) -> None:
    """Give the device's memory back to the other workers."""
    desk = _desk(service, kernel)
    desk.launch = None
    gc.collect()
    if desk.runner.device.type == "cuda":
        torch.cuda.empty_cache()


class Desk:
    """One kernel, and what its checks have left for its timings."""

    def __init__(self, service: Service, kernel: str) -> None:
        service.select(kernel, "quick", 0, interpreted=False)  # an interpreter now stops at once
        self.op, self.runner = service.op, service.runner
        self.interpreted_launches = service.interpreted_launches  # while the target was loading
        self.jax: Any = None
        if self.op.options.framework == "jax":
            from oracle.tools.bench import with_jax

            self.jax, self.runner.framework = with_jax, with_jax.Resident(self.op.device)
            self.runner.device = self.runner.framework.memory_device
        self.bench = Bench(self.op, self.runner)
        self.launch: Launch | None = None
        self.measured: tuple[list[float], str] | None = None
        self._inputs: dict[str, Any] = {}  # of the cases that are yet to be timed
        self._chains: dict[str, Callable[..., Any]] = {}

    def fit(self, case: Case) -> Case:
        fixed = {"k_scale": 1.0, "v_scale": 1.0, "eps": self.op.options.eps}
        unnamed = (fixed.keys() & vars(case).keys()) - set(self.op.named_features())
        case = case.but(**{name: fixed[name] for name in unnamed})
        if getattr(case, "value_size", None) and not self.op.kernel.names("value_size"):
            usual = case.but(value_size=None)
            return usual if usual.v_lanes == case.v_lanes else case  # type: ignore[attr-defined]
        return case

    def refusal(self, case: Case) -> str | None:
        if isinstance(case, PagedCase) and "small_pool" in self.op.options.assumes:
            pages = sum(map(case.pages, case.seq_lens))
            if pages > 2**15 or pages * case.page_elements > 2**30:
                return f"the case has {pages:,} pages, and the kernel assumes small_pool"
        return self.op.refusal(case)

    def check(self, case: Case) -> Score:
        """One call, at the addresses of the last."""
        return self._called(self.op.build(case))

    def check_and_keep(self, case: Case) -> Score:
        score, launch = self._called(self._built(case)), self.launch
        if launch and launch.planned and not self.jax:
            with launch.guard():
                poisoned = judging.poison(launch, launch.fire())
                again = {each.data_ptr() for each in launch.fire() if each is not None}
            launch.memory.harvest()
            if any(each.data_ptr() in again and (each == -1).all() for each in poisoned):
                raise Unsupported("the function that it returns does not compute the result")
        return score

    def rehearse(self, case: Case) -> Score:
        """Find out whether the calls can be chained. Any failure only means that they cannot."""
        if not self.launch:
            self.check_and_keep(case)
        launch = self.launch
        assert launch
        if self.jax:
            with launch.guard():
                self._compiled(launch)
            return Score()
        with launch.guard():
            graph, returned = chains.captured([launch.fire])
        launch.memory.harvest()  # undoes what ran at once, on a stream that was not captured
        with launch.guard():
            judging.poison(launch, returned)
            graph.replay()
        return judging.judge(launch, launch.collect(returned))

    def time_chained(self, case: Case) -> Score:
        if not self.jax:
            return self._time(case, chains.graph)
        return self._time(case, lambda sets: self.jax.jitted(sets, self._compiled(sets[0])))

    def time_plain(self, case: Case) -> Score:
        def plain(sets: list[Launch]) -> Chain:
            calls = [chains.planned(launch)[0] for launch in sets]
            return chains.one_by_one(calls, lambda _: self.runner.framework.synchronize())

        return self._time(case, self.jax.untraceable if self.jax else plain)

    def _time(self, case: Case, chained: Callable[[list[Launch]], Chain]) -> Score:
        """Afterwards one more call is judged, in case all those calls have left something."""
        device, kept = self.runner.device, self.runner.kept
        inputs = judging.staged(self._built(case), device)
        del self._inputs[repr(case)]
        fresh = (Launch(self.bench, inputs, judging.Unpoisoned(device, kept)) for _ in count())
        first = next(fresh)
        sets = [first, *islice(fresh, _sets(first) - 1)]
        # Memory without tensors, on no device, for which the guard poisons no heap.
        guard = functools.partial(self.runner.guard, case, Memory(torch.device("meta"), {}))
        with guard():
            chain = chained(sets)
        self.measured = clock.sample(chain, guard), f"{chain.method}, {len(sets)} sets of inputs"
        del chain
        first.memory.harvest()
        return judging.judge(first, first.unjudged())

    def _called(self, inputs: Any) -> Score:
        memory, self.launch = self.launch.memory if self.launch else None, None
        self.launch = Launch(self.bench, judging.staged(inputs, self.runner.device), memory)
        return judging.judge(self.launch, self.launch.unjudged())

    def _built(self, case: Case) -> Any:
        if repr(case) not in self._inputs:
            self._inputs[repr(case)] = self.op.build(case)
        return self._inputs[repr(case)]

    def _compiled(self, launch: Launch) -> Callable[..., Any]:
        if (key := repr(launch.inputs.case)) not in self._chains:
            self._chains[key] = self.jax.compile_chain(self.jax.traced(launch), _sets(launch))
        return self._chains[key]


def _sets(launch: Launch) -> int:
    """So many sets of inputs that a call finds nothing of its own in the device's cache."""
    on_gpu = launch.memory.device.type == "cuda"
    cache = torch.cuda.get_device_properties().L2_cache_size if on_gpu else _HOST_CACHE
    size = sum(buffer.tensor.nbytes for buffer in launch.memory.buffers.values())
    return min(max(math.ceil(_CACHES * cache / size), 2), 32 if on_gpu else 4)


@functools.cache
def _desk(service: Service, kernel: str) -> Desk:
    return Desk(service, kernel)
