"""`triton.autotune` without timings: each trial runs one configuration, and they take turns.

This module imports Triton only once the target has.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from triton.runtime import Autotuner, Config

State = Literal["run", "offered", "cannot be launched", "pruned"]
BENCHMARKED = "after benchmarking"  # stands among the configurations that a trial pins


@dataclass
class Tuning:
    """What the tuners are to choose in one trial, and what became of each configuration."""

    pinned: Sequence[str] = ()
    turn: int | None = None  # for a tuner that has none of those. By default its first
    states: dict[str, State] = field(default_factory=dict)
    benchmarked: set[Autotuner] = field(default_factory=set)

    def in_order(self, tuner: Autotuner, offered: list[Config]) -> list[Config]:
        """The chosen configuration, and those to fall back on if it cannot be launched."""
        for config in (*tuner.configs, *offered):
            self.states.setdefault(label(tuner, config), "pruned")
        for name in (label(tuner, config) for config in offered):
            if self.states[name] == "pruned":
                self.states[name] = "offered"
        own = zlib.crc32(tuner.base_fn.__name__.encode())  # so that tuners do not keep in step
        first = 0 if self.turn is None else (self.turn + own) % len(offered)
        rotated = offered[first:] + offered[:first]
        return sorted(rotated, key=lambda config: label(tuner, config) not in self.pinned)


_tunings: list[Tuning] = []


@contextlib.contextmanager
def choosing(pinned: Sequence[str], turn: int) -> Iterator[Tuning]:
    _tunings.append(Tuning(pinned, turn))
    try:
        yield _tunings[-1]
    finally:
        _tunings.pop()


def label(tuner: Autotuner, config: Config) -> str:
    values = ", ".join(f"{name}={value}" for name, value in config.all_kwargs().items())
    return f"{tuner.base_fn.__name__}({values})"


def adopt(autotuner: ModuleType, interpreted: bool) -> None:
    """Outside a trial, as in a benchmark, a tuner on a GPU works as usual."""
    stock = autotuner.Autotuner.run

    @functools.wraps(stock)
    def run(tuner: Autotuner, *args: object, **kwargs: object) -> object:
        if len(tuner.configs) == 1 or not (_tunings or interpreted):
            return stock(tuner, *args, **kwargs)
        return _run(_tunings[-1] if _tunings else Tuning(), tuner, args, kwargs)

    autotuner.Autotuner.run = run


def _run(
    tuning: Tuning, tuner: Autotuner, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources, PTXASError

    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    offered, skipped = list(tuner.prune_configs(kwargs)), []
    if not offered:
        raise ValueError(f"every configuration of {tuner.base_fn.__name__} was pruned")
    for config in tuning.in_order(tuner, offered):
        named = tuner.nargs | kwargs | config.all_kwargs()
        launch = functools.partial(tuner.fn.run, *args, **kwargs, **config.all_kwargs())
        tuner.best_config, tuning.states[label(tuner, config)] = config, "run"
        try:
            if BENCHMARKED in tuning.pinned and offered[1:] and tuner not in tuning.benchmarked:
                _as_in_a_benchmark(tuner, config, named, launch)
                tuning.benchmarked.add(tuner)
            if config.pre_hook:
                config.pre_hook(named)
            return launch()
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError) as error:  # as Triton does
            tuning.states[label(tuner, config)] = "cannot be launched"
            skipped.append(error)
    raise skipped[0]


def _as_in_a_benchmark(
    tuner: Autotuner, config: Config, named: dict[str, object], launch: Callable[[], object]
) -> None:
    """One launch between the hooks that are meant to undo it."""
    if config.pre_hook:
        config.pre_hook(named)
    tuner.pre_hook(named)
    try:
        launch()
    except Exception as error:
        tuner.post_hook(named, exception=error)
        raise
    tuner.post_hook(named, exception=None)
    tuner.pre_hook(named, reset_only=True)
