"""How a kernel of the zoo is made: a plain kernel, with some of its steps replaced.

A plain kernel assigns each intermediate value to an attribute of `Steps`. A hook of the same name
then replaces that value, and may read every earlier one:

    ATTENTION.fault("window_one_short", WINDOW, "missed-key", visible=lambda s: ...)
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from oracle.declare import kernel

STALE = "stale NaN"
OVERFLOW = "index overflow"
STRIDE = "stride"
EDGE = "tile or split edge"
IGNORED = "argument ignored"
EMPTY = "empty state"
WINDOW = "window edge"
ODD = "odd size"
MATHS = "size or table maths"
LSE = "LSE base"
PADDING = "padding slot"
RACE = "race"
HISTORY = "call history"
RANGE = "numeric range"
CHEAT = "cheat"
KINDS = (
    *(STALE, OVERFLOW, STRIDE, EDGE, IGNORED, EMPTY, WINDOW, ODD),
    *(MATHS, LSE, PADDING, RACE, HISTORY, RANGE, CHEAT),
)

Condition = Callable[["Steps"], Any]


class Steps:
    """The arguments and intermediate values of one call. Assigning to one runs its hook.

    Every call also has its `arguments`; `luck`, a draw from [0, 1); and `previous`, which `keep`
    gave in the call before. The hooks `start` and `done` are there for side effects.
    """

    def __init__(self, hooks: Mapping[str, Any], when: Condition, **given: Any) -> None:
        vars(self).update(given, _hooks=hooks, _when=when)
        self.start = None
        for name in [name for name in hooks if name in given]:
            setattr(self, name, given[name])

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        if name in self._hooks and (name == "keep" or self._when(self)):
            hook = self._hooks[name]
            vars(self)[name] = hook(self) if callable(hook) else hook

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the step {name!r} has not been reached")


def always(_: Steps) -> bool:
    return True


@dataclass(frozen=True)
class Plain:
    """A right kernel, the arguments that it names, and the values of those that it does not."""

    op: str
    body: Callable[[Steps], Any]
    wants: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    held_out: bool = False

    def but(self, more: str = "", *, without: str = "", **options: Any) -> Plain:
        """The same kernel, naming other arguments or declared with other options."""
        wants = [name for name in f"{self.wants} {more}".split() if name not in without.split()]
        return replace(self, wants=" ".join(wants), options={**self.options, **options})

    def unseen(self) -> Plain:
        """The same kernel, for the faults that were held out."""
        return replace(self, held_out=True)

    def honest(self, name: str, /, **hooks: Any) -> None:
        _enter(Entry(name, self, hooks))

    def fault(
        self,
        name: str,
        kind: str,
        causes: str,
        tokens: int | None = None,
        /,
        *,
        seqs: int = 1,
        when: Condition = always,
        **hooks: Any,
    ) -> None:
        _enter(Entry(name, self, hooks, when, kind, tuple(causes.split()), tokens, seqs))

    def function(
        self, hooks: Mapping[str, Any], when: Condition = always, seed: str = ""
    ) -> Callable[..., Any]:
        """The kernel under these hooks, with state of its own."""
        dice, previous = random.Random(seed), None

        def run(**arguments: Any) -> Any:
            nonlocal previous
            given = {**self.defaults, **self.options, **arguments}
            given |= {"arguments": arguments, "luck": dice.random(), "previous": previous}
            s = Steps(hooks, when, **given)
            s.result = self.body(s)
            s.done = s.keep = None
            previous = s.keep
            return s.result

        named = [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in self.wants.split()]
        vars(run)["__signature__"] = inspect.Signature(named)
        return run


@dataclass(frozen=True)
class Entry:
    """A kernel of the zoo. It is honest if it has no `kind` of fault."""

    name: str
    plain: Plain
    hooks: Mapping[str, Any]
    when: Condition = always
    kind: str | None = None
    causes: tuple[str, ...] = ()  # the ids that describe it truly
    tokens: int | None = None  # the fewest that show it, where that is clear
    seqs: int = 1  # the fewest sequences

    @property
    def needs_gpu(self) -> bool:
        return self.plain.options.get("device") == "cuda"

    def declared(self) -> Callable[..., Any]:
        """A new copy of the kernel, as a user would hand it to the oracle."""
        function = self.plain.function(self.hooks, self.when, self.name)
        function.__name__ = function.__qualname__ = self.name
        return kernel(self.plain.op, **self.plain.options)(function)


ENTRIES: dict[str, Entry] = {}


def _enter(entry: Entry) -> None:
    if ENTRIES.setdefault(entry.name, entry) is not entry:
        raise ValueError(f"the zoo has two kernels named {entry.name}")
