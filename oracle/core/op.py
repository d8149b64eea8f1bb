"""What the engine needs to know of an op. A new op subclasses `Op`, and the engine is unchanged."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from oracle.core import alignment, views
from oracle.core.case import Case, require
from oracle.core.compare import Score
from oracle.core.expectations import Expectations, Outputs, judge
from oracle.core.figures import Keys
from oracle.core.formats import FORMATS, Precision
from oracle.core.memory import Memory
from oracle.core.roles import Roles
from oracle.core.sizes import Size, chance
from oracle.core.violation import Violation
from oracle.core.weight_dtypes import WeightDtypes
from oracle.declare import Kernel, UsageError, choose, dtype_name, parameters
from oracle.reference.layouts import LAYOUTS

if TYPE_CHECKING:
    from oracle.core.caller import Caller

C = TypeVar("C", bound=Case)
Inputs = TypeVar("Inputs")
Config = Mapping[str, Any]

# The option that declares the values of each axis.
OPTIONS = {
    "dtype": "dtypes",
    "cache_dtype": "cache_dtypes",
    "head_size": "head_sizes",
    "value_size": "value_sizes",
    "state_size": "state_sizes",
    "page_size": "page_sizes",
    "query_len": "query_lens",
    "heads": "heads",
}
SWITCH = (False, False, False, True, True)  # the axis of a feature that can be off


class Law(NamedTuple):
    """Something that holds of a right kernel. It gets `weight` cases in a hundred."""

    name: str
    check: Callable[[Caller, Any], None]
    weight: int
    trait: str | None = None  # that it measures


class AnyWidth(tuple[int, ...]):
    """The shape of a result whose last columns are not judged, so a kernel may return fewer."""


class Result(NamedTuple):
    """A tensor that the kernel returns, or fills if it takes an argument of this name."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    optional: bool = False
    axes: tuple[str, ...] = ()  # their names, for a picture


@dataclass(frozen=True)
class Condition(Generic[C]):
    """A feature or hazard that a case has, and the same case without it.

    A failure that goes away `without` it needs the condition. `waiver` is its name in `assumes`.
    """

    name: str
    phrase: str  # completes "It fails only with ..."
    without: C
    waiver: str | None = None


class Explanation(NamedTuple):
    """A tested hypothesis of a failure. `cause` is a stable id, and `remedy` a declaration."""

    cause: str
    headline: str
    details: tuple[str, ...] = ()
    remedy: str | None = None


class Op(Roles[C], ABC, Generic[C, Inputs]):
    """An op, bound to the kernel under test.

    Case -> `build` -> logical inputs -> `pack` -> arguments -> the kernel -> `judge`.
    """

    name: ClassVar[str]
    case_type: type[C]
    arguments: tuple[str, ...]  # every name that a kernel may take
    features: tuple[str, ...] = ()  # those of them that are drawn only if named
    hints: tuple[str, ...] = ("kv_heads", "dtype")  # what `oracle.verify` may be told besides
    extremes: tuple[str, ...] = ("tokens",)  # the axes of large cases, in rotation
    layouts: tuple[str, ...] = tuple(LAYOUTS)  # of a cache
    # Which of "verify", "capture" and "bench" do not take it, and why. Every other one does.
    lacks: ClassVar[Mapping[str, str]] = {}
    judge_name = "derived bound"  # for the report
    stretches = False  # whether smaller cases may have an extreme too
    heads_seen: int | None = None  # 0 if it has only the query heads of a pair, 1 only the KV heads

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        self.kernel = kernel
        self.options = kernel.options
        self.device = device
        self.waived = set(self.options.assumes)
        if self.options.framework == "jax":  # its arrays have no strides, and are never lazy
            self.waived |= {"dense_inputs", "small_pool", "small_tensors"}
        if "alignment_safe" not in self.options.promises or self.options.framework == "jax":
            self.waived.add("aligned_rows")

    @functools.cached_property
    def weight_dtypes(self) -> WeightDtypes:
        return WeightDtypes(self)

    # What the kernel takes.

    def validate(self) -> None:
        """Raise `UsageError` if the kernel names or declares what this op does not have."""
        choose("layout", self.options.layout, self.layouts)
        for name in self.kernel.wants:
            choose(f"{self.name} parameter", name, (*self.arguments, "scratch"))
        for name in self.options.own:
            require(self.keywords(), f"{self.name} has no option `sizes`")
            choose(f"axis of {self.name}", name, self.keywords())
        self.weight_dtypes.validate()
        for name in self.options.ignored_scales:
            named = name in self.ignorable_scales()
            require(named, f"`ignored_scales` lists {name}, which the kernel does not take")
        for name in parameters(self.options.supports) if self.options.supports else ():
            choose("parameter of `supports`", name, (*self.facts(), *self.weight_dtypes.groups))

    def keywords(self) -> Collection[str]:
        """The axes and scalars whose values a kernel can list under their own names."""
        return ()

    def facts(self) -> tuple[str, ...]:
        """What `supports` may ask about: attributes of a case."""
        return ("dtype", *self.features)

    def fact(self, case: C, name: str) -> Any:
        value = getattr(case, name)
        return _DtypeName(value) if name.endswith("dtype") else value

    def named_features(self) -> list[str]:
        return [feature for feature in self.features if self.kernel.names(feature)]

    def untested(self) -> list[str]:
        features = [feature for feature in self.features if feature not in self.named_features()]
        taken = self.kernel.names("weight_offset") and not self.options.declares("weight_offset")
        options = {"weight_dtypes": self.weight_dtypes.untested, "weight_offset": taken}
        return features + [name for name, undeclared in options.items() if undeclared]

    def not_applicable(self) -> list[str]:
        jax = self.options.framework == "jax"
        return ["strides", "guard zones", "huge pools"] if jax else []

    def precision(self, dtype: str) -> Precision:
        return Precision.of(dtype, self.options.numerics)

    def drawn_precision(self, dtype: str) -> Precision:
        """What values are drawn to fit. `numerics` narrows them only under its waiver."""
        waived = "moderate_values" in self.waived
        return Precision.of(dtype, self.options.numerics if waived else {})

    def parse(self, recipe: Mapping[str, Any]) -> C:
        """A case from its JSON, or a `UsageError` that names what is wrong with it."""
        return self.case_type.from_json(recipe)

    def refusal(self, case: C) -> str | None:
        """Why the kernel does not take this case, if it does not."""
        if reason := self.mismatch(case):
            return reason
        if supports := self.options.supports:
            dtypes = {x: _DtypeName(y) for x, y in self.weight_dtypes.facts(case).items()}
            asked = {x: dtypes.get(x) or self.fact(case, x) for x in parameters(supports)}
            try:
                return None if supports(**asked) else "`supports` is false"
            except Exception as error:
                raise UsageError(f"`supports` raised {error!r} for {asked}") from None
        return None

    def mismatch(self, case: C) -> str | None:
        """Why the kernel's declaration leaves this case out, if it does."""
        for axis, value in self.config(case).items():
            declared = getattr(self.options, OPTIONS[axis]) if axis in OPTIONS else ()
            if declared and value not in self.axes()[axis]:
                return f"the case has {axis} {value}, which `{OPTIONS[axis]}` does not list"
        for condition in self.conditions(case):
            if condition.waiver in self.waived:
                return f"the case has {condition.phrase}, and the kernel assumes {condition.waiver}"
            if condition.name in self.features and condition.name not in self.named_features():
                return f"the case uses {condition.name}, which the kernel does not name"
        if case.repeated_past and self.copies(case) > self.most_copies(case):
            return "no engine's batch has so many copies of the case's rows"
        return self.weight_dtypes.mismatch(case)

    # Drawing cases.

    @abstractmethod
    def axes(self) -> Mapping[str, Sequence[Any]]:
        """The choices that kernels compile for, by the case's field. A feature's is `SWITCH`."""

    def declared(self) -> Mapping[str, Sequence[Any]]:
        """The axes whose values the kernel lists. A pass must have judged each of those."""
        declares = self.options.declares
        return {x: y for x, y in self.axes().items() if x in OPTIONS and declares(OPTIONS[x])}

    def declared_heads(self, heads: tuple[int, int]) -> tuple[int, int]:
        """The declared pair that stands for these heads, and otherwise `heads`."""
        side, pairs = self.heads_seen, self.declared().get("heads", ())
        if side is None or heads in pairs:
            return heads
        return next((pair for pair in pairs if pair[side] == heads[side]), heads)

    def sized(self) -> Sequence[str]:
        """The axes that a report accounts for value by value, in the order that they shrink."""
        order = "heads", "query_len", "value_size", "head_size", "page_size", "cache_dtype", "dtype"
        return [axis for axis in order if axis in self.axes()]

    def allows(self, config: Config) -> bool:
        """Whether these choices go together."""
        return True

    def config(self, case: C) -> Config:
        """The case's value on each axis."""
        return {
            axis: getattr(case, axis) is not None if values is SWITCH else getattr(case, axis)
            for axis, values in self.axes().items()
        }

    def cost(self, config: Config) -> float:
        """What a token costs in this configuration. Large cases prefer light ones."""
        return 1

    @abstractmethod
    def generate(self, rng: Random, config: Config, size: Size) -> C:
        """A valid case, with any hazard: `drop_waived` takes out those that are waived."""

    def draw(self, rng: Random, config: Config, size: Size) -> C:
        """A case for the kernel: what the op generates, and what is drawn alike for every op."""
        case = self.weight_dtypes.drawn(rng, self.generate(rng, config, size))
        if chance(rng, 0.3):
            case = case.but(leftovers="large")
        if "aligned_rows" not in self.waived and chance(rng, 0.06):
            case = rng.choice(alignment.variants(self, case) or [case])
        return self.drop_waived(case)

    def drop_waived(self, case: C) -> C:
        """The case without the hazards that the kernel waives, and in dtypes that it takes."""
        case = self.weight_dtypes.fitted(case)
        while found := next((c for c in self.conditions(case) if c.waiver in self.waived), None):
            case = found.without
        return case

    def draw_views(self, rng: Random, choices: Mapping[str, Sequence[str]]) -> dict[str, str]:
        return views.draw(rng, self.kernel, choices)

    def listed(self, name: str) -> Sequence[object]:
        """The only values that a scalar takes, if it has such a list."""
        return ()

    def twin(self, case: C) -> C:
        """A case with the same shapes and scalars, and other contents."""
        return case.but(seed=case.seed + 1)

    def precursor(self, case: C) -> C | None:
        """A case with the same shapes and less work, which an engine could have run before."""
        return None

    @property
    def goals(self) -> Sequence[str]:
        """The sizes that a search should reach. The report lists those that it did not."""
        return ()

    def reached(self, case: C) -> set[str]:
        """The goals that this case meets."""
        return set()

    # Shrinking.

    def conditions(self, case: C) -> Iterator[Condition[C]]:
        """The hazards and features that the case has. A feature's is named after it."""
        activations = self.activations(case) if case.far_rows else {}
        for name, phrase, rest, waiver in views.hazards(case.views, self.kernel, activations):
            yield Condition(name, phrase, case.but(views=rest), waiver)
        if case.repeated_past:
            phrase = f"rows repeated past element 2^{case.repeated_past.bit_length() - 1}"
            yield Condition("many_rows", phrase, case.but(repeated_past=0), "small_tensors")
        if self.options.numerics and case.dtype in FORMATS:
            precision = self.precision(case.dtype)
            if precision.has_less_range and (milder := self.moderated(case, precision)) != case:
                phrase = "values that a format in its `numerics` may not hold"
                yield Condition("extreme_values", phrase, milder, "moderate_values")
        yield from (Condition(*each) for each in self.weight_dtypes.unusual(case))
        if case.leftovers != "nan":
            phrase = "large finite values left in scratch, outputs and new allocations"
            yield Condition("large_leftovers", phrase, case.but(leftovers="nan"))

    def plainer(self, case: C) -> Iterator[C]:
        """The same shapes with values that are easier to read, from the plainest on."""
        return iter(())

    @abstractmethod
    def smaller(self, case: C) -> Iterator[tuple[str, C]]:
        """Smaller neighbours, each with the name of what was shrunk, from the boldest on."""

    def reconfigure(self, case: C, axis: str, value: Any) -> C:
        """The case with another dtype or size."""
        return case.but(**{axis: value})

    def nearby(self, case: C) -> Iterator[tuple[str, C]]:
        """Close cases that a reader would try next, each completing "It passes with ..."."""
        return iter(())

    @abstractmethod
    def describe(self, case: C) -> str:
        """The case in one line."""

    def values_in_words(self, case: C) -> str:
        """Where the case's values come from. It ends `describe`."""
        return f"{vars(case)['probe']} probe"

    # Running and judging.

    @abstractmethod
    def build(self, case: C) -> Inputs:
        """The logical tensors, on the CPU, in a dataclass that keeps the case as `case`.

        They depend on the case alone, and must never change: give a changed probe a new name.
        """

    @abstractmethod
    def pack(self, inputs: Inputs, memory: Memory) -> Mapping[str, Any]:
        """Every argument by name: a value, or a function that makes it if the kernel names it.

        Tensors go into guarded buffers unless the op has put them in `memory` itself.
        """

    @abstractmethod
    def results(self, inputs: Inputs) -> Sequence[Result]:
        """What a call yields, in the order in which a kernel returns it."""

    @abstractmethod
    def expectations(self, inputs: Inputs) -> Expectations:
        """What each result, and each region that may be written, must be after the call."""

    def judge(self, inputs: Inputs, outputs: Outputs) -> Score:
        """Raise `Violation` unless the outputs are as expected."""
        return judge(self.expectations(inputs), outputs)

    def defined(self, inputs: Inputs, outputs: Outputs) -> Outputs:
        """The outputs without the parts that may hold anything."""
        return outputs

    def measure(self, inputs: Inputs, outputs: Outputs) -> Mapping[str, float]:
        """Costlier figures on a right result, taken on some cases. The report has the maxima."""
        return {}

    def laws(self) -> Sequence[Law]:
        """The op's own laws, beyond those that hold for every op."""
        return ()

    def measuring(
        self, trait: str, name: str, check: Callable[[Caller, C], None], weight: int = 3
    ) -> Law:
        """A law that measures this trait. A promise is worth more cases."""
        return Law(name, check, 12 if trait in self.options.promises else weight, trait)

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        """Why the call failed, if that can be tested. Without a caller, no call can be made.

        The evidence has the call's `inputs` and, after a wrong value, its `outputs`.
        """
        return None

    def keys_seen(self, violation: Violation, caller: Caller) -> Keys | None:
        """For the picture of a wrong value: the keys that the worst query gives weight."""
        return None

    def from_arguments(self, arguments: Mapping[str, Any], returned: Any) -> tuple[Inputs, Outputs]:
        """A caller's own arguments and results, in the form that `judge` takes."""
        why = self.lacks.get("verify", "it has no `from_arguments`")
        raise UsageError(f"oracle.verify does not take {self.name}: {why}; use oracle.check")

    def given(self, arguments: Mapping[str, Any], name: str, dim: int | None = None) -> Tensor:
        """A tensor that `from_arguments` cannot do without."""
        tensor = arguments.get(name)
        require(isinstance(tensor, Tensor), f"{self.name} needs the tensor `{name}`")
        assert isinstance(tensor, Tensor)
        require(dim in (None, tensor.dim()), f"{name} needs {dim} axes, not {list(tensor.shape)}")
        return tensor


def takes(op: Op, case: Case) -> bool:
    """Whether the case is valid and within what the kernel declares."""
    try:
        case.validate()
    except UsageError:
        return False
    return not op.refusal(case)


class _DtypeName(str):
    """A dtype's name that also equals any framework's object for that dtype."""

    def __eq__(self, other: object) -> bool:
        return str(self) == dtype_name(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__
