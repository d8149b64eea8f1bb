"""Putting tokens into an NHD cache: slots, static quantisation, writes and page copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from oracle.reference._checks import below, between, distinct, divisors, has_shape

if TYPE_CHECKING:
    from jaxtyping import Float, Float64, Int, Shaped

Scale: TypeAlias = float | Tensor
"""One factor, [heads] of them, or [tokens, heads]: a tensor broadcasts over all but the lanes."""


def quantise(x: Float[Tensor, "*rows head"], dtype: torch.dtype, scale: Scale = 1.0) -> Tensor:
    """stored = round(clamp(x / scale)), dividing in float32 and clamping to the dtype's range.

    Floats round to nearest, ties to even: infinities saturate and NaN stays NaN. Integers round
    half away from zero, and NaN gives 0.
    """
    divisors(scale=scale)
    y = x.float() / _factors(scale, x).float()  # CUDA would multiply by a Python number's inverse
    if dtype.is_floating_point:
        return y.double().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    rounded = (y.double().abs() + 0.5).floor().copysign(y).nan_to_num()
    return rounded.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def dequantise(
    stored: Shaped[Tensor, "*rows head"], scale: Scale = 1.0
) -> Float64[Tensor, "*rows head"]:
    """real = stored x scale, in float64."""
    return stored.double() * _factors(scale, stored)


def cache_write(
    key: Float[Tensor, "tokens kv_heads head"],
    value: Float[Tensor, "tokens kv_heads value_size"],
    k_cache: Shaped[Tensor, "pages page_size kv_heads head"],
    v_cache: Shaped[Tensor, "pages page_size kv_heads value_size"],
    slots: Int[Tensor, " tokens"],
    *,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
) -> tuple[Tensor, Tensor]:
    """cache[slots[t] // page_size, slots[t] % page_size] = quantise(x[t]), in copies of both.

    A negative slot skips its token; the others must be distinct. Every other element keeps its
    bits. A cache wider than 8 bits with a scale of 1 is not quantised, so infinities survive.
    """
    divisors(k_scale=k_scale, v_scale=v_scale)
    has_shape((None,), slots=slots)
    has_shape((None, None, None, None), k_cache=k_cache)
    has_shape((*k_cache.shape[:3], None), v_cache=v_cache)
    has_shape((len(slots), *k_cache.shape[2:]), key=key)
    has_shape((len(slots), *v_cache.shape[2:]), value=value)
    return (
        write_rows(_stored(key, k_cache.dtype, k_scale), k_cache, slots),
        write_rows(_stored(value, v_cache.dtype, v_scale), v_cache, slots),
    )


def write_rows(
    rows: Shaped[Tensor, "tokens kv_heads ..."],
    cache: Shaped[Tensor, "pages page_size kv_heads ..."],
    slots: Int[Tensor, " tokens"],
) -> Shaped[Tensor, "pages page_size kv_heads ..."]:
    """A copy of one cache with rows[t] at slots[t], unless that is negative."""
    kept = slots >= 0
    below(cache.shape[0] * cache.shape[1], slots=slots[kept])
    distinct(slots=slots[kept])
    written = cache.clone(memory_format=torch.contiguous_format)
    written.flatten(0, 1)[slots[kept]] = rows[kept]
    return written


def copy_pages(
    source: Shaped[Tensor, "source_pages ..."],
    target: Shaped[Tensor, "target_pages ..."],
    pairs: Int[Tensor, "n 2"] | Sequence[Sequence[int]],
) -> Shaped[Tensor, "target_pages ..."]:
    """target[j] = source[i] for each pair (i, j) in turn, in a copy of `target`.

    Where `source` is `target`, a pair reads what earlier pairs wrote: (0, 1), (1, 2) leaves page 0
    in both. GPUs copy in parallel, so portable pairs have distinct targets, none of them a source.
    """
    has_shape((None, *source.shape[1:]), target=target)
    if source.dtype != target.dtype:
        raise ValueError(f"target must have the source's dtype, {source.dtype}; got {target.dtype}")
    listed = pairs.tolist() if isinstance(pairs, Tensor) else pairs
    if not all(isinstance(pair, Sequence) and len(pair) == 2 for pair in listed):
        raise ValueError(f"pairs must each be a source page and a target page; got {listed}")
    copied = target.clone()
    origin = copied if source.is_set_to(target) else source
    for i, j in listed:
        between(0, len(source) - 1, pairs=i)
        between(0, len(target) - 1, pairs=j)
        copied[j] = origin[i]
    return copied


def _stored(x: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    plain = dtype.itemsize > 1 and bool((_factors(scale, x) == 1).all())
    return x.to(dtype) if plain else quantise(x, dtype, scale)


def _factors(scale: Scale, x: Tensor) -> Tensor:
    """The scale in float64, shaped to multiply x."""
    factors = torch.as_tensor(scale, dtype=torch.float64, device=x.device)
    if factors.numel() == 1:
        return factors.reshape(())
    has_shape(x.shape[-1 - factors.ndim : -1], scale=factors)
    return factors[..., None]
