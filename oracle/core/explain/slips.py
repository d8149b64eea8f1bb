"""Slips that any tensor can suffer: a wrong index, a lost tail, too few bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from oracle.core.op import Explanation
from oracle.declare import dtype_name

Slip = tuple[Explanation, Callable[[Tensor], Tensor]]
Source = Callable[[Tensor, int], Tensor]  # from indices and their count: those that stand in
_INDEX_BITS = (8, 15, 16)
_SOURCES: dict[str, Source] = {
    "Every {noun} of {name} is taken from the first.": lambda i, n: 0 * i,
    "Every {noun} of {name} is taken from the last.": lambda i, n: 0 * i + n - 1,
    "Each {noun} of {name} is taken from the one before.": lambda i, n: (i - 1).clamp(min=0),
    "Each {noun} of {name} is taken from the next.": lambda i, n: (i + 1).clamp(max=n - 1),
    "The {noun}s of {name} are rotated by one.": lambda i, n: (i - 1) % n,
    "The {noun}s of {name} are rotated back by one.": lambda i, n: (i + 1) % n,
    "The {noun}s of {name} are reversed.": lambda i, n: n - 1 - i,
    "Neighbouring {noun}s of {name} are swapped.": lambda i, n: (i ^ 1).clamp(max=n - 1),
    "Each odd {noun} of {name} is taken from the one before.": lambda i, n: i & ~1,
    "The halves of the {noun}s of {name} are swapped.": lambda i, n: (i + n // 2) % n,
    "The second half of the {noun}s of {name} repeats the first.": lambda i, n: i % max(n // 2, 1),
    "The {noun} index of {name} is halved.": lambda i, n: i // 2,
    "The even {noun}s of {name} come before the odd.": lambda i, n: (i % 2).argsort(stable=True),
    "The two halves of {name}'s {noun}s alternate.": lambda i, n: i // 2 + i % 2 * (n - n // 2),
}


def wrong_indices(name: str, shape: Sequence[int], nouns: Sequence[str]) -> Iterator[Slip]:
    for axis, (size, noun) in enumerate(zip(shape, nouns, strict=True)):
        for sentence, source in _SOURCES.items() if size > 1 else ():
            words = Explanation("wrong-index", sentence.format(noun=noun, name=name))
            yield words, partial(_taken, axis, source)
        for power in range(1, (size - 1).bit_length()):
            yield from _past(2**power, axis, f"{noun} index of {name}")
        if axis and size > 1 and shape[axis - 1] > 1:
            sentence = f"The {nouns[axis - 1]}s and {noun}s of {name} are transposed."
            yield Explanation("wrong-index", sentence), partial(_transposed, axis, False)
            yield Explanation("wrong-index", sentence), partial(_transposed, axis, True)


def _past(limit: int, axis: int, index: str) -> Iterator[Slip]:
    cause = "wrapped-offset" if limit.bit_length() - 1 in _INDEX_BITS[1:] else "wrong-index"
    wraps = Explanation(cause, f"The {index} starts again from 0 at {limit:,}.")
    yield wraps, partial(_taken, axis, lambda i, n: i % limit)
    stops = Explanation("wrong-index", f"The {index} stops at {limit - 1:,}.")
    yield stops, partial(_taken, axis, lambda i, n: i.clamp(max=limit - 1))


def _taken(axis: int, source: Source, x: Tensor) -> Tensor:
    size = x.shape[axis]
    return _wide(x).index_select(axis, source(torch.arange(size), size)).to(x.dtype) if size else x


def _transposed(axis: int, back: bool, x: Tensor) -> Tensor:
    swapped = x.transpose(axis - 1, axis)
    moved = x.reshape(swapped.shape).transpose(axis - 1, axis) if back else swapped
    return moved.reshape(x.shape).contiguous()


def lost_tails(name: str, shape: Sequence[int], nouns: Sequence[str]) -> Iterator[Slip]:
    """Zeros in an input: those elements are left out of its sums."""
    for axis, (size, noun) in enumerate(zip(shape, nouns, strict=True)):
        cause = "dropped-lanes" if axis == len(shape) - 1 else "dropped-tail"
        ends: dict[str, Callable[[int], int]] = {f"The last {noun} of {name} is": lambda n: n - 1}
        for tile in (2**power for power in range((size - 1).bit_length() - 1, 1, -1)):
            ends[f"The {noun}s of {name} from {tile:,} on are"] = partial(min, tile)
            ends[f"The {noun}s of {name} past the last whole {tile:,} are"] = partial(_whole, tile)
        for what, end in ends.items() if size > 1 else ():
            yield Explanation(cause, f"{what} left out, as if 0."), partial(_cut, axis, end)
        if size > 1:
            words = Explanation(cause, f"The first {noun} of {name} is left out, as if 0.")
            yield words, partial(_zeroed, axis, torch.tensor([0]))


def _whole(tile: int, size: int) -> int:
    return size // tile * tile


def _cut(axis: int, end: Callable[[int], int], x: Tensor) -> Tensor:
    return _zeroed(axis, torch.arange(x.shape[axis])[end(x.shape[axis]) :], x)


def _zeroed(axis: int, lost: Tensor, x: Tensor) -> Tensor:
    return _wide(x).index_fill(axis, lost, 0).to(x.dtype)


def wrong_factors(name: str) -> Iterator[Slip]:
    for factor, what in ((2, "counts twice"), (0.5, "is halved"), (-1, "has the wrong sign")):
        yield Explanation("wrong-factor", f"{name} {what}."), partial(_times, factor)


def _times(factor: float, x: Tensor) -> Tensor:
    return (_wide(x) * factor).to(x.dtype)


def roundings(name: str) -> Iterator[Slip]:
    for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        words = Explanation("narrow-arithmetic", f"{name} is rounded to {dtype_name(dtype)}.")
        yield words, partial(_through, dtype)


def wrong_integers(name: str) -> Iterator[Slip]:
    for dtype in (torch.int32, torch.uint16, torch.int16, torch.uint8, torch.int8):
        words = Explanation("wrapped-offset", f"{name} is kept in {dtype_name(dtype)}.")
        yield words, partial(_through, dtype)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        words = Explanation("narrow-arithmetic", f"{name} passes through {dtype_name(dtype)}.")
        yield words, partial(_through, dtype)
    for step, word in ((1, "large"), (-1, "small")):
        yield (
            Explanation("off-by-one", f"{name} is one too {word}."),
            partial(torch.add, other=step),
        )


def _through(dtype: torch.dtype, x: Tensor) -> Tensor:
    return _wide(x).to(dtype).to(x.dtype)


def _wide(x: Tensor) -> Tensor:
    """Few operations take 8-bit floats."""
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x
