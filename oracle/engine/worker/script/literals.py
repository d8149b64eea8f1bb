"""Tensors as the few statements that fill them. Each number rounds to the exact bits."""

from __future__ import annotations

import base64
import collections
import itertools
import math
import re
import textwrap
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from oracle.core.buffer import span
from oracle.core.formats import bits

_READABLE = 6000  # numbers that are tried for one tensor; beyond them it is compressed
_PIECE = 2**16  # elements of a huge pool that are looked at together
_PERIODS = range(1, 9)
_WIDTH = 96  # a loop indents by four more
_UNBROKEN = re.compile(r"""'(\\.|[^'])*'|"(\\.|[^"])*"| = |\(\([\d, ]*\), [^()]*\)""")

Index = tuple[str, ...]
Ranges = list[tuple[int, int]]


class _TooLong(Exception):
    pass


class Speller:
    """Writes the statements for the variable `name`. Elements are passed around as their bits."""

    def __init__(self, name: str, dtype: torch.dtype, array: str) -> None:
        self.name, self.dtype, self.array = name, dtype, array
        self._known: dict[int, str] = {}
        self._spent = 0

    def statements(self, tensor: Tensor, under: int | None, used: Ranges | None) -> list[str]:
        """What makes `tensor` of one that is `under` everywhere, or only in the ranges `used`."""
        pieces = [((), tensor.cpu())] if used is None else list(_pieces(tensor, (), used))
        try:
            return [x for index, part in pieces for x in self._shortest(index, bits(part), under)]
        except _TooLong:
            raws = ((index, bits(x).contiguous().numpy().tobytes()) for index, x in pieces)
            return [f"unpack({self._at(index)}, {packed(raw)})" for index, raw in raws]

    def number(self, pattern: int) -> str:
        """The shortest number that rounds to these bits. All NaNs are one."""
        if not self.dtype.is_floating_point:
            return str(self._element(pattern).item())
        if pattern not in self._known:
            exact = float(self._element(pattern))
            short = [float(f"{exact:.{n}g}") for n in range(1, 18)]
            short = [exact] * (len(repr(exact)) < 8) + short
            rounded = torch.tensor(short, dtype=torch.float64).to(self.dtype).double().tolist()
            right = (a for a, b in zip(short, rounded, strict=True) if b == exact)
            self._known[pattern] = number(next(right, exact))
        return self._known[pattern]

    def _element(self, pattern: int) -> Tensor:
        integer = getattr(torch, f"int{8 * self.dtype.itemsize}")
        return torch.tensor(pattern, dtype=integer).view(self.dtype)

    def _shortest(self, index: Index, part: Tensor, under: int | None) -> list[str]:
        if not part.numel():
            return []
        self._spend(2)
        usual = commonest(part)
        there = under is not None and self.number(under) == self.number(usual)
        ground = [] if there else [f"{self._at(index)} = {self.number(usual)}"]
        if (part == usual).all():
            return ground
        ways = [] if (few := self._scattered(index, part, usual)) is None else [ground + few]
        tile = _tile(part)
        if tile.numel() <= 256 or part.dim() == 1:
            ways.append([self._tiled(index, part, tile)])
        if part.dim() > 1 and min(map(_length, ways), default=math.inf) > 1.5 * _WIDTH:
            grounded = 2 * (part == usual).sum() > part.numel()
            rows = self._by_rows(index, part, usual if grounded else under)
            ways.append(ground + rows if grounded else rows)
        return min(ways, key=_length)

    def _by_rows(self, index: Index, part: Tensor, under: int | None) -> list[str]:
        """Equal rows are written together."""
        equal = collections.defaultdict(list)
        for i, row in enumerate(part.contiguous().numpy()):
            equal[row.tobytes()].append(i)
        runs = [run for rows in equal.values() for run in _progressions(rows)]
        return [x for r in runs for x in self._shortest((*index, _slice(r)), part[r.start], under)]

    def _scattered(self, index: Index, part: Tensor, usual: int) -> list[str] | None:
        """A few values at a few places, such as a diagonal."""
        odd = part[part != usual]
        if len(odd) > 512 or len(values := odd.unique().tolist()) > 4:
            return None
        lines = []
        for each in values:
            axes = (part == each).nonzero().T.tolist()
            at = [str(axis[0]) if len(set(axis)) == 1 else integers(axis) for axis in axes]
            lines.append(wrapped(f"{self._at((*index, *at))} = {self.number(each)}"))
        return lines

    def _tiled(self, index: Index, part: Tensor, tile: Tensor) -> str:
        whole = tile.shape == part.shape and self.dtype != torch.float64
        while tile.dim() > 1 and len(tile) == 1:
            tile = tile[0]
        at, values = self._at(index), self._nested(tile)
        return wrapped(f"{at} = {self.array}({values})" if whole else f"fill({at}, {values})")

    def _nested(self, tile: Tensor) -> str:
        if tile.dim() > 1:
            return f"[{', '.join(map(self._nested, tile))}]"
        runs = [(each, len(list(run))) for each, run in itertools.groupby(tile.tolist())]
        if self.dtype in (torch.int32, torch.int64):
            text = integers(tile.tolist())
            self._spend(text.count(","))
            return text
        self._spend(len(runs))
        terms = []
        for long, group in itertools.groupby(runs, key=lambda run: run[1] > 5):
            words = [(self.number(each), count) for each, count in group]
            if long:
                terms += [f"[{text}] * {count}" for text, count in words]
            else:
                terms.append(f"[{', '.join(text for text, count in words for _ in range(count))}]")
        return " + ".join(terms)

    def _spend(self, numbers: int) -> None:
        self._spent += numbers
        if self._spent > _READABLE:
            raise _TooLong

    def _at(self, index: Index) -> str:
        return f"{self.name}[{', '.join(index) or '...'}]"


def commonest(tensor: Tensor) -> int:
    """The bits that most of a sample of the elements have."""
    flat = bits(tensor).flatten()
    patterns, counts = flat[:: max(len(flat) // _PIECE, 1) | 1].unique(return_counts=True)
    return int(patterns[counts.argmax()]) if len(flat) else 0


def number(value: float) -> str:
    return "-0.0" if repr(value) == "-0.0" else repr(value).removesuffix(".0")


def integers(values: Sequence[int]) -> str:
    """A list, with ranges for what is evenly spaced."""
    terms: list[str] = []
    for run in _progressions(values):
        terms += [f"*{run}".replace("(0, ", "(", run.step == 1)] if len(run) > 4 else map(str, run)
    return terms[0][1:] if len(terms) == 1 and terms[0][0] == "*" else f"[{', '.join(terms)}]"


def ranges(ids: Tensor) -> Ranges:
    """The runs of consecutive numbers."""
    runs = ids.tensor_split(((ids[1:] != ids[:-1] + 1).nonzero()[:, 0] + 1).tolist())
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def packed(raw: bytes) -> str:
    return f'"""\n{base64.encodebytes(zlib.compress(raw)).decode()}"""'


def rounded(value: float, bound: float) -> tuple[float, float]:
    """Without the digits that the bound makes meaningless. It grows by 2% at most."""
    if not 0 < bound < math.inf or not math.isfinite(value):
        return 0.0 if bound == math.inf else value, bound
    digits = 2 - math.floor(math.log10(bound))
    return round(value, digits) + 0.0, round(bound + 10.0**-digits, digits)


def wrapped(statement: str) -> str:
    """Lines end at spaces inside brackets, but not inside a string or an expected element."""
    kept = _UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), statement)
    lines = textwrap.wrap(
        kept, _WIDTH, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False
    )
    return "\n".join(lines).replace("\0", " ")


def _length(lines: list[str]) -> int:
    return sum(max(len(line), _WIDTH) for line in lines)


def _tile(part: Tensor) -> Tensor:
    """The corner of `part` that it repeats along every axis."""
    for axis, size in enumerate(part.shape):
        for period in (each for each in _PERIODS if each == 1 or each < size - 1):
            if torch.equal(*(part.narrow(axis, start, size - period) for start in (0, period))):
                part = part.narrow(axis, 0, period)
                break
    return part


def _progressions(values: Sequence[int]) -> Iterator[range]:
    start = 0
    while start < len(values):
        stop, step = start + 1, values[min(start + 1, len(values) - 1)] - values[start]
        while step > 0 and stop < len(values) and values[stop] - values[stop - 1] == step:
            stop += 1
        yield range(values[start], values[stop - 1] + 1, max(step, 1))
        start = stop


def _slice(run: range) -> str:
    step = f":{run.step}" * (run.step > 1)
    return str(run.start) if len(run) == 1 else f"{run.start}:{run.stop}{step}"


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
    for i, inner in meeting.items():
        yield from _pieces(part[i], (*index, str(i)), inner)
