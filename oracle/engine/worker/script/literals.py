"""Tensors as Python source: readable where they are small, and exact in every bit."""

from __future__ import annotations

import base64
import itertools
import math
import textwrap
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from oracle.core.buffer import span, view_strides
from oracle.core.formats import bits
from oracle.declare import dtype_name

READABLE = 30_000  # characters for one tensor; beyond them it is compressed
_PIECE = 2**16  # elements of a huge pool that are looked at together
_WIDTH = 88

Index = tuple[int | slice, ...]
Ranges = list[tuple[int, int]]


def array(tensor: Tensor, used: Ranges | None = None) -> str:
    """`Array(...)`. A huge pool is zero but for the ranges of elements `used`."""
    words = [repr(dtype_name(tensor.dtype)), repr(tuple(tensor.shape))]
    if list(tensor.stride()) != view_strides(tensor.shape, "dense"):
        words.append(f"strides={tensor.stride()}")
    if shift := tensor.data_ptr() % 16 // tensor.itemsize * (tensor.storage_offset() > 0):
        words.append(f"shift={shift}")
    if used is None:
        pieces: list[tuple[Index, Tensor]] = [((), tensor.cpu())]
        fill = _commonest(pieces[0][1])
    else:
        pieces, fill = list(_pieces(tensor, (), used)), 0
    speller = _Speller(tensor.dtype, fill)
    rows = speller.rows(pieces)
    if rows is None:
        rows = [f"({_at(index)}, {packed(_raw(piece))})" for index, piece in pieces]
    words.append(f"fill={speller.number(fill)}" if used is None else "lazy=True")
    if rows:
        words.append(block("rows=[", rows, "]"))
    return f"Array({', '.join(words)})"


def block(opening: str, items: list[str], closing: str) -> str:
    """A display of these items, on one line if they fit."""
    if len(line := f"{opening}{', '.join(items)}{closing}") < 60 and "\n" not in line:
        return line
    body = textwrap.indent("".join(f"{each},\n" for each in items), "    ")
    return f"{opening}\n{body}{closing}"


def packed(raw: bytes) -> str:
    text = base64.encodebytes(zlib.compress(raw)).decode()
    return f'unpack("""\n{text}""")'


def value(thing: object) -> str:
    """A scalar argument, or an index."""
    if isinstance(thing, Tensor):
        return _wrapped(value(thing.tolist()))
    if isinstance(thing, tuple):
        return f"({', '.join(map(value, thing))}{',' * (len(thing) == 1)})"
    return "..." if thing is ... else repr(thing)


def tidy(values: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Drop the digits that the bounds make meaningless. A bound grows by 2% at most."""
    if values.numel() > READABLE:
        return values, bounds
    pairs = []
    for exact, bound in zip(values.flatten().tolist(), bounds.flatten().tolist(), strict=True):
        if 0 < bound < math.inf:
            digits = 2 - math.floor(math.log10(bound))
            pairs.append((round(exact, digits) + 0.0, round(bound + 10.0**-digits, digits)))
        else:
            pairs.append((0.0 if bound == math.inf else exact, bound))
    short = [torch.tensor([pair[i] for pair in pairs], dtype=torch.float64) for i in (0, 1)]
    return short[0].view(values.shape), short[1].view(values.shape)


class _Speller:
    """Spells the elements of one dtype, which it is given as bits."""

    def __init__(self, dtype: torch.dtype, fill: int) -> None:
        self.dtype = dtype
        self.fill = fill
        self._known: dict[int, str] = {}

    def rows(self, pieces: list[tuple[Index, Tensor]]) -> list[str] | None:
        """What differs from the fill; None if that is too long, or cannot be said in numbers."""
        rows, length = [], 0
        for index, row in itertools.chain(*(self._runs(i, bits(piece)) for i, piece in pieces)):
            if row.numel() > 100 * READABLE:
                return None
            text = self._list(row.tolist()) if row.dim() else self.number(int(row))
            length += len(text) + 20
            if length > READABLE or (row.dim() and "Bits" in text):
                return None
            rows.append(_wrapped(f"({_at(index)}, {text})"))
        return rows

    def number(self, pattern: int) -> str:
        """The shortest number that rounds to these bits."""
        if pattern not in self._known:
            self._known[pattern] = self._shortest(pattern)
        return self._known[pattern]

    def _shortest(self, pattern: int) -> str:
        if not self.dtype.is_floating_point:
            return str(pattern)
        integer = getattr(torch, f"int{8 * self.dtype.itemsize}")
        exact = float(torch.tensor(pattern, dtype=integer).view(self.dtype))
        whole = [exact] if exact.is_integer() and abs(exact) < 1e6 else []
        for short in itertools.chain(whole, (float(f"{exact:.{n}g}") for n in range(1, 18))):
            if int(bits(torch.tensor(short, dtype=torch.float64).to(self.dtype))) == pattern:
                return repr(short).removesuffix(".0") if repr(short) != "-0.0" else "-0.0"
        return f"Bits({pattern})"

    def _runs(self, index: Index, part: Tensor) -> Iterator[tuple[Index, Tensor]]:
        """Single values and last-axis rows, with the indices that they are broadcast to."""
        if not part.numel():
            return
        first = part[(0,) * part.dim()]
        if (part == first).all():
            if first != self.fill:
                yield index, first
        elif part.dim() == 1:
            yield index, part
        else:
            changes = (part[1:] != part[:-1]).flatten(1).any(1).nonzero()[:, 0] + 1
            for start, stop in itertools.pairwise([0, *changes.tolist(), len(part)]):
                step = start if stop == start + 1 else slice(start, stop)
                yield from self._runs((*index, step), part[start])

    def _list(self, patterns: list[int]) -> str:
        runs = [(self.number(each), len(list(run))) for each, run in itertools.groupby(patterns)]
        terms = []
        for long, group in itertools.groupby(runs, key=lambda run: run[1] > 5):
            if long:
                terms += [f"[{text}] * {count}" for text, count in group]
            else:
                terms.append(f"[{', '.join(text for text, count in group for _ in range(count))}]")
        return " + ".join(terms)


def _commonest(tensor: Tensor) -> int:
    """The bits that most of a sample of the elements have, or zero if none stand out."""
    flat = bits(tensor).flatten()
    patterns, counts = flat[:: max(len(flat) // _PIECE, 1) | 1].unique(return_counts=True)
    return int(patterns[counts.argmax()]) if len(flat) and 4 * counts.max() > counts.sum() else 0


def _pieces(part: Tensor, index: Index, used: Ranges) -> Iterator[tuple[Index, Tensor]]:
    """Small parts that together hold all of `used`, which counts from the start of `part`."""
    if part.numel() <= _PIECE or part.dim() == 1:
        yield index, part.cpu()
        return
    step, extent = part.stride(0), span(part.shape[1:], part.stride()[1:])
    meeting: dict[int, Ranges] = {}
    for start, stop in used:
        for i in range(max((start - extent) // step + 1, 0), min(-(-stop // step), len(part))):
            meeting.setdefault(i, []).append((start - i * step, stop - i * step))
    for i, ranges in meeting.items():
        yield from _pieces(part[i], (*index, i), ranges)


def _raw(tensor: Tensor) -> bytes:
    return bits(tensor).contiguous().numpy().tobytes()


def _at(index: Index) -> str:
    steps = [
        f"{each.start}:{each.stop}" if isinstance(each, slice) else str(each) for each in index
    ]
    return f"at[{', '.join(steps) or '...'}]"


def _wrapped(text: str) -> str:
    lines = textwrap.wrap(text, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines)
