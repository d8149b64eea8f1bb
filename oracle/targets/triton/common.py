"""What the kernels share: their formats, how they are compiled, and how they address rows."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

DTYPES = ("bfloat16", "float16", "float32")
CACHE_DTYPES = ("auto", "float8_e4m3fn", "float8_e5m2", "int8")


def unspecialised_jit(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiled once for all values of the run-time arguments.

    Triton would compile anew for every combination of integers that are 1 or multiples of 16.
    All that matters here is whether rows allow wide loads, and `is_aligned` says that in one bit.
    """
    parameters = inspect.signature(function).parameters.values()
    run_time = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=run_time)


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Whether each row (the last axis) of these tensors starts at a multiple of 16 bytes."""
    return all(
        x.data_ptr() % 16 == 0 and all(step * x.itemsize % 16 == 0 for step in x.stride()[:-1])
        for x in tensors
    )


def lanes_for(head_size: int) -> int:
    """The width of a tile that holds one head: a power of two, and enough for a tensor core."""
    return max(16, triton.next_power_of_2(head_size))


@triton.jit
def row_tile(
    starts: tl.tensor,
    live: tl.tensor,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers [rows, LANES] to the heads that begin at `starts`, and the mask of the real ones."""
    lane = tl.arange(0, LANES)[None, :]
    pointers = starts[:, None] + lane
    if ALIGNED:  # the hint must be here: it is dropped from a function's argument
        pointers = tl.multiple_of(pointers, [1, 16])
    return pointers, live[:, None] & (lane < HEAD)


@triton.jit
def load_rows(
    starts: tl.tensor,
    live: tl.tensor,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Rows that are not live are not read: they give 0, whatever their memory holds."""
    pointers, mask = row_tile(starts, live, HEAD, LANES, ALIGNED)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_rows(
    starts: tl.tensor, live: tl.tensor, rows: tl.tensor, HEAD: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    pointers, mask = row_tile(starts, live, HEAD, rows.shape[1], ALIGNED)
    tl.store(pointers, rows, mask)
