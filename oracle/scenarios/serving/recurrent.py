"""A recurrent layer of a hybrid model: a pool of states, whose slots come and go with requests.

Each call is judged from the pool as it then is, and may change only its own slots. If every call
is right, each request's state therefore follows from its own tokens alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random
from typing import cast

import torch

from oracle.core.caller import Caller, Launch
from oracle.core.case import require
from oracle.core.expectations import Exact, Within
from oracle.core.memory import Memory
from oracle.core.paged.pool import garbage
from oracle.core.sizes import Size, counted
from oracle.declare import dtype_name
from oracle.engine.worker.pairwise import random_config
from oracle.ops.state import batch
from oracle.ops.state.case import StateCase
from oracle.ops.state.op import StateOp
from oracle.scenarios.serving.deployment import Part, Span
from oracle.scenarios.serving.scheduler import COPIED, MAX_REQUESTS, REUSED, ROLLBACK, Step
from oracle.spec.case import Tensors

# A setup keeps these of a drawn case, and its sizes and scalars. Its values are the ordinary ones:
# a probe holds only from the state that was drawn for it, and here the last call's state goes on.
_KEPT = ("seed", "given", "views", "drafts", "null_slot", "transposed", "unused")
_CANDIDATES = 4
_TRIES = 100


class StateKernel:
    """A *setup* is a case of one sequence: it fixes sizes, dtypes, strides and features."""

    def __init__(self, part: Part) -> None:
        assert isinstance(part.caller.op, StateOp)
        self.part = part
        self.op: StateOp[StateCase] = part.caller.op

    def draw(self, rng: Random) -> StateCase:
        """The lightest of a few setups, with room for several drafts if the kernel takes that."""
        found, reason = list[StateCase](), None
        for _ in range(_TRIES):
            setup = self._random_setup(rng)
            if refusal := self.op.refusal(setup):
                reason = refusal
            else:
                found.append(setup)
            if len(found) >= _CANDIDATES and any(each.drafts != 1 for each in found):
                break
        require(found, f"{self.part.name} takes no small case: {reason}")
        return min(found, key=lambda each: (each.drafts == 1, each.slot_elements * each.slots_each))

    def goals(self, setup: StateCase) -> list[str]:
        """Those that the tour can reach."""
        rolls_back = setup.drafts > 1 and self.op.kernel.names("query_start")
        going_on = [] if "no_prefix" in self.op.waived else [COPIED, *[ROLLBACK] * rolls_back]
        return [self.goal(event) for event in (REUSED, *going_on)]

    def goal(self, event: str) -> str:
        return f"{event} in {self.part.name}"

    def describe(self, setup: StateCase) -> str:
        words = [*self.op.state_in_words(setup), setup.dtype]
        words += [f"{dtype_name(setup.dtype_of('state'))} state"]
        words += [counted(setup.drafts, "draft")] if setup.drafts else []
        return ", ".join(words)

    def _random_setup(self, rng: Random) -> StateCase:
        config = random_config(rng, self.op)
        drawn = self.op.generate(rng, config, Size(8, 2**22))
        kept = {*_KEPT, *config, *drawn.field_of.values()}
        names = (each.name for each in dataclasses.fields(drawn) if each.name in kept)
        setup = type(drawn)(
            **{name: getattr(drawn, name) for name in names},
            query_lens=(max(drawn.max_query_len, 1),),
            accepted=(1,) if drawn.drafts else (),
        )
        return self.op.drop_waived(setup)


Layers = dict[str, tuple[StateKernel, StateCase]]  # by the name in a case


@dataclass
class _Request:
    """`events` are what has happened to its slots since the kernel last had them."""

    slots: list[int]
    accepted: int = 0  # how many of the last call's tokens count; 0 while it has no state
    events: set[str] = field(default_factory=set)


class RecurrentLayer:
    """The last slots freed are the next ones used. They keep their states, or are poisoned."""

    def __init__(self, kernel: StateKernel, setup: StateCase) -> None:
        self.kernel = kernel
        self.setup = setup.but(spare_slots=(MAX_REQUESTS - setup.num_seqs) * setup.slots_each + 1)
        self.pool = kernel.op.build(self.setup).tensors["state"]
        runner = kernel.part.caller.runner
        self._memory = Memory(runner.device, runner.kept)  # in which the pool keeps its address
        self._free = list(range(setup.null_slot, len(self.pool)))
        Random(setup.seed).shuffle(self._free)
        self._used: set[int] = set()
        self._requests: dict[str, _Request] = {}
        self._swapped: dict[str, tuple[torch.Tensor, int]] = {}
        self.share = 0.0  # the worst error of the last step, as a share of its bound

    def take(
        self, step: Step, number: int, lengths: Mapping[str, int], rehearsed: bool
    ) -> set[str]:
        """Take the step with this number, and say which goals it reached."""
        (verb, name, tokens), self.share = step, 0.0
        if verb == "run":
            for new in tokens:
                self._requests[new] = self._requests.get(new) or self._admitted()
            return self._run([(x, n, lengths[x]) for x, n in tokens.items()], number, rehearsed)
        if verb == "fork":
            (child,) = tokens
            self._requests[child] = self._restored(*self._saved(name))
        elif verb == "swap in":
            self._requests[name] = self._restored(*self._swapped.pop(name))
        elif verb == "reject":
            self._roll_back(self._requests[name], tokens[name])
        else:
            if verb == "swap out":
                self._swapped[name] = self._saved(name)
            self._release(self._requests.pop(name).slots)
        return set()

    def _admitted(self) -> _Request:
        slots = [self._free.pop() for _ in range(self.setup.slots_each)]
        return _Request(slots, events={REUSED} if self._used.intersection(slots) else set())

    def _saved(self, name: str) -> tuple[torch.Tensor, int]:
        return self.pool[self._requests[name].slots], self._requests[name].accepted

    def _restored(self, states: torch.Tensor, accepted: int) -> _Request:
        request = self._admitted()
        self.pool[request.slots], request.accepted = states, accepted
        request.events.add(COPIED)
        return request

    def _roll_back(self, request: _Request, rejected: int) -> None:
        if request.accepted > 1:
            request.accepted = max(request.accepted - rejected, 1)
            request.events.add(ROLLBACK)

    def _release(self, slots: list[int]) -> None:
        self._used.update(slots)
        self._free += slots
        if self.setup.unused in ("nan", "inf"):
            self.pool[slots] = garbage(self.setup.unused, self.pool.dtype)

    def _run(self, spans: list[Span], number: int, rehearsed: bool) -> set[str]:
        """All new tokens or, if the kernel refuses that, the last ones, or each request alone.

        An engine has other kernels for the rest. An ordinary state stands for their work.
        """
        for most in (self.setup.drafts or max(new for _, new, _ in spans), 1):
            if not self.kernel.op.refusal(case := self._case(spans, most, number)):
                return self._call(spans, self._inputs(spans, case), number, rehearsed)
        if len(spans) > 1:
            return {goal for span in spans for goal in self._run([span], number, rehearsed)}
        self._inputs(spans, case.but(fresh=()), skips_all=True)
        return set()

    def _case(self, spans: list[Span], most: int, number: int) -> StateCase:
        """At most so many tokens of each request, with values unlike those of any other step."""
        setup, requests = self.setup, [self._requests[name] for name, _, _ in spans]
        takes_fresh = self.kernel.op.kernel.names("has_state")
        new = (at for at, span in enumerate(spans) if not requests[at].accepted and span[1] <= most)
        return setup.but(
            seed=hash((setup.seed, number, *(total for _, _, total in spans))) % 2**31,
            query_lens=tuple(min(count, most) for _, count, _ in spans),
            fresh=tuple(new) if takes_fresh else (),
            accepted=tuple(max(each.accepted, 1) for each in requests) if setup.drafts else (),
            spare_slots=0,
        )

    def _inputs(
        self, spans: list[Span], case: StateCase, skips_all: bool = False
    ) -> Tensors[StateCase]:
        """The case's values on the lasting pool, in which each sequence now has its start."""
        drawn, requests = self.kernel.op.build(case), [self._requests[x] for x, _, _ in spans]
        slots = torch.tensor([each.slots for each in requests], dtype=torch.int32)
        lasting = {"state": self.pool, "state_slots": slots.view_as(drawn.tensors["state_slots"])}
        inputs = Tensors(case, drawn.tensors | lasting)
        for run, its_own in zip(batch.runs(inputs), batch.runs(drawn), strict=True):
            request, skipped = requests[run.sequence], spans[run.sequence][1] > _length(run)
            if run.start and (skipped or skips_all):
                self.pool[run.start] = batch.start_of(drawn, its_own)
                request.events &= {REUSED}
            elif run.start and not request.accepted:  # the kernel takes no `has_state`
                self.pool[run.start] = 0
            request.accepted = max(request.accepted, 1)
        return inputs

    def _call(
        self, spans: list[Span], inputs: Tensors[StateCase], number: int, rehearsed: bool
    ) -> set[str]:
        op, case, events = self.kernel.op, inputs.case, set[str]()
        caller = Caller(op, self.kernel.part.caller.runner)
        if rehearsed:
            states = cast(Exact | Within, op.expectations(inputs)["state"]).values
        else:
            rows = [(x, n, total) for (x, _, total), n in zip(spans, case.query_lens, strict=True)]
            with self.kernel.part.blamed(number, rows):
                states = Launch(caller, inputs, self._memory).run()["state"]
        self.pool[list(batch.written(batch.runs(inputs)))] = states.to(self.pool.dtype)
        for (name, _, _), count in zip(spans, case.query_lens, strict=True):
            request = self._requests[name]
            events |= request.events
            request.accepted, request.events = count if case.drafts else 1, set()
        self.share = max(self.share, caller.score.share)
        return set(map(self.kernel.goal, events)) if caller.score.informative else set()


def _length(run: batch.Run) -> int:
    return run.rows.stop - run.rows.start
