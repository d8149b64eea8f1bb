"""What every op on recorded values does.

A case with the probe "recorded" names a file of tensors and the part of it that it uses, so the
engine shrinks and explains it as it does any other.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from random import Random
from typing import ClassVar, TypeVar

from oracle.core.case import require
from oracle.core.op import Config, Inputs, Op
from oracle.core.recorded.arrays import Call
from oracle.core.recorded.excerpt import RECORDED, Excerpt, Summary, Tensors, load, summary
from oracle.core.sizes import Size

E = TypeVar("E", bound=Excerpt)
Fields = dict[str, object]

# The engine makes the moves whose names begin so first. A real call is large, and until it is
# small every other move is slow.
EARLY = "sequences:"
RECORDERS: dict[str, type[Recorded]] = {}  # by the name of the op


class Recorded(Op[E, Inputs]):
    """A mixin. A file's tensors -> `select` -> the case's own -> `assemble` -> the op's inputs."""

    excerpt_type: ClassVar[type[Excerpt]]
    family: ClassVar[str | None] = None  # ops of one family can be checked on each other's calls
    unread: Collection[str] = ()  # arguments that can be huge or are only written: none is copied
    strided: Collection[str] = ()  # arguments whose strides are recorded
    infinities: ClassVar[Collection[float]] = ()  # those that are valid in a recorded tensor
    marked: ClassVar[Collection[str]] = ()  # tensors in which NaN and any infinity are valid marks

    def __init_subclass__(cls, records: Collection[str] = ()) -> None:
        super().__init_subclass__()
        RECORDERS.update(dict.fromkeys(records, cls))

    # From a real call to a file.

    def record(self, arguments: Mapping[str, object], max_bytes: float) -> tuple[E, Tensors]:
        call = Call(arguments, max_bytes, self.unread)
        fields, tensors = self.read(call)
        fields |= {"probe": RECORDED, "views": call.views(self.strided)}
        case = self.case_type(**fields)  # type: ignore[arg-type]
        require(all(tensors[name].numel() for name in self.holds(case)), "it has no tokens")
        return case, self.select(self.parse(case.to_json()), tensors)

    @abstractmethod
    def read(self, call: Call) -> tuple[Fields, Tensors]:
        """The fields of the call's case, and the values in it that matter."""

    @abstractmethod
    def holds(self, case: E) -> Mapping[str, int]:
        """The tensors of the case's file, and how many axes each has."""

    # From a file to inputs.

    def parse(self, recipe: Mapping[str, object]) -> E:
        recorded = recipe.get("probe") == RECORDED
        return self.case_type.from_json(recipe).opened() if recorded else super().parse(recipe)

    def summary(self, case: E) -> Summary:
        found = summary(case.tensors, case.sha256)
        require(found.axes == self.holds(case), f"its tensors are not those of {self.name}")
        return found

    def build(self, case: E) -> Inputs:
        if not case.recorded:
            return super().build(case)  # type: ignore[safe-super]
        return self.assemble(case, self.select(case, load(case.tensors, case.sha256)))

    @abstractmethod
    def select(self, case: E, tensors: Tensors) -> Tensors:
        """The case's part of a file's tensors, in its dtypes: what a file of its own holds."""

    @abstractmethod
    def assemble(self, case: E, tensors: Tensors) -> Inputs:
        """The inputs that `build` gives."""

    def alone(self, case: E) -> tuple[E, Tensors]:
        """The same inputs, as a case and a file that holds nothing else."""
        return case, self.select(case, load(case.tensors, case.sha256))

    def mismatch(self, case: E) -> str | None:
        for name, values in self.summary(case).not_finite.items() if case.recorded else ():
            if name not in self.marked and not all(value in self.infinities for value in values):
                return f"the recorded {name} holds NaN or infinity, so no result can be judged"
        return super().mismatch(case)

    def values_in_words(self, case: E) -> str:
        if case.recorded:
            return f"recorded values of {case.source}"
        return super().values_in_words(case)

    # On another kernel.

    def adapted(self, case: E) -> E:
        """The case without what only the kernel that was recorded had a name for."""
        if self.heads_seen is not None:
            case = case.but(heads=self.declared_heads(vars(case)["heads"]))
        case = self.weight_dtypes.fitted(case)
        return case.but(views={x: view for x, view in case.views.items() if self.kernel.names(x)})

    def forms(self, case: E) -> Iterator[E]:
        """Cases with the very same values, from the closest on."""
        yield case
        yield case.but(dtype="float32")

    @abstractmethod
    def part(self, rng: Random, case: E, size: Size | None) -> E:
        """Some of the call's tokens or, without a size, all that the kernel can take at once."""

    @abstractmethod
    def arranged(self, rng: Random, case: E, config: Config) -> E:
        """The case in the configuration's dtypes and pages, with hazards drawn as for any case."""

    # Shrinking keeps the values as they were recorded.

    def twin(self, case: E) -> E:
        other = super().twin(case)
        return other.but(probe="normal") if case.recorded else other

    def precursor(self, case: E) -> E | None:
        return None if case.recorded else super().precursor(case)

    def plainer(self, case: E) -> Iterator[E]:
        return iter(()) if case.recorded else super().plainer(case)

    def reconfigure(self, case: E, axis: str, value: object) -> E:
        kept = case.recorded and axis != "page_size"
        return case if kept else super().reconfigure(case, axis, value)

    def smaller(self, case: E) -> Iterator[tuple[str, E]]:
        if case.recorded:
            return self.fewer(case)
        return super().smaller(case)  # type: ignore[safe-super]

    @abstractmethod
    def fewer(self, case: E) -> Iterator[tuple[str, E]]:
        """`smaller`, for recorded values."""
