# mypy: ignore-errors
"""Calls the kernel, and checks what it gave."""

import contextlib  # noqa: F401 (for scripts, as the others with this mark are)
import ctypes  # noqa: F401
import faulthandler  # noqa: F401
import os
import sys
import traceback
import zlib  # noqa: F401
from math import inf, nan  # noqa: F401

from .with_torch import as_array, finished, poisoned, sent

kernel, RESULTS = None, ()  # each script has its own
WORKSPACES = {}


def call(**arguments):
    try:
        returned = kernel(**sent(arguments))
        returned = finished(returned() if callable(returned) else returned)  # it may plan first
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        refused = type(error).__name__ == "Unsupported"
        print("NOT RUN:" if refused else "FAIL:", f"the kernel raised {error!r}")
        sys.exit(2 if refused else 1)
    return {name: x for name, x in zip(RESULTS, listed(returned), strict=False) if x is not None}


def listed(x):
    return [y for each in x for y in listed(each)] if isinstance(x, tuple | list) else [x]


def fail(words):
    print("FAIL:", words)
    sys.exit(1)


def expect(name, result, elements):
    """Each element is an index, the right value, and a bound on the error."""
    for index, value, bound in elements:
        got = float(as_array(result)[index])
        if not (abs(got - value) <= bound or got == value):
            print(f"FAIL: {name}{list(index)} is {got:.6g}, expected {value} +- {bound}")
            sys.exit(1)


def expect_exactly(name, result, elements):
    """Each element is an index and its value. One NaN is as good as another."""
    for index, value in elements:
        got = float(as_array(result)[index])
        if repr(got) != repr(float(value)):
            fail(f"{name}{list(index)} is {got:.6g}, expected exactly {value}")


def numbers(result, ranges=((0, None),)):
    """These ranges of the result's elements, in one list."""
    flat = as_array(result).reshape(-1)
    return [float(x) for start, stop in ranges for x in flat[start:stop].tolist()]


def expect_all(name, results, values, bounds):
    for i, (got, value, bound) in enumerate(zip(results, values, bounds, strict=True)):
        if not (abs(got - value) <= bound or bound == inf or repr(got) == repr(value)):
            fail(f"element {i} of {name} is {got:.6g}, expected {value} +- {bound}")


def agree(name, one, other):
    if count := sum(repr(a) != repr(b) for a, b in zip(one, other, strict=True)):
        fail(f"{count} of {len(one)} elements of {name} differ between two calls")


def expect_picks(name, row, count, must, may):
    """`count` distinct indices and then -1: all of `must`, and the others from `may`."""
    picks, rest = set(row[:count]), set(row[count:])
    extra, lacking = sorted(picks - {*must, *may})[:8], sorted({*must} - picks)[:8]
    if len(picks) < count or rest - {-1} or extra or lacking:
        words = f"{len(picks)} distinct picks of {count}, followed by {sorted(rest)[:8]}"
        fail(f"{name} has {words}. Wrong: {extra}. Missing: {lacking}")


def expect_form(name, result, dtypes, shape):
    """An axis of None may have any size."""
    dtype, sizes = str(getattr(result, "dtype", type(result))), list(getattr(result, "shape", ()))
    wrong = any(due not in (size, None) for size, due in zip(sizes, shape, strict=False))
    if dtype not in dtypes or len(sizes) != len(shape) or wrong:
        fail(f"the kernel returned {name} as {dtype} {sizes}, not {dtypes[0]} {shape}")


def scratch(name, shape, dtype, zeroed=False, byte=255):
    """A workspace: full of NaN at each call or, if `zeroed`, cleared once and kept."""
    shape = [int(size) for size in shape] if hasattr(shape, "__len__") else [int(shape)]
    key = name, str(shape), str(dtype)
    if not zeroed or key not in WORKSPACES:
        WORKSPACES[key] = poisoned(shape, dtype, 0 if zeroed else byte)
    return WORKSPACES[key]


def guarded_scratch(name, shape, dtype, zeroed=False):
    """A workspace between two guard zones of NaN, which are rows of the same allocation."""
    shape = [int(size) for size in shape] if hasattr(shape, "__len__") else [int(shape)]
    rows = -(-8192 // max(poisoned(shape, dtype, 0).nbytes, 1))
    memory = poisoned([2 * rows + 1, *shape], dtype, 255)
    memory[rows] = poisoned(shape, dtype, 0 if zeroed else 255)
    WORKSPACES[name] = memory[:rows], memory[rows + 1 :]
    return memory[rows]


def with_one_plan(kernel):
    """A kernel that plans first does so only once."""
    plans = []

    def run(**arguments):
        returned = plans[0] if plans else kernel(**arguments)
        plans[:] = [returned] if callable(returned) else []
        return returned() if plans else returned

    return run


def supervise():
    """The script goes on in a child process, which ends with 100 if the kernel passes."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (100, 2):
            how = f"signal {-status}" if status < 0 else f"status {status}"
            fail(f"the kernel crashed or hung: its process ended with {how}")
        sys.exit(status % 100)
