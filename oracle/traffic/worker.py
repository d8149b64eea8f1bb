"""In a worker: opens captures, and plans a check on their values."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

from oracle.core import registry
from oracle.core.case import Case, require
from oracle.core.op import SWITCH, Config, Op, takes
from oracle.core.recorded.excerpt import RECORDED, Excerpt, load
from oracle.core.recorded.op import RECORDERS, Recorded
from oracle.core.recorded.tensors import encode
from oracle.core.results import Recipe
from oracle.declare import Kernel, Options, UsageError
from oracle.engine.worker.plan import Plan, tag
from oracle.traffic import recorded
from oracle.traffic.files import SUFFIX, checksum, read_capture, sealed

if TYPE_CHECKING:
    from oracle.engine.worker.service import Service

_PARTS = 1 / 4  # of the effort's cases, after the calls themselves
_DRAWN = ("dtype", "cache_dtype", "page_size")  # the axes that do not keep their recorded values


def verify(service: Service, files: list[str]) -> list[str]:
    """The ops that these captures serve. A `UsageError` names the first that cannot be used.

    Only its target knows a user's op, so the fields of such a case are checked later.
    """
    names: dict[str, None] = {}
    for file in files:
        saved = read_capture(Path(file))
        names |= dict.fromkeys(_family(saved.op))
        with _naming(file):
            for recipe in (*saved.trial.before, saved.trial.case):
                require(recipe.get("probe") == RECORDED, f'its "probe" should be "{RECORDED}"')
                if saved.op in registry.ops():
                    _opened(recorded.bind(Kernel(saved.op, lambda: None, (), Options())), recipe)
                require(
                    recipe.get("checksum") in (None, checksum(saved.op, recipe)),
                    'it has been altered. If you edited it on purpose, remove its "checksum"',
                )
                load(recipe["tensors"], str(recipe.get("sha256")))
    return list(names)


def fitted(service: Service, cases: list[Recipe]) -> list[Recipe]:
    """These captured cases, as the selected kernel takes them."""
    op = _recorded(service)
    with _naming(f"the case of {cases[0]['tensors']}"):
        return [as_taken(op, _opened(op, each)).to_json() for each in cases]


def as_taken(op: Recorded, case: Excerpt) -> Excerpt:
    """The same call in a form that the kernel takes, or else in the one that comes nearest."""
    forms, axes = list(map(op.drop_waived, op.forms(op.adapted(case)))), op.axes()

    def undeclared(form: Excerpt) -> int:
        return sum(value not in axes[axis] for axis, value in op.config(form).items())

    return next((each for each in forms if takes(op, each)), min(forms, key=undeclared))


def portable(service: Service, cases: list[Recipe]) -> tuple[list[Recipe], dict[str, str]]:
    """Each case with a file of just its own values, and those files in base64."""
    op, files = _recorded(service), {}

    def with_its_file(case: Excerpt) -> Recipe:
        if not case.recorded:  # an earlier run saved it
            return _own_fields(registry.type_of(op.kernel), case.to_json())
        case, tensors = op.alone(case)
        fields = sealed(op.name, case.whole(), data := encode(tensors))
        name = f"{Path(case.tensors).name.partition('.')[0]}.{fields['sha256'][:12]}{SUFFIX}"
        files[name] = base64.b64encode(data).decode()
        return fields | {"tensors": name}

    return [with_its_file(op.parse(each)) for each in cases], files


def plan_for(op: Op, *plan: *tuple[str, int, bool, bool], files: Mapping[str, list[str]]) -> Plan:
    """`files` has the captures of each op. Without any, the plan only runs what it is given."""
    own, calls = recorded.bind(op.kernel, op.device), []
    for file in dict.fromkeys(x for name in _family(op.name) for x in files.get(name, ())):
        saved = read_capture(Path(file))
        recipe = saved.trial.case
        with _naming(file):
            recipe = recipe if saved.op == op.name else _own_fields(own, recipe)
            calls.append(own.adapted(_opened(own, recipe)))
    return InputsPlan(own, *plan, calls=calls) if calls else Plan(own, *plan)


class InputsPlan(Plan):
    """Each recorded call once, and then random parts of them under every law."""

    op: Recorded

    def __init__(
        self,
        op: Recorded,
        effort: str,
        seed: int,
        interpreted: bool,
        compiled_only: bool = False,
        *,
        calls: Sequence[Excerpt],
    ) -> None:
        super().__init__(op, effort, seed, interpreted, compiled_only)
        self._like = functools.partial(self._like, calls=calls)
        self.calls = calls
        self.total = len(calls) + round(self.total * _PARTS)
        self._kinds = [_kinds(op, op.part(Random(0), call, None)) for call in calls]

    def law(self, index: int) -> str:
        return self.first_law if index < len(self.calls) else super().law(index)

    def _grade(self, index: int) -> tuple[int, str | None]:
        """The parts go through the sizes of a check from its start, so none of them is skipped."""
        return super()._grade(index if index < len(self.calls) else index - len(self.calls))

    def case(self, index: int, attempt: int = 0, goal: str | None = None) -> Case:
        op, rng = self.op, Random(f"inputs {self.seed} {index} {attempt} {goal}")
        config = self._config(rng, index, attempt)
        whole = index < len(self.calls) and not goal
        calls = [x for x, y in zip(self.calls, self._kinds, strict=True) if not goal or goal in y]
        call = calls[index] if whole else rng.choice(calls)
        if not whole and "page_size" in config:  # so that lengths fall beside its pages' edges
            call = op.reconfigure(call, "page_size", config["page_size"])
        part = op.part(rng, call, None if whole else self._size(index))
        # A call is first tried in the dtype in which it was made.
        exact = [{**config, "dtype": call.dtype, "cache_dtype": "auto"}] if whole else []
        cases = [op.drop_waived(op.adapted(op.arranged(rng, part, x))) for x in (*exact, config)]
        return next((case for case in cases if takes(op, case)), cases[-1])

    @functools.cached_property
    def required(self) -> dict[str, Config]:
        """A pass must have judged each size and each feature that was recorded."""
        return {kind: {} for kinds in self._kinds for kind in kinds}

    def promised(self) -> dict[str, str]:
        """The recorded calls may offer no test of a promise."""
        return {}

    def goals(self) -> list[str]:
        usual = [goal for goal in super().goals() if goal.startswith(_DRAWN)]
        return list(dict.fromkeys([*self.required, *usual]))


def _kinds(op: Op, case: Case) -> list[str]:
    """The case's sizes and features, under the names of a plan's goals."""
    kept = [axis for axis, values in op.axes().items() if axis not in _DRAWN and values != SWITCH]
    features = [each.name for each in op.conditions(case) if each.name in op.features]
    return [tag(axis, op.config(case)[axis]) for axis in kept] + features


def _family(op: str) -> list[str]:
    """The ops that can be checked on each other's calls."""
    family = op in RECORDERS and RECORDERS[op].family
    return [name for name, each in RECORDERS.items() if each.family == family] if family else [op]


def _own_fields(op: Op | type[Op], recipe: Recipe) -> Recipe:
    known = {each.name for each in dataclasses.fields(op.case_type)}
    return {key: value for key, value in recipe.items() if key in known}


def _opened(op: Recorded, recipe: Recipe) -> Excerpt:
    case = op.parse({key: value for key, value in recipe.items() if key != "checksum"})
    op.summary(case)
    return case


def _recorded(service: Service) -> Recorded:
    assert isinstance(service.op, Recorded)
    return service.op


@contextlib.contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{file} is not a valid capture: {error}") from None
