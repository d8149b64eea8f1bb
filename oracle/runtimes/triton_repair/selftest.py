"""A quick comparison of the repaired interpreter with torch, made before any kernel is judged."""

import math
from typing import Any

import torch
import triton.language as tl

from oracle.runtimes import bounds
from oracle.runtimes.triton_repair.launch import launch

SIZE = tl.constexpr(256)


def run() -> None:
    """Raise `ArithmeticError`, naming the operation, if the interpreter differs from torch."""
    token = bounds.watched.set(None)
    try:
        _test_casts()
        _test_arithmetic()
        _test_control()
        _test_bounds()
    finally:
        bounds.watched.reset(token)


def _launch(function: Any, *args: object) -> None:
    launch(function, (1,), args, {})


def _expect(what: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    a, b = actual.double().flatten(), expected.double().flatten()
    if not bool(((a == b) | (a.isnan() & b.isnan())).all()):
        raise ArithmeticError(f"the self-test differs from torch in {what}")


def _copy(source: tl.tensor, target: tl.tensor) -> None:
    i = tl.arange(0, SIZE)
    tl.store(target + i, tl.load(source + i))


def _test_casts() -> None:
    special = torch.tensor([0.0, 1.99999, 1 + 2**-8, 1e-3, -1e5, 1e-40, math.inf, math.nan])
    values = torch.cat([special, torch.linspace(-9, 9, 248).sinh()]).float()
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        narrow, wide = torch.empty(256, dtype=dtype), torch.empty_like(values)
        most = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
        _launch(_copy, values, narrow)
        _expect(f"the cast to {dtype}", narrow, values.clamp(-most, most).to(dtype))
        codes = torch.arange(256, dtype=torch.uint8).repeat_interleave(dtype.itemsize).view(dtype)
        _launch(_copy, codes, wide)
        _expect(f"the cast from {dtype}", wide, codes)


def _arithmetic(xs: tl.tensor, ys: tl.tensor, out: tl.tensor, scale: tl.tensor) -> None:
    i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(xs + i), tl.load(ys + i, mask=i < 250, other=-1.5)
    tl.store(out + i, -x * y + 0.5)
    tl.store(out + SIZE + i, tl.where(x < y, tl.abs(x), y))
    tl.store(out + 2 * SIZE + i, tl.dot(x, y))
    tl.store(out + 3 * SIZE + i, tl.sum(x, 1)[:, None] + tl.max(y, 0)[None, :])
    tl.store(out + 4 * SIZE + i, x * scale)


def _test_arithmetic() -> None:
    steps = torch.arange(256).view(16, 16)
    x, y = ((steps * 7 % 31 - 15) / 4).bfloat16(), ((steps * 11 % 97 - 48) / 8).bfloat16()
    out = torch.empty(5, 16, 16, dtype=torch.float32)
    _launch(_arithmetic, x, y, out, 0.1)
    y = y.masked_fill(steps >= 250, -1.5)
    _expect("bfloat16 arithmetic", out[0], -x * y + 0.5)
    _expect("bfloat16 comparisons", out[1], torch.where(x < y, x.abs(), y))
    _expect("the bfloat16 dot", out[2], (x.double()[:, :, None] * y.double()).sum(1))
    _expect("bfloat16 reductions", out[3], x.double().sum(1, keepdim=True) + y.amax(0))
    _expect("float arguments", out[4], x.float() * 0.1)


def _control(lengths: tl.tensor, out: tl.tensor, stride: tl.int64, narrow: tl.tensor) -> None:
    i = tl.arange(0, 4)
    for step in range(tl.load(lengths)):
        tl.store(out + step, step.to(tl.int64))  # type: ignore[attr-defined]
    tl.store(out + 3, stride * narrow)
    tl.store(out + 4, narrow * narrow)
    tl.store(out + 5 + i, (i - 2) // 2, mask=(i > 0) and (i < 3))


def _test_control() -> None:
    out = torch.full((9,), 9)
    _launch(_control, torch.tensor([3], dtype=torch.int32), out, 70000, 70000)
    expected = torch.tensor([0, 1, 2, 70000**2, 70000**2 - 2**32, 9, 0, 0, 9])
    _expect("loops, masks and integer widths", out, expected)


def _test_bounds() -> None:
    source, target = torch.ones(256), torch.zeros(256)
    bounds.watched.set({"source": source, "target": target[:255]})
    try:
        _launch(_copy, source, target)
    except bounds.OutOfBounds:
        return
    raise ArithmeticError("the self-test's store past a buffer went unnoticed")
