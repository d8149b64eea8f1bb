# mypy: ignore-errors
"""What a script's data is written in, and the guarded memory that it goes into."""

import base64
import math
import zlib
from math import inf, nan  # noqa: F401 (for the data)

from .with_torch import allocate, as_float64, bits, from_bytes, from_numbers, strided, where


class Failure(Exception):
    pass


class at:
    """at[2, 0:16] is that index."""

    def __class_getitem__(cls, index):
        return index


class Bits(int):
    """A value by its bits. Bits(-1) is a NaN."""


def unpack(text):
    return zlib.decompress(base64.b64decode(text))


class Array:
    """`fill` everywhere, and then each of `rows`. Strides and the shift count elements."""

    def __init__(self, dtype, shape, fill=0, rows=(), strides=None, lazy=False, shift=0):
        dense = [math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape))]
        self.dtype, self.shape, self.strides, self.lazy = dtype, shape, strides or dense, lazy
        self.shift = shift  # of its start, past an aligned address
        self.rows = list(rows) if lazy else [(..., fill), *rows]

    def write(self, array):
        for index, values in self.rows:
            if isinstance(values, bytes):
                values = bits(from_bytes(values, self.dtype)).reshape(array[index].shape)
            elif not isinstance(values, Bits):
                values = bits(from_numbers(values, self.dtype))
            bits(array)[index] = values
        return array

    def values(self):
        return self.write(Buffer(self).array)


class Buffer:
    """An array between guard zones. An offset that wraps in int32 lands in those of a huge one."""

    def __init__(self, spec):
        steps = zip(spec.shape, spec.strides, strict=True)
        self.span = 1 + sum((n - 1) * step for n, step in steps) if all(spec.shape) else 0
        guard = 8256 + min(max(spec.strides, default=1), 2**21) // 64 * 64
        self.spec, self.start = spec, guard + (2**31 if spec.lazy and self.span >= 2**29 else 0)
        self.start += spec.shift
        self.memory = allocate(self.start + self.span + guard, spec.dtype, spec.lazy)
        self.array = self.view(spec.shape, spec.strides, 0)

    def view(self, shape, strides, offset):
        return strided(self.memory, shape, strides, self.start + offset)


def demand(name, right, got, describe):
    if len(wrong := where(~right)):
        index = tuple(wrong[0].tolist())
        found = f"{name}{list(index)} is {float(as_float64(got)[index]):.9g}"
        count = f"{len(wrong)} of {math.prod(got.shape)} elements are wrong"
        raise Failure(f"{found}, expected {describe(index)} ({count})")


class Within:
    """A bound of inf asks nothing. Where a bound reaches past `largest`, inf will do."""

    def __init__(self, values, bounds, largest=inf):
        self.values, self.bounds, self.largest = values, bounds, largest

    def check(self, name, array):
        got, want, bound = map(as_float64, (array, self.values.values(), self.bounds.values()))
        right = (abs(got - want) <= bound) | (got == want) | (bound == inf)
        right |= (got != got) & (want != want)
        right |= (got * want == inf) & (abs(want) + bound > self.largest)
        demand(name, right, array, lambda i: f"{float(want[i]):.9g} +- {float(bound[i]):.3g}")


class Exactly:
    def __init__(self, values):
        self.values = values

    def check(self, name, array):
        want = self.values.values()
        a, b = as_float64(array), as_float64(want)
        right = (bits(array) == bits(want)) | ((a != a) & (b != b))
        demand(name, right, array, lambda i: f"exactly {float(b[i]):.9g}")


class Picks:
    """As many distinct indices as `example` has, and then -1. A grade is never, may or must."""

    def __init__(self, example, grades):
        self.example, self.grades = example, grades

    def check(self, name, array):
        rows = array.tolist(), self.example.values().tolist(), self.grades.values().tolist()
        for row, (got, example, grades) in enumerate(zip(*rows, strict=True)):
            count = sum(index >= 0 for index in example)
            picks, rest = set(got[:count]), set(got[count:])
            may, must = ({i for i, grade in enumerate(grades) if grade >= n} for n in (1, 2))
            if len(picks) < count or rest - {-1} or not must <= picks <= may:
                extra, lacking = sorted(picks - may)[:8], sorted(must - picks)[:8]
                words = f"{len(picks)} distinct picks of {count}, followed by {sorted(rest)[:8]}"
                raise Failure(f"{name}[{row}] has {words}. Wrong: {extra}. Missing: {lacking}")


class AnythingBut:
    """The result that was rejected, by a rule that is no bound on single elements."""

    def __init__(self, values):
        self.values = values

    def check(self, name, array):
        if (bits(array) == bits(self.values.values())).all():
            raise Failure(f"{name} is again the result that was rejected")
