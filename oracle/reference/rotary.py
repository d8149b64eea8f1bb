"""Rotary position embedding, alone and fused with the cache write."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, below, has_shape
from oracle.reference.cache import Scale, cache_write

if TYPE_CHECKING:
    from jaxtyping import Float, Float64, Int, Shaped
    from torch import Tensor


def rope_table(
    num_positions: int,
    rotary_size: int,
    *,
    base: float = 10000.0,
    dtype: torch.dtype = torch.float32,
    precision: torch.dtype = torch.float64,
) -> Float[Tensor, "num_positions rotary_size"]:
    """Row p holds cos(p f), then sin(p f), where f[i] = base^(-2i / rotary_size).

    It is computed in `precision`, then rounded to `dtype`. Engines compute theirs in float32, so
    its error grows with the position.
    """
    at_least(0, num_positions=num_positions, rotary_size=rotary_size)
    if rotary_size % 2:
        raise ValueError(f"rotary_size must be even; got {rotary_size}")
    if not base > 0:
        raise ValueError(f"base must be positive; got {base}")
    frequency = 1 / base ** (torch.arange(0, rotary_size, 2, dtype=precision) / rotary_size)
    angle = torch.arange(num_positions)[:, None] * frequency
    return torch.cat([angle.cos(), angle.sin()], 1).to(dtype)


def rope(
    x: Float[Tensor, "tokens heads head"],
    positions: Int[Tensor, " tokens"],
    cos_sin: Float[Tensor, "num_positions rotary_size"],
    *,
    interleaved: bool = False,
) -> Float64[Tensor, "tokens heads head"]:
    """(a, b) -> (a cos - b sin, b cos + a sin) for each pair of lanes, in float64.

    Pair i is lanes (i, i + rotary_size / 2) as in NeoX, or (2i, 2i + 1) if `interleaved` as in
    GPT-J. Lanes from rotary_size on pass through.
    """
    has_shape((None,), positions=positions)
    has_shape((len(positions), None, None), x=x)
    has_shape((None, None), cos_sin=cos_sin)
    below(len(cos_sin), positions=positions)
    size = cos_sin.shape[1]
    if size % 2 or size > x.shape[2]:
        raise ValueError(f"cos_sin must have an even width of at most {x.shape[2]}; got {size}")
    pair = torch.arange(size // 2, device=x.device)
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + size // 2)
    cos, sin = cos_sin[positions, None].double().tensor_split(2, -1)
    out = x.to(torch.float64, copy=True)
    a, b = out[..., first], out[..., second]
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out


def rope_write(
    q: Float[Tensor, "tokens q_heads head"],
    k: Float[Tensor, "tokens kv_heads head"],
    value: Float[Tensor, "tokens kv_heads value_size"],
    k_cache: Shaped[Tensor, "pages page_size kv_heads head"],
    v_cache: Shaped[Tensor, "pages page_size kv_heads value_size"],
    slots: Int[Tensor, " tokens"],
    positions: Int[Tensor, " tokens"],
    cos_sin: Float[Tensor, "num_positions rotary_size"],
    *,
    interleaved: bool = False,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(rope(q), rope(k), k_cache, v_cache), with the rotated k and the plain value written.

    The rotated q and k come back in float64. What is written is that k, rounded to k's dtype.
    """
    q_out = rope(q, positions, cos_sin, interleaved=interleaved)
    k_out = rope(k, positions, cos_sin, interleaved=interleaved)
    key = k_out.to(k.dtype)
    caches = cache_write(key, value, k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale)
    return q_out, k_out, *caches


def can_fuse_rope_write(
    *, cuda: bool, pool_dtype: torch.dtype | None, sliding_window_pool: bool
) -> bool:
    """SGLang fuses RoPE with the write on CUDA, into a bfloat16 pool without a sliding window."""
    return cuda and pool_dtype == torch.bfloat16 and not sliding_window_pool
