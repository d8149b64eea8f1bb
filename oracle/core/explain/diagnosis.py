"""Further calls of a kernel that has failed, within a budget."""

from __future__ import annotations

import contextlib
import copy
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from oracle.core.caller import Caller, Launch, match_results
from oracle.core.case import Case
from oracle.core.explain.hypotheses import Fit, Hypothesis
from oracle.core.memory import Memory
from oracle.core.op import Explanation, Op, Outputs, takes
from oracle.core.violation import Violation
from oracle.declare import Unsupported

MAX_CALLS = 96
MAX_SECONDS = 60.0  # of CPU time: a finding's cause must not depend on how busy the machine is


class Spent(Exception):
    """The budget ran out. Some rival hypothesis may be untested, so nothing can be said."""


@dataclass(frozen=True)
class Call:
    """A call that returned values, and the judge's complaint if there is one."""

    inputs: Any
    outputs: Outputs
    violation: Violation | None
    alike: bool = True

    @property
    def wrong(self) -> bool:
        return self.violation is not None


class Diagnosis:
    """One failure under study. Without a caller, every experiment gives None."""

    def __init__(self, op: Op, violation: Violation, caller: Caller | None) -> None:
        traceback.clear_frames(violation.__traceback__)  # they hold the failed call's pools
        self.op = op
        self.violation = violation
        self.caller = caller
        self.inputs: Any = violation.evidence["inputs"]
        self.case: Any = self.inputs.case
        outputs = violation.evidence.get("outputs") if "wrong" in violation.evidence else None
        self.first = Call(self.inputs, outputs, violation) if outputs else None
        self._calls = 0
        self._deadline = time.process_time() + MAX_SECONDS

    def check_budget(self) -> None:
        if self._calls > MAX_CALLS or time.process_time() > self._deadline:
            raise Spent

    def build(self, case: Case) -> Any:
        """The case's inputs, or None if the kernel cannot be called on them."""
        return self.op.build(case) if self.caller and takes(self.op, case) else None

    def launch(self, inputs: Any, memory: Memory | None = None) -> Launch | None:
        """A call that is ready, and whose arguments may still be tampered with."""
        if not self.caller or inputs is None:
            return None
        self._calls += 1
        self.check_budget()
        return Launch(self.caller, inputs, memory)

    def call(self, inputs: Any, *, alike: bool = True, memory: Memory | None = None) -> Call | None:
        """None if the call was refused, or ended in something other than values."""
        with contextlib.suppress(Violation, Unsupported):
            if launch := self.launch(inputs, memory):
                outputs = launch.unjudged()
                return Call(inputs, outputs, complaint(self.op, inputs, outputs), alike)
        return None

    def calls(self, alike: Iterable[Case] = (), others: Iterable[Case] = ()) -> list[Call]:
        """The failing call, calls with other values, and calls with other sizes or arguments."""
        found = [self.first]
        found += [self.call(self.build(case)) for case in alike]
        found += [self.call(self.build(case), alike=False) for case in others]
        return [call for call in found if call]

    def passes(self, case: Case) -> bool | None:
        """None if the kernel does not take the case."""
        try:
            launch = self.launch(self.build(case))
            return launch.again() is not None if launch else None
        except Violation:
            return False
        except Unsupported:
            return None

    def peek(
        self, launch: Launch, within: AbstractContextManager | None = None
    ) -> dict[str, Tensor] | None:
        """Every argument and result as the call left it, with nothing checked."""
        with contextlib.suppress(Violation, Unsupported):
            with launch.guard(), within or contextlib.nullcontext():
                returned = launch.fire()
            tensors = launch.memory.tensors
            return tensors | match_results(returned, launch.results, tensors)
        return None

    def changed(
        self, explanation: Explanation, change: Callable[[Any], Any], but: Sequence[str] = ()
    ) -> Hypothesis[Call]:
        """The hypothesis that the kernel's outputs, `but` these, are right for `change(inputs)`."""

        def fit(call: Call) -> Fit:
            self.check_budget()
            outputs = {name: x for name, x in call.outputs.items() if name not in but}
            try:
                score = self.op.judge(change(call.inputs), outputs)
            except Violation:
                return Fit.NO
            return Fit.CLOSELY if score.informative else Fit.LOOSELY

        return Hypothesis(explanation, fit)


def complaint(op: Op, inputs: Any, outputs: Outputs) -> Violation | None:
    """It has no traceback, through which it would keep its call's pools of gigabytes."""
    try:
        op.judge(inputs, outputs)
    except Violation as violation:
        violation.__context__ = None
        return violation.with_traceback(None)
    return None


def redeclared(op: Op, **options: Any) -> Op:
    """The op as it would judge a kernel with these options."""
    other = copy.copy(op)
    other.options = replace(op.options, **options)
    return other
