"""Plain kernels that write a cache, and the addressing that attention shares with them."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo.entry import Plain, Steps

CACHE_DEFAULTS = {"layout": "nhd", "k_scale": 1.0, "v_scale": 1.0, "real": torch.float32}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw(tensor: Tensor) -> Tensor:
    """The same memory as integers, which every device can index."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def read(view: Tensor, page: Tensor, row: Tensor) -> Tensor:
    """[tokens, kv_heads, head] from a view of `open_cache`."""
    return raw(view)[page, row].view(view.dtype).flatten(2)


def open_cache(s: Steps, head: int) -> None:
    """See K and V as [pages, page, kv_heads, lanes...], whatever the layout. Copies nothing."""
    match s.layout:
        case "nhd":
            views = [s.k_cache, s.v_cache]
        case "hnd":
            views = [s.k_cache.transpose(1, 2), s.v_cache.transpose(1, 2)]
        case "x_packed":
            views = [s.k_cache.permute(0, 3, 1, 2, 4), s.v_cache.permute(0, 3, 1, 2)]
        case "flat":
            views = [each.unflatten(0, (-1, s.page_size)) for each in (s.k_cache, s.v_cache)]
        case "tpu":
            views = [s.kv_cache[:, :, 0::2, :head], s.kv_cache[:, :, 1::2, :head]]
        case "nhd_paired":
            views = [s.kv_cache[:, 0], s.kv_cache[:, 1]]
    s.k_view, s.v_view = views
    s.page_rows = s.k_view.shape[1]


def encode(s: Steps, x: Tensor, scale: float) -> Tensor:
    """Values as the cache stores them: divided by the scale, saturated, rounded to nearest."""
    dtype = s.k_view.dtype
    if dtype.itemsize > 1:
        return x.to(dtype)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    s.x, s.x_scale = x.to(s.real), scale
    s.ratio = s.x / s.x_scale
    s.clamped = s.ratio.clamp(limits.min, limits.max)
    s.code = (s.clamped if dtype.is_floating_point else s.clamped.round()).to(dtype)
    return s.code


def store(s: Steps, key: Tensor, value: Tensor, slots: Tensor) -> None:
    """Write each token to its slot. A negative slot is padding."""
    s.live = slots >= 0
    s.token = s.live.nonzero()[:, 0]
    s.slot = slots[s.token]
    s.to_page, s.to_row = s.slot // s.page_rows, s.slot % s.page_rows
    s.new_k = encode(s, key[s.token], s.k_scale)
    s.new_v = encode(s, value[s.token], s.v_scale)
    s.writes = [(s.k_view, s.new_k), (s.v_view, s.new_v)]
    for view, new in s.writes:
        raw(view)[s.to_page, s.to_row] = raw(new).reshape(len(new), *view.shape[2:])


def cache_write(s: Steps) -> None:
    open_cache(s, s.key.shape[2])
    store(s, s.key, s.value, s.slots)


def copy_pages(s: Steps) -> None:
    s.origin, s.goal = s.pairs.unbind(1)
    s.moved = raw(s.source)[s.origin]
    raw(s.target)[s.goal] = s.moved


def in_one_tensor(plain: Plain, layout: str) -> Plain:
    return plain.but("kv_cache", without="k_cache v_cache", layout=layout)


EIGHT_BITS = ["float8_e4m3fn", "float8_e5m2", "int8"]
WRITE = Plain("cache_write", cache_write, "key value k_cache v_cache slots", CACHE_DEFAULTS)
WRITE_8 = WRITE.but("k_scale v_scale", cache_dtypes=["auto", *EIGHT_BITS])
COPY = Plain("copy_pages", copy_pages, "source target pairs")
