"""What the launchers share: checks of their arguments, and tensors as memory.cuh's structs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.declare import QUANTISED, UsageError, dtype_name

SOURCES = Path(__file__).parent
CACHE_DTYPES = ("auto", *QUANTISED)
PROMISES = ("deterministic", "graph_safe")
H100_SMS = 132  # what is planned for without a GPU


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def expect(
    name: str, x: Tensor | None, shape: Sequence[int | None], dtypes: Collection[str]
) -> None:
    """A kernel sees only an address, so any other tensor would be misread. None is any size."""
    if x is None:
        return
    if dtype_name(x.dtype) not in dtypes:
        raise UsageError(f"{name} must be {' or '.join(dtypes)}, not {dtype_name(x.dtype)}")
    sizes = zip(shape, x.shape, strict=False)
    if x.dim() != len(shape) or any(wanted not in (None, size) for wanted, size in sizes):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise UsageError(f"{name} must have the shape [{wanted}], not {list(x.shape)}")
    if x.stride(-1) != 1 and x.shape[-1] > 1 and x.numel():
        raise UsageError(f"the last axis of {name} must have stride 1, not {x.stride(-1)}")


def expect_dense(name: str, x: Tensor | None, shape: Sequence[int], dtype: str) -> None:
    expect(name, x, shape, [dtype])
    if x is not None and not x.is_contiguous():
        raise UsageError(f"{name} must be contiguous")


def multiprocessors(x: Tensor) -> int:
    """Those of the card that holds `x`."""
    return (
        torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else H100_SMS
    )


def is_aligned(elements: int, *tensors: Tensor) -> bool:
    """Whether the rows (the last axis) of these tensors are whole chunks at aligned addresses."""
    return all(
        each % elements == 0
        for x in tensors
        for each in (x.data_ptr() // x.itemsize, x.shape[-1], *x.stride()[:-1])
    )


def rows(x: Tensor) -> tuple[Tensor, int, int]:
    return x, x.stride(0), x.stride(1)


class Caches(NamedTuple):
    """K and V as two `Cache` structs, and the macros that describe them."""

    k: tuple[object, ...]
    v: tuple[object, ...]
    heads: int
    defines: dict[str, Any]


def caches(k: Tensor, v: Tensor, tokens: Tensor, *, x_packed: bool) -> Caches:
    """The caches for the heads and dtype of `tokens`, which is q or the new keys."""
    dtype, head_size = dtype_name(tokens.dtype), tokens.shape[2]
    v_shape = (None, None, head_size, None) if x_packed else (None, None, None, head_size)
    expect("v_cache", v, v_shape, (dtype, *QUANTISED))
    stored = dtype_name(v.dtype)
    if x_packed:
        (pages, heads, _, page_size), x = v.shape, 16 // v.itemsize
        if head_size % x:
            raise UsageError(f"an x-packed head must be a multiple of {x} lanes, not {head_size}")
        expect("k_cache", k, (pages, heads, head_size // x, page_size, x), [stored])
        k_struct, v_struct = ((each, *map(each.stride, (0, 3, 1, 2))) for each in (k, v))
    else:
        _, page_size, heads, _ = v.shape
        expect("k_cache", k, v.shape, [stored])
        k_struct, v_struct = ((each, *each.stride()) for each in (k, v))
    if not heads * page_size * head_size:
        raise UsageError(f"v_cache has pages without elements: its shape is {list(v.shape)}")
    sizes = {"HEAD": head_size, "PAGE": page_size, "X_PACKED": x_packed}
    return Caches(k_struct, v_struct, heads, {"DTYPE": dtype, "CACHE_DTYPE": stored, **sizes})
