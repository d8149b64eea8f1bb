"""What a kernel of an op with a state names and declares, and so which cases it takes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from oracle.core.case import require
from oracle.core.op import Config, Op
from oracle.declare import dtype_name
from oracle.ops.state.batch import S
from oracle.ops.state.case import StateCase
from oracle.spec.op import DefinedOp
from oracle.spec.signature import Value

if TYPE_CHECKING:
    from oracle.ops.state.definition import Recurrence
    from oracle.spec.definition import Definition

BATCH_FEATURES = ("query_start", "has_state", "num_accepted")


class Declared(DefinedOp[S]):
    definition: ClassVar[Recurrence]
    case_base = StateCase
    sliding: ClassVar[bool] = False  # whether the state is a window of the last inputs

    @classmethod
    @functools.cache
    def of(cls, definition: Definition) -> type[DefinedOp]:
        made = super().of(definition)
        made.arguments += ("state_slots", "draft_slots", "padding_slot", *BATCH_FEATURES)
        made.features += BATCH_FEATURES
        made.hints, made.repeatable = ("assumes",), False
        made.retypable = {name: x for name, x in made.retypable.items() if name != "state"}
        return made

    def validate(self) -> None:
        Op.validate(self)
        names = self.kernel.names
        require(names("state"), f"a kernel of {self.name} updates `state`, so it must name it")
        require(
            names("num_accepted") or not names("draft_slots"),
            "`draft_slots` comes with `num_accepted`, which says where a sequence starts",
        )
        require(
            self.sliding or not names("num_accepted") or not names("state_slots"),
            f"with `num_accepted`, {self.name} takes `draft_slots` in place of `state_slots`."
            " Declare a kernel for each",
        )
        wanted = "its dtype" if self.sliding else "float32 or its dtype"
        require(
            self._state_dtypes,
            f"{self.name} keeps its state in {wanted}, which `state_dtypes` does not list",
        )

    @property
    def _state_dtypes(self) -> list[str]:
        possible = ("auto", *self.options.dtypes, *(() if self.sliding else ("float32",)))
        if self.sliding and not self.options.declares("state_dtypes"):
            return ["auto"]
        return [name for name in self.options.state_dtypes if name in possible]

    def axes(self) -> Mapping[str, Sequence[object]]:
        return {**super().axes(), "state_dtype": self._state_dtypes}

    def declared(self) -> Mapping[str, Sequence[object]]:
        own = {"state_dtype": self._state_dtypes} if self.options.declares("state_dtypes") else {}
        return {**super().declared(), **own}

    def sized(self) -> Sequence[str]:
        return [*super().sized(), *(() if self.sliding else ("state_dtype",))]

    def allows(self, config: Config) -> bool:
        wide = () if self.sliding else ("float32",)
        return config["state_dtype"] in ("auto", config["dtype"], *wide)

    def config(self, case: S) -> Config:
        return {**super().config(case), "state_dtype": case.state_dtype}

    def scalar_values(self, name: str) -> Sequence[Value]:
        declared = hasattr(self.options, name) and self.options.declares(name)
        return [self.usual(name)] if declared else super().scalar_values(name)

    def facts(self) -> tuple[str, ...]:
        known = [name for name in super().facts() if name not in BATCH_FEATURES]
        return (*known, "num_seqs", "max_query_len", "drafts", "state_dtype")

    def fact(self, case: S, name: str) -> object:
        return super().fact(case.but(state_dtype=dtype_name(case.dtype_of("state"))), name)

    def mismatch(self, case: S) -> str | None:
        stored, padding_slot = dtype_name(case.dtype_of("state")), self.options.padding_slot
        if stored not in (case.dtype if x == "auto" else x for x in self._state_dtypes):
            return f"the case has a {stored} state, which `state_dtypes` does not list"
        if case.padding and padding_slot is None:
            return "the case has a padding sequence, and the kernel declares no `padding_slot`"
        if padding_slot == 0 and not (case.null_slot or case.first_slot):
            return "the case may use slot 0, which is the kernel's `padding_slot`"
        if self.kernel.names("num_accepted") and not case.drafts:
            return "the case has no drafts, and the kernel names num_accepted"
        return super().mismatch(case)
