"""What every op on recorded values does."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any, ClassVar

from oracle.core.case import require
from oracle.core.op import Config, Op
from oracle.core.sizes import Size, sublists
from oracle.engine.worker.neighbours import takes
from oracle.traffic.heads import declared_heads
from oracle.traffic.recorded.call import Call
from oracle.traffic.recorded.excerpt import RECORDED, Excerpt, Summary, Tensors, load, summary

# The engine makes the moves whose names begin so first. A real call is large, and until it is
# small every other move is slow.
EARLY = "sequences:"


class Recorded(Op[Any, Any]):
    """A mixin. A file's tensors -> `select` -> the case's own -> `assemble` -> the op's inputs."""

    excerpt_type: ClassVar[type[Excerpt]] = Excerpt
    holds: ClassVar[Mapping[str, int]]  # the tensors of a file, and how many axes each has
    calls: Sequence[Any] = ()  # the cases that `oracle check --inputs` draws from

    # From a real call to a file.

    def record(self, call: Call) -> tuple[Excerpt, Tensors]:
        fields, tensors = self.read(call)
        require(all(tensors[name].numel() for name in self.holds), "it has no tokens")
        case = self.case_type(**{**fields, "probe": RECORDED, "views": call.views})
        case.validate()
        return case, self.select(self.opened(case), tensors)

    @abstractmethod
    def read(self, call: Call) -> tuple[Mapping[str, Any], Tensors]:
        """The fields of the call's case, and the values in it that matter."""

    # From a file to inputs.

    def parse(self, recipe: Mapping[str, Any]) -> Any:
        if recipe.get("probe") != RECORDED:
            return super().parse(recipe)
        return self.opened(self.case_type.from_json(recipe))

    def opened(self, case: Any) -> Any:
        """The case with its `starts`, which a file leaves out."""
        return case if case.starts else case.but(starts=((0, 0),))

    def summary(self, case: Excerpt) -> Summary:
        found = summary(case.tensors, case.sha256)
        require(found.axes == self.holds, f"its tensors are not those of {self.name}")
        return found

    def build(self, case: Any) -> Any:
        if not case.recorded:
            return super().build(case)  # type: ignore[safe-super]
        return self.assemble(case, self.select(case, load(case.tensors, case.sha256)))

    @abstractmethod
    def select(self, case: Any, tensors: Tensors) -> Tensors:
        """The case's part of a file's tensors, in its dtypes: what a file of its own holds."""

    @abstractmethod
    def assemble(self, case: Any, tensors: Tensors) -> Any:
        """The inputs that `build` gives."""

    def alone(self, case: Any) -> tuple[Excerpt, Tensors]:
        """The same inputs, as a case and a file that holds nothing else."""
        return case, self.select(case, load(case.tensors, case.sha256))

    def mismatch(self, case: Any) -> str | None:
        if case.recorded and (name := self.summary(case).flaw):
            return f"the recorded {name} holds NaN or infinity, so no result can be judged"
        return super().mismatch(case)

    def describe(self, case: Any) -> str:
        words = super().describe(case)  # type: ignore[safe-super]
        return words.replace(f"{RECORDED} probe", f"recorded values of {case.source}")

    # On another kernel.

    def fitted(self, case: Any) -> Any:
        """The same call in a form that this kernel takes, or else in the one that comes nearest."""
        forms, axes = list(map(self.drop_waived, self.forms(self.adapted(case)))), self.axes()

        def undeclared(form: Any) -> int:
            return sum(value not in axes[axis] for axis, value in self.config(form).items())

        return next((each for each in forms if takes(self, each)), min(forms, key=undeclared))

    def adapted(self, case: Any) -> Any:
        """The case without what only the kernel that was recorded had a name for."""
        case = case.but(
            views={name: x for name, x in case.views.items() if self.kernel.names(name)}
        )
        return case.but(heads=declared_heads(self, case.heads)) if "heads" in vars(case) else case

    def forms(self, case: Any) -> Iterator[Any]:
        """Cases with the very same values, from the closest on."""
        yield case
        yield case.but(dtype="float32")

    @abstractmethod
    def part(self, rng: Random, case: Any, size: Size | None) -> Any:
        """Some of the call's tokens or, without a size, all that the kernel can take at once."""

    @abstractmethod
    def arranged(self, rng: Random, case: Any, config: Config) -> Any:
        """The case in the configuration's dtypes and pages, with hazards drawn as for any case."""

    # Shrinking keeps the values as they were recorded.

    def twin(self, case: Any) -> Any:
        other = super().twin(case)
        return other.but(probe="normal") if case.recorded else other

    def plainer(self, case: Any) -> Iterator[Any]:
        return iter(()) if case.recorded else super().plainer(case)

    def reconfigure(self, case: Any, axis: str, value: Any) -> Any:
        kept = case.recorded and axis != "page_size"
        return case if kept else super().reconfigure(case, axis, value)

    def smaller(self, case: Any) -> Iterator[tuple[str, Any]]:
        if case.recorded:
            return self.fewer(case)
        return super().smaller(case)  # type: ignore[safe-super]

    @abstractmethod
    def fewer(self, case: Any) -> Iterator[tuple[str, Any]]:
        """`smaller`, for recorded values."""


def fewer_heads(case: Any) -> Iterator[tuple[str, Any]]:
    """Fewer KV heads, each with its query heads, and then smaller groups."""
    q_heads, kv_heads = case.heads
    members, groups = range(q_heads // kv_heads), range(kv_heads)
    choices = [(kept, members) for kept in sublists(groups)]
    choices += [(groups, kept) for kept in sublists(members)]  # type: ignore[misc]
    for kept_groups, kept_members in choices if q_heads % kv_heads == 0 else ():
        heads = [group * len(members) + member for group in kept_groups for member in kept_members]
        yield f"{EARLY} heads", case.with_heads(heads, kept_groups)
