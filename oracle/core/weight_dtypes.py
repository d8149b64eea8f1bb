"""Arguments that an engine may keep in another dtype than its activations, such as a weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from oracle.core.case import Case, require
from oracle.declare import choose, dtype_name

if TYPE_CHECKING:
    from oracle.core.op import Op

C = TypeVar("C", bound=Case)


class Group(NamedTuple):
    """Arguments that have one dtype, which is any of `dtypes`."""

    names: Sequence[str]
    dtypes: Sequence[str]


class WeightDtypes:
    """The option `weight_dtypes`, for one kernel: a list for the op's weights, or one by name."""

    def __init__(self, op: Op) -> None:
        self._op, declared = op, op.options.weight_dtypes
        self._weights = list(filter(op.kernel.names, op.weight_names))
        self.groups: dict[str, Group] = {}  # by the name that `supports` and the report use
        if isinstance(declared, Mapping):
            self.groups = {f"{name}_dtype": Group([name], x) for name, x in declared.items()}
        elif declared:
            self.groups = {"weight_dtype": Group(self._weights, declared)}

    def validate(self) -> None:
        op, known = self._op, list(filter(self._op.kernel.names, self._op.retypable))
        for names, dtypes in self.groups.values():
            require(known, f"`weight_dtypes` fits none of the arguments of this {op.name} kernel")
            example = f'weight_dtypes={{"{known[-1]}": [...]}}'
            require(names, f"the kernel names no weight: say which argument, as in {example}")
            for name in names:
                choose("argument in `weight_dtypes`", name, known)
                require(
                    name not in op.written or {*dtypes} <= {"auto", "float32"},
                    f'{name} is written too, so its `weight_dtypes` can be "auto" and "float32"',
                )

    @property
    def untested(self) -> bool:
        declared = {name for group in self.groups.values() for name in group.names}
        return not declared.issuperset(self._weights)

    def drawn(self, rng: Random, case: C) -> C:
        for names, dtypes in self.groups.values():
            case = _with(case, names, rng.choice(dtypes))
        return case

    def fitted(self, case: C) -> C:
        """The case with a dtype that the kernel takes, for each argument that has another."""
        for name in self._refused(case):
            group = next((x for x in self.groups.values() if name in x.names), None)
            case = _with(case, [name], group and group.dtypes[0])
        return case

    def mismatch(self, case: Case) -> str | None:
        for name in self._refused(case):
            dtype = self._dtype(case, name)
            return f"the case has {name} in {dtype}, which `weight_dtypes` does not list"
        return None

    def facts(self, case: Case) -> dict[str, str]:
        return {label: self._dtype(case, group.names[0]) for label, group in self.groups.items()}

    @property
    def goals(self) -> list[str]:
        return [f"{label}={x}" for label, group in self.groups.items() for x in group.dtypes]

    def reached(self, case: Case) -> set[str]:
        return {
            f"{label}={dtype}"
            for label, (names, dtypes) in self.groups.items()
            for dtype in dtypes
            if any(self._op.has(case, name) for name in names)
            and self._dtype(case, names[0]) == _resolved(case, dtype)
        }

    def unusual(self, case: C) -> Iterator[tuple[str, str, C]]:
        """For each group in an unusual dtype: a name, a phrase, and the case without that."""
        for label, group in self.groups.items():
            names = [name for name in group.names if self._op.has(case, name)]
            usual = _with(case, group.names, None)
            if names and (dtype := self._dtype(case, names[0])) != self._dtype(usual, names[0]):
                yield label, f"{' and '.join(names)} in {dtype}", usual

    def _dtype(self, case: Case, name: str) -> str:
        return dtype_name(case.kept_in(name, self._op.retypable[name]))

    def _refused(self, case: Case) -> list[str]:
        listed = {name: dtypes for names, dtypes in self.groups.values() for name in names}
        usual = self._op.retypable
        return [
            name
            for name in filter(self._op.kernel.names, {**case.other_dtypes, **listed})
            if name in usual
            and self._dtype(case, name)
            not in [_resolved(case, each) for each in listed.get(name, [usual[name]])]
        ]


def _resolved(case: Case, dtype: str) -> str:
    return case.dtype if dtype == "auto" else dtype


def _with(case: C, names: Sequence[str], dtype: str | None) -> C:
    """None stands for each argument's usual dtype."""
    rest = {name: each for name, each in case.other_dtypes.items() if name not in names}
    return case.but(other_dtypes=rest | dict.fromkeys(names, dtype) if dtype else rest)
