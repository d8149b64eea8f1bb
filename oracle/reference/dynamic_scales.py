"""Quantisation whose scales come from the data, and are stored beside the codes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference.cache import dequantise, quantise

if TYPE_CHECKING:
    from jaxtyping import Float, Float8e4m3fn, Float32, Float64, Shaped, UInt8
    from torch import Tensor

_LATENT, _ROTARY, _GROUP = 512, 64, 128
_MLA_FP8_BYTES = [_LATENT, 4 * _LATENT // _GROUP, 2 * _ROTARY]


def quantise_per_token(
    x: Float[Tensor, "*rows head"], dtype: torch.dtype
) -> tuple[Shaped[Tensor, "*rows head"], Float32[Tensor, " *rows"]]:
    """codes = quantise(x (1 / scale)), with scale = max(max |x| / largest code, 1e-6) in each row.

    vLLM keeps one such scale for each slot and head. `write_rows` stores codes and scales alike,
    and `paged_attention` takes the scales' cache as `k_scale` or `v_scale`.
    """
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    x = x.float()
    scale = (x.abs().amax(-1) / x.new_tensor(largest)).clamp(min=1e-6)
    return quantise(x * scale.reciprocal()[..., None], dtype), scale


def to_mla_fp8(x: Float[Tensor, "*rows lanes"]) -> UInt8[Tensor, "*rows bytes"]:
    """SGLang's latent row: 512 e4m3 codes, 4 float32 scales, then 64 bfloat16 rotary lanes.

    Each 128 latent lanes share the scale max |x| / 448. Lanes that are all 0 get codes of 0.
    """
    if x.shape[-1] != _LATENT + _ROTARY:
        raise ValueError(f"x must have {_LATENT + _ROTARY} lanes; got {x.shape[-1]}")
    groups = x[..., :_LATENT].float().unflatten(-1, (-1, _GROUP))
    scales = groups.abs().amax(-1) / groups.new_tensor(448)
    codes = quantise(groups, torch.float8_e4m3fn, scales.where(scales > 0, 1)).flatten(-2)
    parts = codes, scales, x[..., _LATENT:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def from_mla_fp8(rows: UInt8[Tensor, "*rows bytes"]) -> Float64[Tensor, "*rows lanes"]:
    """The latent lanes as code x scale, then the rotary lanes."""
    if rows.dtype != torch.uint8 or rows.shape[-1] != sum(_MLA_FP8_BYTES):
        raise ValueError(f"rows must be uint8 and {sum(_MLA_FP8_BYTES)} wide; got {rows.shape[-1]}")
    codes, scales, rotary = rows.contiguous().split(_MLA_FP8_BYTES, -1)
    groups = codes.view(torch.float8_e4m3fn).unflatten(-1, (-1, _GROUP))
    latent = dequantise(groups, scales.view(torch.float32)).flatten(-2)
    return torch.cat([latent, rotary.view(torch.bfloat16).double()], -1)


def to_microscaled(
    x: Float[Tensor, "*rows lanes"], block: int
) -> tuple[Float8e4m3fn[Tensor, "*rows lanes"], UInt8[Tensor, "*rows lanes//block"]]:
    """e4m3 codes, and for each block a byte that stands for the scale 2^(byte - 127).

    The scale is the least such that max(max |x|, 1e-4) / scale is at most 448. DeepSeek V4's rows
    of 584 bytes have 7 blocks of 64 lanes, and V4.1's of 528 bytes have 16 blocks of 32.
    """
    if x.shape[-1] % block:
        raise ValueError(f"x must have a multiple of {block} lanes; got {x.shape[-1]}")
    blocks = x.double().unflatten(-1, (-1, block))
    exponents = (blocks.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil()
    codes = quantise(blocks, torch.float8_e4m3fn, exponents.exp2())
    return codes.flatten(-2), (exponents + 127).to(torch.uint8)


def from_microscaled(
    codes: Float8e4m3fn[Tensor, "*rows lanes"], exponents: UInt8[Tensor, "*rows blocks"]
) -> Float64[Tensor, "*rows lanes"]:
    """real = code x 2^(its block's byte - 127)."""
    blocks = codes.unflatten(-1, (exponents.shape[-1], -1))
    return dequantise(blocks, (exponents.double() - 127).exp2()).flatten(-2)
