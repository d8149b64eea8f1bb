# mypy: ignore-errors
"""Calls the kernel, and checks what it returned and what it wrote."""

import contextlib
import ctypes
import math

import torch

from .data import Array, Bits, Buffer, Failure
from .with_torch import address, bits, copy, from_numbers, receive, send, synchronize, where

BUFFERS, SCRATCH, HEAP = {}, {}, {}


def place(name, spec):
    """An argument as the kernel takes it, at the address that it had in the last call."""
    if isinstance(spec, list):
        return [place(f"{name}[{i}]", each) for i, each in enumerate(spec)]
    if not isinstance(spec, Array):
        return spec
    old = BUFFERS[name].spec if name in BUFFERS else None
    layout = "dtype", "shape", "strides", "shift"
    if not old or any(getattr(old, each) != getattr(spec, each) for each in layout):
        BUFFERS[name] = Buffer(spec)
    elif old.lazy:
        for index, _ in old.rows:
            bits(BUFFERS[name].array)[index] = 0
    BUFFERS[name].spec = spec
    if f"around {name}" in HEAP and not spec.lazy:
        fill(BUFFERS[name].memory, HEAP[f"around {name}"])
    return send(spec.write(BUFFERS[name].array))


def scratch(name, shape, dtype, zeroed=False):
    """A workspace: poisoned at each call or, if `zeroed`, cleared once and kept."""
    shape = tuple(map(int, shape)) if hasattr(shape, "__len__") else (int(shape),)
    dtype = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    spec, old = Array(dtype, shape, Bits(0 if zeroed else -1)), SCRATCH.get(name)
    if not old or (old.spec.dtype, old.spec.shape) != (dtype, shape):
        SCRATCH[name] = Buffer(spec)
    if not zeroed or SCRATCH[name] is not old:
        spec.write(SCRATCH[name].array)
    if not zeroed and "scratch" in HEAP:
        fill(SCRATCH[name].array, HEAP["scratch"])
    return send(SCRATCH[name].array)


def fill(array, byte):
    bits(array)[...] = int.from_bytes(bytes([byte] * array.itemsize), "little", signed=True)


def flattened(returned):
    nested = isinstance(returned, tuple | list)
    return [item for each in returned for item in flattened(each)] if nested else [returned]


def named_results(returned, results):
    items = flattened(returned)
    if len(items) > len(results):
        raise Failure(f"the kernel returned {len(items)} values, for {list(results)}")
    found = {}
    for name, item in zip(results, items + [None] * len(results), strict=False):
        dtype, shape, *optional = results[name]
        if item is None and (optional or name in BUFFERS):
            continue
        array = receive(item)
        if dtype == "int64" and "int" in str(getattr(item, "dtype", type(item))):  # of any width
            whole = from_numbers(int(item) if array is None else array.tolist(), dtype)
            array = whole.reshape(getattr(item, "shape", ()))
        if array is None:
            raise Failure(f"the kernel returned {type(item).__name__} for {name}, not an array")
        if shape and shape[-1] < 0:  # later columns are not judged, so they may be missing
            shape, width = (*shape[:-1], -shape[-1]), min(-shape[-1], *array.shape[-1:])
            if tuple(array.shape[:-1]) == shape[:-1] and str(array.dtype).endswith(dtype):
                given, array = array, Array(dtype, shape, Bits(-1)).values()
                array[..., :width] = given[..., :width]
        if (str(array.dtype).removeprefix("torch."), tuple(array.shape)) != (dtype, shape):
            got = f"{array.dtype} {list(array.shape)}"
            raise Failure(f"the kernel returned {name} as {got}, not {dtype} {list(shape)}")
        found[name] = array
    return found


def watched(call):
    """The memory that is compared after the call: of a huge pool, only a part."""
    parts = {}
    for name, buffer in BUFFERS.items():
        first, stop = -buffer.start, len(buffer.memory)
        if buffer.spec.lazy:
            first, stop = call.get("watch", {}).get(name, (0, 0))
        parts[name] = first, bits(buffer.memory)[buffer.start + first : buffer.start + stop]
    return parts


def observe(call, fire):
    """The results of one call, which must write nothing else."""
    before = {name: copy(part) for name, (_, part) in watched(call).items()}
    regions = {}
    for name, (argument, index, *layout) in call.get("writes", {}).items():
        view = BUFFERS[argument].view(*layout) if layout else BUFFERS[argument].array
        regions[name] = view, index, copy(bits(view)[index])
    results = {}
    for name, array in named_results(fire(), call["results"]).items():
        if name not in BUFFERS:
            results[name] = copy(array)
        elif address(array) != address(own := BUFFERS[name].array):
            if (watched(call)[name][1] != before[name]).any() and (bits(own) != bits(array)).any():
                raise Failure(f"the kernel returned a new {name}, and left other values in the old")
            bits(own)[...] = copy(bits(array))
    results |= {name: copy(bits(x)[i]).view(x.dtype) for name, (x, i, _) in regions.items()}
    for view, index, old in regions.values():
        bits(view)[index] = old
    for name, (first, part) in watched(call).items():
        if len(changed := where(part != before[name])):
            offset, span = first + int(changed[0][0]), BUFFERS[name].span
            raise Failure(f"a stray write to {name}, at element {offset} of {span}")
    for name, each in SCRATCH.items():
        guards = bits(each.memory)[: each.start], bits(each.memory)[each.start + each.span :]
        if any((guard != -1).any() for guard in guards):
            raise Failure(f"a stray write outside the scratch buffer {name!r}")
    return results


class Caller:
    """Each public method is one way to make a call. A kernel may return a plan, which is run."""

    def __init__(self, kernel):
        self.kernel, self.plan, self.results = kernel, None, []

    def earlier(self, call):
        """A call that only leaves its traces in the kernel."""
        with contextlib.suppress(Exception):
            self.fresh(call)
        self.results.clear()

    def fresh(self, call):
        BUFFERS.clear()
        self.in_the_same_memory(call)

    def in_the_same_memory(self, call):
        self.plan = None
        self.with_the_same_plan(call)

    def with_the_same_plan(self, call, fire=None):
        with contextlib.suppress(AttributeError, OSError):  # glibc fills new memory: with NaN
            ctypes.CDLL(None).mallopt(-6, 0x1FF ^ call.get("heap", {}).get("poison", 0xFF))
        HEAP.clear()
        HEAP.update(call.get("heap", {}))
        self.arguments = {name: place(name, spec) for name, spec in call["arguments"].items()}
        self.arguments |= {new: self.arguments[old] for new, old in call.get("aliases", {}).items()}
        results = observe(call, lambda: self._waited(fire or self.fire))
        for name, expected in call.get("expected", {}).items():
            if name in results:
                expected.check(name, results[name])
        self.results = [*self.results[-15:], results]

    def fire(self):
        if self.plan is None:
            returned = self.kernel(**self.arguments)
            if not callable(returned):
                return returned
            self.plan = returned
        return self.plan()

    def _waited(self, fire):
        synchronize()
        returned = fire()
        synchronize()
        return returned


def agree(caller, name, *sides):
    """Ranges of elements of two calls' results must have the same bits."""
    if any(name not in caller.results[call] for call, _ in sides):
        return
    flat = [(bits(caller.results[call][name]).reshape(-1), ranges) for call, ranges in sides]
    one, other = ([x for a, b in ranges for x in row[a:b].tolist()] for row, ranges in flat)
    if count := sum(a != b for a, b in zip(one, other, strict=True)):
        raise Failure(f"{count} of {len(one)} elements of {name} differ between two calls")


def behind_other_work(caller, call):
    """Calls on a stream of their own, while first the default stream and then that one is busy."""
    own = torch.cuda.Stream()

    def fire(busy):
        data = [x.array for x in BUFFERS.values() if x.array.is_floating_point()]
        data = [bits(x) for x in data if math.prod(x.shape) < 2**26]
        saved = [x.clone() for x in data]
        for x in data:
            x.fill_(-1)
        torch.cuda.synchronize()
        with torch.cuda.stream(busy):
            torch.cuda._sleep(1_000_000_000)
        with torch.cuda.stream(own):
            for x, contents in zip(data, saved, strict=True):
                x.copy_(contents)
            returned = caller.fire()
            items = flattened(returned)
            data += [bits(x) for x in items if isinstance(x, torch.Tensor) and x.numel() < 2**26]
            early = [x.clone() for x in data]
        torch.cuda.synchronize()
        if not all(map(torch.equal, early, data)):
            raise Failure("the results changed after the current stream had finished")
        return returned

    for busy in (torch.cuda.default_stream(), own, own, own):
        caller.with_the_same_plan(call, lambda busy=busy: fire(busy))


def as_a_graph(caller, call):
    """Capture the last call, and replay it on these contents."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = caller.fire()
    caller.with_the_same_plan(call, lambda: (graph.replay(), returned)[1])
