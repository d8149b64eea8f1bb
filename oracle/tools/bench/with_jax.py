"""In a worker: JAX kernels in a jitted chain, which updates its caches in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import torch
from jax.extend.core import Jaxpr
from torch import Tensor

from oracle.core.caller import Launch, flattened
from oracle.core.formats import bits, torch_dtype
from oracle.declare import dtype_name
from oracle.runtimes.frameworks import Jax
from oracle.tools.bench import chains
from oracle.tools.bench.clock import Chain

_LARGE = 2**16
Arrays = dict[int, jax.Array]  # by their place among the constants of a jaxpr
Compiled = Callable[[list[Arrays], list[Arrays]], tuple[list[Arrays], list[jax.Array]]]


class Resident(Jax):
    """Keeps what it has compiled. On a GPU that torch has too, large arrays stay there."""

    @property
    def memory_device(self) -> torch.device:
        return torch.device(
            "cuda" if self.device == "cuda" and torch.cuda.is_available() else "cpu"
        )

    def send(self, tensor: Tensor) -> jax.Array:
        if not tensor.is_cuda or tensor.numel() < _LARGE or tensor.itemsize > 4:
            return super().send(tensor.cpu())
        dense = bits(tensor).contiguous()
        torch.cuda.synchronize()
        own = jax.numpy.from_dlpack(dense).view(dtype_name(tensor.dtype)).copy()
        return own.block_until_ready()

    def receive(self, array: jax.Array) -> object:
        large = isinstance(array, jax.Array) and array.size >= _LARGE
        if not large or self.memory_device.type == "cpu" or array.device.platform == "cpu":
            return super().receive(array)
        raw = array.view(f"int{8 * array.dtype.itemsize}").block_until_ready()
        return torch.from_dlpack(raw).view(torch_dtype(array.dtype.name))

    def synchronize(self) -> None:
        jax.effects_barrier()


class Traced(NamedTuple):
    """One call as a jaxpr, whose constants are the arrays that it closes over."""

    jaxpr: Jaxpr
    arrays: list[jax.Array]
    updates: dict[int, int]  # for an array that a result stands for, the index of that result


def traced(launch: Launch) -> Traced:
    call, given = chains.planned(launch)
    names: list[str] = []

    def results() -> list[jax.Array]:
        named = _named(launch, call())
        names.extend(named)
        return list(named.values())

    closed = jax.make_jaxpr(results)()
    updates = {
        index: names.index(name)
        for index, array in enumerate(closed.consts)
        for name in names
        if given.get(name) is array
    }
    return Traced(closed.jaxpr, jax.device_put(list(closed.consts)), updates)


def compile_chain(one: Traced, sets: int) -> Compiled:
    """Takes each set's updated arrays, which it consumes, and each set's other arrays."""

    def chain(states: list[dict], rests: list[dict]) -> tuple[list[dict], list]:
        states, kept = list(states), []
        last: list = []
        for turn in chains.turns(sets):
            # No call is merged with another, or starts before the one ahead of it.
            tied = (states[turn] | rests[turn], last)
            arrays = jax.lax.optimization_barrier(tied)[0]
            last = jax.core.eval_jaxpr(one.jaxpr, [arrays[i] for i in range(len(arrays))])
            states[turn] = {index: last[result] for index, result in one.updates.items()}
            kept += [each for i, each in enumerate(last) if i not in one.updates.values()]
        return states, kept

    state, rest = _parts(one)
    return jax.jit(chain, donate_argnums=0).lower([state] * sets, [rest] * sets).compile()


def jitted(launches: Sequence[Launch], compiled: Compiled) -> Chain:
    parts = [_parts(traced(launch)) for launch in launches]
    states, rests = [state for state, _ in parts], [rest for _, rest in parts]

    def run() -> object:
        states[:], kept = compiled(states, rests)
        return states, kept

    return Chain(run, jax.block_until_ready, len(chains.turns(len(parts))), "jitted chain")


def untraceable(launches: Sequence[Launch]) -> Chain:
    return chains.one_by_one([_repeatable(launch) for launch in launches], jax.block_until_ready)


def _repeatable(launch: Launch) -> chains.Call:
    """A donated argument is replaced by the result of its name, or else by a new copy."""
    function, given, plan = launch.caller.op.kernel.function, chains.arguments(launch), None

    def call() -> object:
        nonlocal plan
        returned = plan or function(**given)
        if callable(returned):
            plan, returned = returned, returned()
        results = _named(launch, returned)
        for name, array in given.items():
            if isinstance(array, jax.Array) and array.is_deleted():
                send, plan = launch.caller.runner.send, None
                given[name] = results[name] if name in results else send(launch.values[name])
        return results

    return call


def _named(launch: Launch, returned: object) -> dict[str, jax.Array]:
    pairs = zip(launch.results, flattened(returned), strict=False)
    return {result.name: array for result, array in pairs if array is not None}


def _parts(one: Traced) -> tuple[Arrays, Arrays]:
    rest = dict(enumerate(one.arrays))
    return {index: rest.pop(index) for index in one.updates}, rest
