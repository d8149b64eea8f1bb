"""How engines lay a KV cache out. The references use NHD: [pages, page_size, kv_heads, head]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from oracle.reference._checks import has_shape
from oracle.reference.page_maths import TPU_LANES, ceil_div, round_up, tpu_packing

if TYPE_CHECKING:
    from jaxtyping import Shaped
    from torch import Tensor


class CacheShape(NamedTuple):
    """The logical size of a cache, and the bytes in one of its elements."""

    num_pages: int
    page_size: int
    kv_heads: int
    head_size: int
    itemsize: int


class Layout(NamedTuple):
    """The shapes of a cache's tensors (one, or K and V), and how to see K and V in them.

    `views(shape, *tensors)` copies nothing. Each view is [pages, page_size, kv_heads, lanes...]:
    an x-packed K keeps its lanes on two axes.
    """

    shapes: Callable[..., list[tuple[int, ...]]]
    views: Callable[..., Sequence[Tensor]]


def _x_packed(pages: int, page: int, heads: int, head: int, itemsize: int) -> list[tuple[int, ...]]:
    x = 16 // itemsize
    if head % x:
        raise ValueError(f"head_size must be a multiple of {x} in an x-packed cache; got {head}")
    return [(pages, heads, head // x, page, x), (pages, heads, head, page)]


def _tpu_packed(
    pages: int, page: int, heads: int, head: int, itemsize: int
) -> list[tuple[int, ...]]:
    packing = tpu_packing(8 * itemsize)
    return [(pages, page, ceil_div(2 * heads, packing), packing, round_up(head, TPU_LANES))]


def _interleaved(shape: CacheShape, kv: Tensor) -> Sequence[Tensor]:
    """K at even heads and V at odd ones, less the padding of heads and lanes."""
    return [kv[:, :, first : 2 * shape.kv_heads : 2, : shape.head_size] for first in (0, 1)]


# In the shapes, b is pages, p the page size, h KV heads and d the head size.
LAYOUTS: dict[str, Layout] = {
    "nhd": Layout(lambda b, p, h, d, _: [(b, p, h, d)] * 2, lambda _, k, v: (k, v)),
    "hnd": Layout(
        lambda b, p, h, d, _: [(b, h, p, d)] * 2,
        lambda _, k, v: (k.transpose(1, 2), v.transpose(1, 2)),
    ),
    "x_packed": Layout(_x_packed, lambda _, k, v: (k.movedim(3, 1), v.movedim(3, 1))),
    "flat": Layout(
        lambda b, p, h, d, _: [(b * p, h, d)] * 2,
        lambda shape, k, v: (k.unflatten(0, shape[:2]), v.unflatten(0, shape[:2])),
    ),
    "openvino_gpu": Layout(
        lambda b, p, h, d, _: [(b, h, d, p), (b, h, p, d)],
        lambda _, k, v: (k.movedim(3, 1), v.transpose(1, 2)),
    ),
    "head_major": Layout(
        lambda b, p, h, d, _: [(h, b, p, d)] * 2,
        lambda _, k, v: (k.movedim(0, 2), v.movedim(0, 2)),
    ),
    "tpu": Layout(lambda b, p, h, d, _: [(b, p, 2 * h, round_up(d, TPU_LANES))], _interleaved),
    "tpu_packed": Layout(_tpu_packed, lambda shape, kv: _interleaved(shape, kv.flatten(2, 3))),
    "hnd_fused": Layout(
        lambda b, p, h, d, _: [(b, h, p, 2 * d)], lambda _, kv: kv.transpose(1, 2).chunk(2, -1)
    ),
    "nhd_stacked": Layout(lambda b, p, h, d, _: [(2, b, p, h, d)], lambda _, kv: kv.unbind(0)),
    "hnd_stacked": Layout(
        lambda b, p, h, d, _: [(2, b, h, p, d)], lambda _, kv: kv.transpose(2, 3).unbind(0)
    ),
    "nhd_paired": Layout(lambda b, p, h, d, _: [(b, 2, p, h, d)], lambda _, kv: kv.unbind(1)),
    "hnd_paired": Layout(
        lambda b, p, h, d, _: [(b, 2, h, p, d)], lambda _, kv: kv.transpose(2, 3).unbind(1)
    ),
}


def cache_shapes(layout: str, shape: CacheShape) -> list[tuple[int, ...]]:
    """The shapes of the tensors that hold such a cache: K's and V's, or one for both."""
    return _layout(layout).shapes(*shape)


def to_layout(
    layout: str,
    k: Shaped[Tensor, "pages page_size kv_heads head"],
    v: Shaped[Tensor, "pages page_size kv_heads head"],
) -> list[Tensor]:
    """The tensors that hold this NHD cache in another layout. Padding is 0."""
    has_shape((None, None, None, None), k=k)
    has_shape(k.shape, v=v)
    pages, page_size, kv_heads, head_size = k.shape
    shape = CacheShape(pages, page_size, kv_heads, head_size, k.itemsize)
    tensors = [k.new_zeros(each) for each in cache_shapes(layout, shape)]
    for view, logical in zip(_layout(layout).views(shape, *tensors), (k, v), strict=True):
        view.copy_(logical.reshape(view.shape))
    return tensors


def from_layout(layout: str, tensors: Sequence[Tensor], shape: CacheShape) -> tuple[Tensor, Tensor]:
    """NHD copies of the K and V that `tensors` hold."""
    expected, found = cache_shapes(layout, shape), [tuple(each.shape) for each in tensors]
    if found != expected:
        raise ValueError(f"tensors must have the shapes {expected} in {layout!r}; got {found}")
    k, v = _layout(layout).views(shape, *tensors)
    dense = torch.contiguous_format
    return k.flatten(3).clone(memory_format=dense), v.flatten(3).clone(memory_format=dense)


def _layout(name: str) -> Layout:
    if name not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}; got {name!r}")
    return LAYOUTS[name]
