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


Shape = tuple[int, ...]
Shapes = Callable[..., list[Shape]]  # from the fields of a `CacheShape`


class CacheShape(NamedTuple):
    """The logical size of a cache, and the bytes in one of its elements."""

    num_pages: int
    page_size: int
    kv_heads: int
    head_size: int
    itemsize: int
    value_size: int | None = None  # of a head of V, unless it is as K's


class Layout(NamedTuple):
    """The shapes of a cache's tensors (one, or K and V), and how to see K and V in them.

    `views(shape, *tensors)` copies nothing. Each view is [pages, page_size, kv_heads, lanes...]:
    an x-packed K keeps its lanes on two axes.
    """

    shapes: Shapes
    views: Callable[..., Sequence[Tensor]]


# In the shapes, b is pages, p the page size, h KV heads and d the size of a head.
def _apart(k: Callable[..., Shape], v: Callable[..., Shape] | None = None) -> Shapes:
    """A tensor for K and one for V, by default of the same form."""

    def shapes(b: int, p: int, h: int, d: int, itemsize: int, dv: int | None = None) -> list[Shape]:
        return [k(b, p, h, d, itemsize), (v or k)(b, p, h, dv or d, itemsize)]

    return shapes


def _fused(kv: Callable[..., Shape]) -> Shapes:
    """One tensor whose rows are K and then V."""
    return lambda b, p, h, d, _, dv=None: [kv(b, p, h, d + (dv or d))]


def _alike(kv: Callable[..., Shape]) -> Shapes:
    """One tensor in which K and V have rows of one size."""

    def shapes(b: int, p: int, h: int, d: int, itemsize: int, dv: int | None = None) -> list[Shape]:
        if dv not in (None, d):
            raise ValueError(f"value_size must be the head size, {d}, in this layout; got {dv}")
        return [kv(b, p, h, d, itemsize)]

    return shapes


def _x_packed(pages: int, page: int, heads: int, head: int, itemsize: int) -> Shape:
    x = 16 // itemsize
    if head % x:
        raise ValueError(f"head_size must be a multiple of {x} in an x-packed cache; got {head}")
    return pages, heads, head // x, page, x


def _tpu_packed(pages: int, page: int, heads: int, head: int, itemsize: int) -> Shape:
    packing = tpu_packing(8 * itemsize)
    return pages, page, ceil_div(2 * heads, packing), packing, round_up(head, TPU_LANES)


def _interleaved(shape: CacheShape, kv: Tensor) -> Sequence[Tensor]:
    """K at even heads and V at odd ones, less the padding of heads and lanes."""
    return [kv[:, :, first : 2 * shape.kv_heads : 2, : shape.head_size] for first in (0, 1)]


def _k_then_v(shape: CacheShape, kv: Tensor) -> Sequence[Tensor]:
    return kv[..., : shape.head_size], kv[..., shape.head_size :]


LAYOUTS: dict[str, Layout] = {
    "nhd": Layout(_apart(lambda b, p, h, d, _: (b, p, h, d)), lambda _, k, v: (k, v)),
    "hnd": Layout(
        _apart(lambda b, p, h, d, _: (b, h, p, d)),
        lambda _, k, v: (k.transpose(1, 2), v.transpose(1, 2)),
    ),
    "x_packed": Layout(
        _apart(_x_packed, lambda b, p, h, d, _: (b, h, d, p)),
        lambda _, k, v: (k.movedim(3, 1), v.movedim(3, 1)),
    ),
    "flat": Layout(
        _apart(lambda b, p, h, d, _: (b * p, h, d)),
        lambda shape, k, v: (k.unflatten(0, shape[:2]), v.unflatten(0, shape[:2])),
    ),
    "openvino_gpu": Layout(
        _apart(lambda b, p, h, d, _: (b, h, d, p), lambda b, p, h, d, _: (b, h, p, d)),
        lambda _, k, v: (k.movedim(3, 1), v.transpose(1, 2)),
    ),
    "head_major": Layout(
        _apart(lambda b, p, h, d, _: (h, b, p, d)),
        lambda _, k, v: (k.movedim(0, 2), v.movedim(0, 2)),
    ),
    "tpu": Layout(
        _alike(lambda b, p, h, d, _: (b, p, 2 * h, round_up(d, TPU_LANES))), _interleaved
    ),
    "tpu_packed": Layout(
        _alike(_tpu_packed), lambda shape, kv: _interleaved(shape, kv.flatten(2, 3))
    ),
    "hnd_fused": Layout(
        _fused(lambda b, p, h, d: (b, h, p, d)),
        lambda shape, kv: _k_then_v(shape, kv.transpose(1, 2)),
    ),
    "nhd_fused": Layout(_fused(lambda b, p, h, d: (b, p, h, d)), _k_then_v),
    "nhd_stacked": Layout(
        _alike(lambda b, p, h, d, _: (2, b, p, h, d)), lambda _, kv: kv.unbind(0)
    ),
    "hnd_stacked": Layout(
        _alike(lambda b, p, h, d, _: (2, b, h, p, d)), lambda _, kv: kv.transpose(2, 3).unbind(0)
    ),
    "nhd_paired": Layout(_alike(lambda b, p, h, d, _: (b, 2, p, h, d)), lambda _, kv: kv.unbind(1)),
    "hnd_paired": Layout(
        _alike(lambda b, p, h, d, _: (b, 2, h, p, d)), lambda _, kv: kv.transpose(2, 3).unbind(1)
    ),
}


def cache_shapes(layout: str, shape: CacheShape) -> list[tuple[int, ...]]:
    """The shapes of the tensors that hold such a cache: K's and V's, or one for both."""
    return _layout(layout).shapes(*shape)


def to_layout(
    layout: str,
    k: Shaped[Tensor, "pages page_size kv_heads head"],
    v: Shaped[Tensor, "pages page_size kv_heads value_size"],
) -> list[Tensor]:
    """The tensors that hold this NHD cache in another layout. Padding is 0."""
    has_shape((None, None, None, None), k=k)
    has_shape((*k.shape[:3], None), v=v)
    pages, page_size, kv_heads, head_size = k.shape
    shape = CacheShape(pages, page_size, kv_heads, head_size, k.itemsize, v.shape[3])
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
