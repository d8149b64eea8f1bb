"""In a worker: what `oracle bench` asks of one kernel."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from types import ModuleType

import torch

from oracle.core.caller import Caller, Launch, flattened
from oracle.core.case import Case
from oracle.core.compare import Score
from oracle.core.memory import Memory
from oracle.core.paged.case import PagedCase
from oracle.core.results import Outcome, Recipe, Trial
from oracle.core.workloads import Derived, Wanted
from oracle.declare import Kernel, Unsupported
from oracle.engine.messages import Send
from oracle.engine.worker.service import Service
from oracle.engine.worker.trials import passed
from oracle.tools.bench import chains, clock, derived, judging
from oracle.tools.bench.clock import Chain
from oracle.tools.bench.request import Declared

_CACHES = 8  # the sets of inputs together are so many times the device's cache
_HOST_CACHE = 2**24


class BenchService(Service):
    """One kernel, and what its checks have left for its timings."""

    def __init__(self, send: Send, store: str) -> None:
        super().__init__(send)
        self._store = Path(store)
        self._jax: ModuleType | None = None
        self._launch: Launch | None = None
        self._measured: tuple[list[float], str] = [], ""
        self._chains: dict[str, Callable[..., object]] = {}

    def _bind(self, kernel: Kernel) -> None:
        super()._bind(kernel)
        if self.op.options.framework == "jax":
            from oracle.tools.bench import with_jax

            self._jax, self.runner.framework = with_jax, with_jax.Resident(self.op.device)
            self.runner.device = self.runner.framework.memory_device
        self._bench = Caller(self.op, self.runner)

    def run(self, trial: Trial, lifted: str | None = None) -> Outcome:
        """A trial's law is one of the steps below, which take a case and give a score."""
        steps = self.check, self.check_twice, self.rehearse, self.time_chained, self.time_plain
        step, case = {x.__name__: x for x in steps}[trial.law], self.op.parse(trial.case)
        return self._judged(lambda: passed(step(case)))

    def declared(self) -> Declared:
        options = self.op.options
        dtypes = self.op.axes().get("dtype", options.dtypes)
        return Declared(self.op.name, dtypes, options.cache_dtypes, options.page_sizes)

    def derive(self, wanted: Wanted) -> Derived | None:
        """The work of a defined op, at sizes that this kernel takes."""
        return derived.lay_out(self.op, wanted)

    def fitted(self, cases: list[Recipe]) -> tuple[list[Recipe], str | None]:
        """The cases with the scalars that the kernel cannot be told, and why it refuses them."""
        parsed = [judging.fitted(self.op, self.op.parse(case)) for case in cases]
        parsed = list(map(self.op.weight_dtypes.fitted, parsed))
        return [case.to_json() for case in parsed], self._refusal(parsed[-1])

    def can_chain(self) -> bool:
        return bool(self._jax) or self.runner.device.type == "cuda"

    def measured(self) -> tuple[list[float], str]:
        """The samples and the method of the last timing."""
        return self._measured

    def ceilings(self, dtype: str) -> tuple[float, float] | None:
        return clock.ceilings(self.op.device, dtype)

    def tidy(self) -> None:
        """Give the device's memory back to the other workers."""
        self._launch = None
        gc.collect()
        if self.runner.device.type == "cuda":
            torch.cuda.empty_cache()

    def check(self, case: Case) -> Score:
        """One call, at the addresses of the last."""
        memory, self._launch = self._launch.memory if self._launch else None, None
        self._launch = launch = Launch(self._bench, self._inputs(case), memory)
        return judging.judge(launch, launch.unjudged())

    def check_twice(self, case: Case) -> Score:
        """What a kernel that plans returns is all that is timed, so it must do the work."""
        score, launch = self.check(case), self._launch
        if launch and launch.planned and not self._jax:
            with launch.guard():
                poisoned = judging.poison(launch, launch.fire())
                again = {each.data_ptr() for each in launch.fire() if each is not None}
            launch.memory.harvest()
            if any(each.data_ptr() in again and (each == -1).all() for each in poisoned):
                raise Unsupported("the function that it returns does not compute the result")
        return score

    def rehearse(self, case: Case) -> Score:
        """After a check: can the calls be chained? Any failure only means that they cannot."""
        launch = self._launch
        assert launch
        if self._jax:
            with launch.guard():
                self._chain(launch)
            return Score()
        with launch.guard():
            graph, returned = chains.captured([launch.fire])
        launch.memory.harvest()  # undoes what ran at once, on a stream that was not captured
        with launch.guard():
            judging.poison(launch, flattened(returned))
            graph.replay()
        return judging.judge(launch, launch.collect(returned))

    def time_chained(self, case: Case) -> Score:
        if not (jax := self._jax):
            return self._time(case, chains.graph)
        return self._time(case, lambda sets: jax.jitted(sets, self._chain(sets[0])))

    def time_plain(self, case: Case) -> Score:
        def plain(sets: list[Launch]) -> Chain:
            calls = [chains.planned(launch)[0] for launch in sets]
            return chains.one_by_one(calls, lambda _: self.runner.framework.synchronize())

        return self._time(case, self._jax.untraceable if self._jax else plain)

    def _time(self, case: Case, chained: Callable[[list[Launch]], Chain]) -> Score:
        """Afterwards one more call is judged, in case all those calls have left something."""
        device, kept, inputs = self.runner.device, self.runner.kept, self._inputs(case)
        fresh = (Launch(self._bench, inputs, judging.Unpoisoned(device, kept)) for _ in count())
        first = next(fresh)
        sets = [first, *islice(fresh, _sets(first) - 1)]
        # Memory without tensors, on no device, for which the guard poisons no heap.
        guard = functools.partial(self.runner.guard, case, Memory(torch.device("meta"), {}))
        with guard():
            chain = chained(sets)
        self._measured = clock.sample(chain, guard), f"{chain.method}, {len(sets)} sets of inputs"
        del chain, sets
        first.memory.harvest()
        return judging.judge(first, first.unjudged())

    def _inputs(self, case: Case) -> object:
        return judging.inputs(self.op, case, self._store, self.runner.device)

    def _chain(self, launch: Launch) -> Callable[..., object]:
        assert self._jax
        if (key := repr(launch.inputs.case)) not in self._chains:
            self._chains[key] = self._jax.compile_chain(self._jax.traced(launch), _sets(launch))
        return self._chains[key]

    def _refusal(self, case: Case) -> str | None:
        if isinstance(case, PagedCase) and "small_pool" in self.op.options.assumes:
            pages = sum(map(case.pages, case.seq_lens))
            if pages > 2**15 or pages * case.page_elements > 2**30:
                return f"the case has {pages:,} pages, and the kernel assumes small_pool"
        return self.op.refusal(case)


def _sets(launch: Launch) -> int:
    """So many sets of inputs that a call finds nothing of its own in the device's cache."""
    on_gpu = launch.memory.device.type == "cuda"
    cache = torch.cuda.get_device_properties().L2_cache_size if on_gpu else _HOST_CACHE
    size = sum(buffer.tensor.nbytes for buffer in launch.memory.buffers.values())
    return min(max(math.ceil(_CACHES * cache / size), 2), 32 if on_gpu else 4)
