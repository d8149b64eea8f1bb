"""`oracle.op`: a reference function as an op, and the pieces that its author can add to it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar, overload

from oracle.core import registry
from oracle.core.case import require
from oracle.core.explain import Step
from oracle.core.op import Explanation, Op
from oracle.declare import UsageError, choose, parameters
from oracle.spec import signature
from oracle.spec.op import DefinedOp
from oracle.spec.ragged import RaggedOp
from oracle.spec.reference import located

Piece = Callable[..., Any]
P = TypeVar("P", bound=Piece)
Extension = TypeVar("Extension", bound=type[DefinedOp])
OpType = TypeVar("OpType", bound=type[Op])


class Hazard(NamedTuple):
    phrase: str  # completes "It fails only with ..."
    change: Piece


class Mistake(NamedTuple):
    """A wrong formula, which takes the reference's arguments, and the words for it."""

    cause: str
    sentence: str
    formula: Piece
    remedy: str | None = None

    @property
    def explanation(self) -> Explanation:
        return Explanation(self.cause, self.sentence, remedy=self.remedy)


class Definition:
    """An op. It can be called as its reference could.

    Each piece is a function that names what it wants, as a kernel does: any of the op's arguments,
    with floating-point tensors in float64, the size of any axis, and `case`.
    """

    def __init__(self, reference: Piece, /, **keywords: object) -> None:
        functools.update_wrapper(self, reference)
        self.name: str = reference.__name__
        self.reference = reference
        try:
            self.signature = signature.read(reference, keywords)
        except UsageError as error:
            raise UsageError(f"the op {self.name}{located(reference)}: {error}") from None
        self.preparations: list[Piece] = []
        self.unused_parts: list[Piece] = []
        self.probes: dict[str, Piece] = {}
        self.hazards: dict[str, Hazard] = {}
        self.conditions: list[Piece] = []
        self.derived_bound: Piece | None = None
        self.predicates: dict[str, Piece] = {}
        self.laws: dict[str, Piece] = {}
        self.mistakes: list[Mistake] = []
        self.studies: list[Step] = []
        self.base: type[DefinedOp] = RaggedOp if self.signature.ragged.name else DefinedOp
        registry.add(self.name, self.op_type, reference.__module__, self)

    def __setstate__(self, state: dict[str, object]) -> None:
        """An op from a notebook reaches a worker by value, with the kernel."""
        vars(self).update(state)
        registry.add(self.name, self.op_type, "__main__", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def keywords(self) -> Collection[str]:
        """What a kernel of this op can declare: an axis's sizes, or a scalar's value."""
        return [*self.signature.axes, *self.signature.scalars]

    def op_type(self) -> type[Op]:
        return self.base.of(self)

    def prepare(self, function: P) -> P:
        """Make the drawn arguments valid. It returns a dict of those that it replaces.

        It may also name `random`, a stream of random tensors.
        """
        self.preparations.append(self._checked(function, "random"))
        return function

    def unused(self, function: P) -> P:
        """What no result may depend on. It returns a dict of masks over tensors' leading axes.

        Those elements hold NaN or infinity or, under `finite_unused_slots`, large values.
        """
        self.unused_parts.append(self._checked(function))
        return function

    def probe(self, function: P) -> P:
        """Values for some of the cases, under the function's name. It is written like `prepare`."""
        self.probes[function.__name__] = self._checked(function, "random")
        return function

    def hazard(self, phrase: str) -> Callable[[P], P]:
        """Something that some cases have, and that a kernel can waive by the function's name.

        It is written like `prepare`. `phrase` completes "It fails only with ...".
        """

        def add(function: P) -> P:
            self.hazards[function.__name__] = Hazard(phrase, self._checked(function, "random"))
            return function

        return add

    def requires(self, function: P) -> P:
        """A condition on the sizes and scalars of every case, such as `k <= experts`."""
        for name in parameters(function):
            choose("size or scalar", name, [*self.signature.size_names, *self.signature.scalars])
        self.conditions.append(function)
        return function

    def bound(self, function: P) -> P:
        """The greatest error of a right kernel, for each element of each result.

        It may also name `exact`, which is what the reference returns, and `precision`.
        """
        self.derived_bound = self._checked(function, "exact", "precision")
        return function

    def accepts(self, *results: str) -> Callable[[P], P]:
        """A predicate that judges these results, or all, where ties leave several answers right.

        It may also name `got` and `exact`: what the kernel and the reference return.
        """
        known = self.signature.results
        names = [choose("result", name, known) for name in results] or list(known)

        def add(function: P) -> P:
            self.predicates |= dict.fromkeys(names, self._checked(function, "got", "exact"))
            return function

        return add

    def law(self, function: P) -> P:
        """Something to assert of several calls, under the function's name.

        It names `call`: `call(x=2 * x)` gives the kernel's results on the case with other values.
        """
        self.laws[function.__name__.replace("_", " ")] = self._checked(function, "call")
        return function

    def mistake(self, cause: str, sentence: str, remedy: str | None = None) -> Callable[[P], P]:
        """A wrong formula. A finding names it if it reproduces the kernel's results."""

        def add(function: P) -> P:
            self.mistakes.append(Mistake(cause, sentence, self._checked(function), remedy))
            return function

        return add

    def explains(self, step: Step) -> Step:
        """A study of a wrong result that makes calls of its own, in place of the mistakes."""
        self.studies.append(step)
        return step

    def extend(self, subclass: Extension) -> Extension:
        """Take over any step of drawing, building or explaining, in a subclass of `DefinedOp`."""
        require(issubclass(subclass, self.base), f"extend {self.name} from {self.base.__name__}")
        self.base = subclass
        return subclass

    def _checked(self, function: P, *more: str) -> P:
        known = [*self.signature.parameters, *self.signature.size_names, "case", *more]
        try:
            for name in parameters(function):
                choose("parameter", name, list(dict.fromkeys(known)))
        except UsageError as error:
            raise UsageError(f"the op {self.name}{located(function)}: {error}") from None
        return function


@overload
def op(reference: OpType, /) -> OpType: ...
@overload
def op(reference: Piece, /, **keywords: object) -> Definition: ...
@overload
def op(**keywords: object) -> Callable[[Piece], Definition]: ...


def op(reference: Piece | None = None, /, **keywords: object) -> object:
    """Define an op by its reference: a plain torch function with shapes in its annotations.

    A keyword lists the values to draw for an axis or a scalar, or it is `oracle.axis`,
    `oracle.below`, `oracle.offsets` or `oracle.pool`. An op that no annotation can describe is a
    subclass of `Op`.
    """
    if reference is None:
        return functools.partial(op, **keywords)
    if isinstance(reference, type) and issubclass(reference, Op):
        registry.add(reference.name, lambda: reference, reference.__module__)
        return reference
    require(
        inspect.isfunction(reference) and reference.__name__.isidentifier(),
        f"oracle.op goes on a function with a name, not on {reference!r:.60}",
    )
    return Definition(reference, **keywords)
