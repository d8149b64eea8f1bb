"""In a worker: opens captures, and plans a check on their values."""

from __future__ import annotations

import base64
import dataclasses
import functools
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from oracle.core import registry
from oracle.core.case import Case, require
from oracle.core.op import Config, Op
from oracle.core.results import Recipe, SavedCase
from oracle.declare import Kernel, Options, UsageError
from oracle.engine.worker.neighbours import takes
from oracle.engine.worker.plan import Plan, tag
from oracle.traffic import recorded
from oracle.traffic.files import SUFFIX, checksum, read_capture, sealed
from oracle.traffic.recorded.op import Recorded
from oracle.traffic.tensors import encode

if TYPE_CHECKING:
    from oracle.engine.worker.service import Service

_PARTS = 1 / 4  # of the effort's cases, after the calls themselves
_FEATURES = ("window", "softcap", "alibi_slopes", "sinks", "scale")


def verify(service: Service, files: list[str]) -> None:
    """Raise a `UsageError` that names the first capture which cannot be used, and why."""
    for file in files:
        saved = read_capture(Path(file))
        try:
            op = _unbound(saved.op)
            for recipe in (*saved.trial.before, saved.trial.case):
                case = _opened(op, recipe)
                require(
                    recipe.get("checksum") in (None, checksum(saved.op, recipe)),
                    'it has been altered. If you edited it on purpose, remove its "checksum"',
                )
                op.summary(case)
        except UsageError as error:
            raise UsageError(f"{file} is not a valid capture: {error}") from None


def fitted(service: Service, cases: list[Recipe]) -> list[Recipe]:
    """These captured cases, as the selected kernel takes them."""
    op = _recorded(service)
    return [op.fitted(_opened(op, each)).to_json() for each in cases]


def portable(service: Service, cases: list[Recipe]) -> dict[str, Any]:
    """Each case with a file of just its own values, and those files in base64."""
    op, files = _recorded(service), {}

    def with_its_file(case: Any) -> Recipe:
        if not case.recorded:  # an earlier run saved it
            usual = {each.name for each in dataclasses.fields(registry.find(op.name).case_type)}
            return {key: value for key, value in case.to_json().items() if key in usual}
        case, tensors = op.alone(case)
        fields = sealed(op.name, case.whole(), data := encode(tensors))
        name = f"{Path(case.tensors).name.partition('.')[0]}.{fields['sha256'][:12]}{SUFFIX}"
        files[name] = base64.b64encode(data).decode()
        return fields | {"tensors": name}

    return {"cases": [with_its_file(op.parse(each)) for each in cases], "files": files}


def plan_for(op: Op, *plan: Any, files: dict[str, list[str]]) -> Plan:
    """`files` has the captures for each op. Without any, the plan only runs what it is given."""
    own = recorded.bind(op.kernel, op.device)
    own.calls = [_call(own, read_capture(Path(file))) for file in files.get(op.name, ())]
    return (InputsPlan if own.calls else Plan)(own, *plan)


class InputsPlan(Plan):
    """Each recorded call once, and then random parts of them under every law."""

    op: Recorded

    def __init__(self, op: Recorded, *plan: Any, **keywords: Any) -> None:
        super().__init__(op, *plan, **keywords)
        self.total = len(op.calls) + round(self.total * _PARTS)

    def law(self, index: int) -> str:
        calls = len(self.op.calls)
        return self.first_law if index < calls else super().law(index)

    def _grade(self, index: int) -> tuple[int, str | None]:
        """The parts go through the sizes of a check from its start, so none of them is skipped."""
        calls = len(self.op.calls)
        return super()._grade(index if index < calls else index - calls)

    def case(self, index: int, attempt: int = 0, goal: str | None = None) -> Case:
        op, rng = self.op, Random(f"inputs {self.seed} {index} {attempt} {goal}")
        config = self._config(rng, index, attempt)
        whole = index < len(op.calls) and not goal
        calls = [each for each in op.calls if goal in _kinds(each)] if goal else op.calls
        call = calls[index] if whole else rng.choice(calls)
        if not whole and "page_size" in config:  # so that lengths fall beside its pages' edges
            call = call.but(page_size=config["page_size"])
        part = op.part(rng, call, None if whole else self._size(index))
        # A call is first tried in the dtype in which it was made.
        exact = [{**config, "dtype": call.dtype, "cache_dtype": "auto"}] if whole else []
        cases = [
            op.drop_waived(op.adapted(op.arranged(rng, part, each))) for each in (*exact, config)
        ]
        return next((case for case in cases if takes(op, case)), cases[-1])

    @functools.cached_property
    def required(self) -> dict[str, Config]:
        """A pass must have judged each size and each feature that was recorded."""
        return {kind: {} for call in self.op.calls for kind in _kinds(call)}

    def goals(self) -> list[str]:
        usual = [goal for goal in super().goals() if goal.startswith(("dtype", "cache", "page_"))]
        return list(dict.fromkeys([*self.required, *usual]))

    def reached(self, case: Case) -> set[str]:
        return super().reached(case) | set(_kinds(case))


def _kinds(case: Any) -> list[str]:
    fields = vars(case)
    sizes = [tag(axis, fields[axis]) for axis in ("heads", "head_size") if axis in fields]
    return sizes + [name for name in _FEATURES if fields.get(name) is not None]


def _call(op: Recorded, saved: SavedCase) -> Any:
    """A capture as a case of this op, which may be another form of the one that was recorded."""
    known = {each.name for each in dataclasses.fields(op.case_type)}
    return op.adapted(op.parse({key: x for key, x in saved.trial.case.items() if key in known}))


def _opened(op: Recorded, recipe: Recipe) -> Any:
    require(recipe.get("probe") == "recorded", 'its "probe" should be "recorded"')
    return op.parse({key: value for key, value in recipe.items() if key != "checksum"})


def _unbound(name: str) -> Recorded:
    return recorded.find(name)(Kernel(name, lambda: None, (), Options()))


def _recorded(service: Service) -> Recorded:
    assert isinstance(service.op, Recorded)
    return service.op
