"""Rotary position embedding, on one axis or three, and fused with the norm or the cache write."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, below, has_shape
from oracle.reference.cache import Scale, cache_write
from oracle.reference.norm import qk_norm

if TYPE_CHECKING:
    from jaxtyping import Float, Float64, Int, Shaped
    from torch import Tensor

SECTION_STYLES = ("blocks", "interleaved", "round_robin")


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


def section_axes(sections: Sequence[int], section_style: str = "blocks") -> list[int]:
    """The axis (time 0, height 1, width 2) whose position turns each of sum(sections) pairs.

    "blocks" is three runs. In the other styles the axes take turns: "interleaved" gives time the
    turns that an axis has left over, and "round_robin" gives them to the next axis that has room.
    """
    if len(sections) != 3 or any(type(count) is not int or count < 0 for count in sections):
        raise ValueError(f"sections must be three counts of pairs; got {sections}")
    if section_style not in SECTION_STYLES:
        styles = ", ".join(SECTION_STYLES)
        raise ValueError(f"section_style must be one of {styles}; got {section_style!r}")
    if section_style == "blocks":
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    if section_style == "interleaved":
        return [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(sum(sections))]
    left, axes = list(sections), []
    for i in range(sum(sections)):
        axes.append(next(axis % 3 for axis in range(i, i + 3) if left[axis % 3]))
        left[axes[-1]] -= 1
    return axes


def mrope_angles(
    positions: Int[Tensor, "3 tokens"],
    cos_sin: Float[Tensor, "num_positions rotary_size"],
    axis_map: Int[Tensor, " pairs"],
) -> Float[Tensor, "tokens rotary_size"]:
    """Each token's cosines and sines: those of pair i are from row positions[axis_map[i]]."""
    has_shape((3, None), positions=positions)
    has_shape((cos_sin.shape[-1] // 2,), axis_map=axis_map)
    below(3, axis_map=axis_map)
    below(len(cos_sin), positions=positions)
    return cos_sin.gather(0, positions.long()[axis_map.long().repeat(2)].T)


def rope(
    x: Float[Tensor, "tokens heads head"],
    positions: Int[Tensor, " tokens"] | Int[Tensor, "3 tokens"],
    cos_sin: Float[Tensor, "num_positions rotary_size"],
    *,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    section_style: str = "blocks",
    axis_map: Int[Tensor, " pairs"] | None = None,
) -> Float64[Tensor, "tokens heads head"]:
    """(a, b) -> (a cos - b sin, b cos + a sin) for each pair of lanes, in float64.

    Pair i is lanes (i, i + rotary_size / 2) as in NeoX, or (2i, 2i + 1) if `interleaved` as in
    GPT-J. Lanes from rotary_size on pass through. With `axis_map`, or the `sections` that stand
    for one, a token has three positions.
    """
    has_shape((None, None), cos_sin=cos_sin)
    if sections is not None:
        if sum(sections) != (pairs := cos_sin.shape[1] // 2):
            raise ValueError(f"sections must sum to the {pairs} pairs; got {sections}")
        axis_map = positions.new_tensor(section_axes(sections, section_style))
    if axis_map is not None:
        cos_sin = mrope_angles(positions, cos_sin, axis_map)
        positions = torch.arange(len(cos_sin), device=x.device)
    has_shape((None,), positions=positions)
    has_shape((len(positions), None, None), x=x)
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


def norm_rope(
    q: Float[Tensor, "tokens q_heads head"],
    k: Float[Tensor, "tokens kv_heads head"],
    q_weight: Float[Tensor, " head"],
    k_weight: Float[Tensor, " head"],
    positions: Int[Tensor, " tokens"] | Int[Tensor, "3 tokens"],
    cos_sin: Float[Tensor, "num_positions rotary_size"],
    *,
    eps: float,
    k_eps: float | None = None,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    sections: Sequence[int] | None = None,
    section_style: str = "blocks",
    axis_map: Int[Tensor, " pairs"] | None = None,
) -> tuple[Float64[Tensor, "tokens q_heads head"], Float64[Tensor, "tokens kv_heads head"]]:
    """`qk_norm` over all lanes of each head, and then `rope`."""
    q, k = qk_norm(q, k, q_weight, k_weight, eps=eps, k_eps=k_eps, weight_offset=weight_offset)
    turn = partial(
        rope, interleaved=interleaved, sections=sections, section_style=section_style,
        axis_map=axis_map,
    )  # fmt: skip
    return turn(q, positions, cos_sin), turn(k, positions, cos_sin)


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
