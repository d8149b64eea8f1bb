"""In a worker: a kernel's calls on several sets of inputs in turn, ready to be timed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from oracle.core.caller import Launch, hand_over
from oracle.tools.bench.clock import Chain

Call = Callable[[], object]
CALLS = 8  # in a graph or a jitted chain, at least


def arguments(launch: Launch) -> dict[str, object]:
    caller = launch.caller
    return hand_over(caller.op, launch.values, launch.memory, caller.runner.send)


def planned(launch: Launch) -> tuple[Call, dict[str, object]]:
    """What is to be timed of a kernel, which may plan first, and the arguments that it has."""
    function, given = launch.caller.op.kernel.function, arguments(launch)
    if callable(returned := function(**given)):
        return returned, given
    given = arguments(launch)  # those may have been donated
    return functools.partial(function, **given), given


def turns(sets: int) -> list[int]:
    """The set that each call of a chain takes."""
    return list(range(sets)) * -(-CALLS // sets)


def captured(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, object]:
    """A graph of these calls, and what the last one returned."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = [call() for call in calls]
    return graph, returned[-1]


def graph(launches: Sequence[Launch]) -> Chain:
    calls = [planned(launch)[0] for launch in launches]
    for call in calls:  # whatever is compiled or allocated once, must be so before the capture
        call()
    chain = [calls[turn] for turn in turns(len(calls))]
    replayed, _ = captured(chain)

    def run() -> object:
        replayed.replay()
        return calls  # whose plans must outlive the graph

    return Chain(run, lambda _: torch.cuda.synchronize(), len(chain), "CUDA graph")


def one_by_one(calls: Sequence[Call], wait: Callable[[object], object]) -> Chain:
    """The host's part of each call counts, unless the device is the slower."""
    for call in calls:
        wait(call())
    ring = itertools.cycle(calls)
    return Chain(lambda: next(ring)(), wait, 1, "plain calls")
