"""A failure as a short script that runs without the oracle. docs/scripts.md describes the result.

Drafts are tried from the shortest on, and the first that shows the failure is the script.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from oracle.core.caller import Caller
from oracle.core.laws import laws_of
from oracle.core.results import REPEATED, Trial
from oracle.core.violation import Violation
from oracle.declare import Unsupported
from oracle.engine.targets import Target
from oracle.engine.worker.runner import out_of_memory
from oracle.engine.worker.script import checks, trying
from oracle.engine.worker.script.adapter import carried
from oracle.engine.worker.script.calls import Call, Calls, Finder
from oracle.engine.worker.script.checks import Check
from oracle.engine.worker.script.linker import kit_names
from oracle.engine.worker.script.setting import Setting
from oracle.engine.worker.script.tensors import TAKEN

MAX_CHARACTERS = 64 * 2**20
_PLAIN_KINDS = ("wrong value", "stray write", "bad result", "broken promise")
_COMPILING = 120


class Draft(NamedTuple):
    period: int  # of its simple values, or 0 for the case's own
    guarded: bool  # its tensors lie between guard zones, and new memory is poisoned


_DRAFTS = [Draft(1, False), Draft(3, False), Draft(1, True), Draft(3, True)]
_DRAFTS += [Draft(0, False), Draft(0, True)]
_DRAFTS_APART = [Draft(3, False), Draft(3, True), Draft(0, True)]  # each costs seconds


def standalone(
    caller: Caller,
    trial: Trial,
    failure: Violation | None,
    target: Target,
    name: str,
    headline: str,
) -> str | None:
    """`failure` is None for a crash or a hang, which cannot be shown again in this process.

    There is no script for a case that is too large to write down, or if no draft fails.
    """
    if trial.case.get("repeated_past") or "scratch" in trial.case.get("views", ()):
        return None
    if failure:  # its frames hold the call's memory, which may be much of a GPU's
        traceback.clear_frames(failure.__traceback__)
    try:
        script = _Writer(caller, trial, failure, target, name, headline).script()
    except Exception as error:
        if out_of_memory(error):
            return None
        raise
    return script if script and len(script) <= MAX_CHARACTERS else None


class _Writer:
    def __init__(
        self,
        caller: Caller,
        trial: Trial,
        failure: Violation | None,
        target: Target,
        name: str,
        headline: str,
    ) -> None:
        if failure and failure.symptom == "not-graph_safe":
            failure = x if isinstance(x := failure.__context__, Violation) else failure
        self.caller, self.op, self.trial, self.failure = caller, caller.op, trial, failure
        self.case = self.op.parse(trial.case)
        self.checked = self.op.device == "cpu" and failure is not None and _needs_checks(failure)
        self.setting = Setting(self.op, target, name, headline, self.checked, trial.autotune)
        self.setting.notes.append(self.op.describe(self.case))
        self.finder = Finder(self.op, trial, failure, self.setting.dialect)
        self.exact = self.finder.calls()
        self.setting.supervised = failure is None
        self.steady = self.exact.single and failure is not None
        waited = re.search(r"did not return within ([\d.]+) s", headline) if not failure else None
        self.seconds = float(waited[1]) + _COMPILING * (self.op.device != "cpu") if waited else None

    def script(self) -> str | None:
        if self.seconds:  # to try it would take as long again
            return self.setting.script(self._body(self.exact, Check([], ""), True))
        for calls, check, guarded in self._drafts(_DRAFTS if self.steady else _DRAFTS_APART):
            body = self._body(calls, check, guarded)
            # Between guard zones it has all that the check had, so its numbers may differ.
            says = check.says.partition("[")[0] if guarded else check.says
            if self._shows(says, body):
                return self._self_contained(says, calls, body) or self.setting.script(body)
        return None

    def _shows(self, says: str, body: str, adapter: str | None = None) -> bool:
        if self.steady:
            said = trying.here(self.setting.calls_alone(body, adapter), self.caller, self.case)
        else:
            said = trying.apart(self.setting.script(body, adapter=adapter), self.op.device == "cpu")
        return says.lower() in said.lower()

    def _self_contained(self, says: str, calls: Calls, body: str) -> str | None:
        """With the adapter written out, or with Triton's own interpreter, if it shows the same."""
        tensors = calls.own[-1].memory.tensors
        if self.setting.built_in:
            adapter = carried(self.op.kernel.function, {*TAKEN, *kit_names(), *tensors})
            works = adapter and self._shows(says, body, adapter)
            return self.setting.script(body, adapter=adapter) if works else None
        # That interpreter is wrong for these formats, and a NaN of its own would look the same.
        narrow = any(re.search("bfloat|float8", str(each.dtype)) for each in tensors.values())
        if not self.setting.interpreted or narrow or not re.search(r" is -?\d", says):
            return None
        script = self.setting.script(body, repaired=False)
        return script if says in trying.apart(script, True) else None

    def _drafts(self, drafts: list[Draft]) -> Iterator[tuple[Calls, Check, bool]]:
        for period, guarded in drafts:
            if period and not self.finder.rebuilt:
                continue
            with trying.simple_values(period) if period else contextlib.nullcontext():
                if (
                    self.exact.agreements
                    and self.trial.law != REPEATED
                    and not self._breaks_the_law()
                ):
                    continue
                calls = self.finder.calls()
            if check := self._check(calls, simple=bool(period)):
                yield calls, check, guarded

    def _check(self, calls: Calls, simple: bool) -> Check | None:
        last, failure = calls.own[-1], self.failure
        if failure is None:
            return Check([], "FAIL: the kernel crashed")
        if "outputs" not in failure.evidence:
            return checks.of_failure(last, failure)
        if not calls.single and checks.wrong_elements(self.exact.own[-1], failure):
            return checks.all_elements(last, failure.evidence["result"])
        if simple:
            failure = self._again(last, failure) if calls.single else None
        return checks.of_failure(last, failure) if failure else None

    def _again(self, call: Call, first: Violation) -> Violation | None:
        """The failure on simple values, if it looks like the first."""
        try:
            Caller(self.op, self.caller.runner).call(call.inputs)
        except Violation as second:
            return second if _alike(first, second) else None
        except Unsupported:
            pass
        return None

    def _breaks_the_law(self) -> bool:
        """A law may go on from the kernel's own results, so it must have run on these values."""
        try:
            caller = Caller(self.op, self.caller.runner, self.trial.repeats)
            laws_of(self.op)[self.trial.law].check(caller, self.case)
        except Violation as violation:
            return self.failure is not None and violation.symptom == self.failure.symptom
        except Unsupported:
            pass
        return False

    def _body(self, calls: Calls, check: Check, guarded: bool) -> str:
        last, failure = calls.own[-1], self.failure
        names = [each.name for each in self.op.results(last.inputs)]
        names += ["surplus"] * (failure is not None and failure.kind == "bad result")
        lines = [f"RESULTS = {names}"] + ["kernel = under_checks(kernel)"] * self.checked
        for call in calls.earlier + calls.own:
            call.guarded |= {*call.memory.buffers} if guarded else last.guarded
            if self.seconds:
                call.touches.append(
                    f"faulthandler.dump_traceback_later({self.seconds:g}, exit=True)"
                )
        if guarded and self.op.device == "cpu":
            lines.append(
                f"ctypes.CDLL(None).mallopt(-6, {0x1FF ^ last.memory.poison})  # fills new memory"
            )
        keeps_plan = self.op.options.framework != "jax"
        return "\n\n".join(map("\n".join, [lines, *calls.statements(check.lines, keeps_plan)]))


def _needs_checks(failure: Violation) -> bool:
    """Whether it was the oracle's interpreter or compiler that stopped the kernel."""
    return failure.kind not in _PLAIN_KINDS and not failure.symptom.startswith(("raises-", "exits"))


def _alike(first: Violation, second: Violation) -> bool:
    """Whether some element is wrong in both, and their result is finite in both or neither."""
    name, other = (each.evidence.get("result") for each in (first, second))
    if (first.symptom, name) != (second.symptom, other):
        return False
    if name is None or "wrong" not in first.evidence or "wrong" not in second.evidence:
        return True
    wrong = [each.evidence["wrong"].flatten() for each in (first, second)]
    finite = [
        each.evidence["outputs"][name].double().isfinite().flatten() for each in (first, second)
    ]
    return bool((wrong[0] & wrong[1]).any()) and bool(finite[0].all() == finite[1].all())
