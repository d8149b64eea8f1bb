"""The slips that faults are made of. They do to tensors what a wrong pointer does on a device."""

from __future__ import annotations

import math
import signal
from typing import Any

import torch
from torch import Tensor

from oracle.tools.zoo.caches import raw
from oracle.tools.zoo.entry import Condition, Steps


def chance(share: float) -> Condition:
    """In this share of the calls: a race, as its caller sees it."""
    return lambda s: s.luck < share


def changed(tensor: Tensor, index: Any, value: Any = 0) -> Tensor:
    copy = tensor.clone()
    copy[index] = value
    return copy


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def chopped(tensor: Tensor, bits: int) -> Tensor:
    """float32 with only the first bits of its fraction: rounding toward zero."""
    return (raw(tensor.float()) & -(1 << (23 - bits))).view(torch.float32)


def serial_sum(terms: Tensor, dtype: torch.dtype) -> Tensor:
    """The last axis summed in up to 1,024 steps, with the running total kept in `dtype`."""
    total = terms.new_zeros(terms.shape[:-1])
    for part in terms.chunk(1024, -1):
        total = rounded(total + part.sum(-1), dtype)
    return total


def dense(tensor: Tensor) -> Tensor:
    """The tensor's memory, addressed as if it were contiguous."""
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.dim())]
    return tensor.as_strided(tensor.shape, strides)


def wrap(index: Tensor, bits: int, signed: bool = True) -> Tensor:
    half = 2 ** (bits - 1) * signed
    return (index + half) % 2**bits - half


def offsets(view: Tensor, page: Tensor, row: Tensor) -> Tensor:
    """Where these slots begin in a cache, in elements."""
    return page * view.stride(0) + row * view.stride(1)


def memory(tensor: Tensor) -> Tensor:
    """The whole allocation that a tensor is part of, as integers."""
    return raw(tensor).as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def _cells(view: Tensor, starts: Tensor) -> Tensor:
    heads, lanes = (torch.arange(size, device=view.device) for size in view.shape[2:])
    cells = starts[:, None, None] + heads[:, None] * view.stride(2) + lanes
    return (cells + int(view.storage_offset())).clamp(0, len(memory(view)) - 1)


def peek(view: Tensor, starts: Tensor) -> Tensor:
    """The slots that begin at these offsets from a cache's start."""
    return memory(view)[_cells(view, starts)].view(view.dtype)


def write_wrapped(s: Steps, bits: int, signed: bool, only: int | None = None) -> list[Any]:
    """A hook for `writes`, where offsets (or those of one of K and V) have so many bits."""
    for index, (view, new) in enumerate(s.writes):
        starts = offsets(view, s.to_page, s.to_row)
        starts = wrap(starts, bits, signed) if only in (None, index) else starts
        memory(view)[_cells(view, starts)] = raw(new)
    return []


def overrun(tensor: Tensor) -> None:
    """Zero the element after the last. Past the allocation it would hit somebody else's memory."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory(tensor)[tensor.storage_offset() + last + 1 :][: min(tensor.numel(), 1)] = 0


def times_zero(values: Tensor) -> Tensor:
    """What values add to a sum when they are masked by a weight of 0: nothing, or NaN."""
    return (0 * values.float()).sum()


def page_tail(s: Steps, view: Tensor) -> Tensor:
    """The unused slots of the sequence's last page."""
    return view[int(s.page[-1]), int(s.row[-1]) + 1 :]


def shapes(s: Steps) -> list[Any]:
    """What a cache of compiled kernels is keyed by: its tensor arguments' shapes and dtypes."""
    tensors = [each for each in s.arguments.values() if isinstance(each, Tensor)]
    return [(each.shape, each.dtype) for each in tensors]


def remembered(step: str) -> dict[str, Any]:
    """Hooks that take a step from the previous call, if that had the same shapes."""

    def recall(s: Steps) -> Any:
        return s.previous[1] if s.previous and s.previous[0] == shapes(s) else getattr(s, step)

    def keep(s: Steps) -> Any:
        value = getattr(s, step)
        return shapes(s), value.clone() if isinstance(value, Tensor) else value

    return {step: recall, "keep": keep}


def on_another_stream(s: Steps) -> Tensor:
    """The result, written late by a stream that nobody waits for."""
    late, stream = torch.zeros_like(s.result), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000)
        late.copy_(s.result)
    s.result.record_stream(stream)
    return late


def illegal_access(_: Steps) -> None:
    signal.raise_signal(signal.SIGSEGV)
