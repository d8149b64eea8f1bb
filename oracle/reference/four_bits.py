"""Caches with two codes in a byte: NVFP4, and int4 with a zero point and a rotation."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import divisors, has_shape
from oracle.reference.cache import quantise

if TYPE_CHECKING:
    from jaxtyping import Float, Float8e4m3fn, Float32, Float64, Int, UInt8
    from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # codes 0 to 7; 8 to 15 are their negatives
NVFP4_BLOCK = 16


def pack_nibbles(codes: Int[Tensor, "*rows head"]) -> UInt8[Tensor, "*rows head//2"]:
    """Two codes of 0 to 15 in each byte, the even lane low."""
    even, odd = _blocks(codes.to(torch.uint8), 2).unbind(-1)
    return even | odd << 4


def unpack_nibbles(packed: UInt8[Tensor, "*rows bytes"]) -> UInt8[Tensor, "*rows 2*bytes"]:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def to_e2m1(x: Float[Tensor, "*rows head"]) -> UInt8[Tensor, "*rows head//2"]:
    """The nearest codes, saturating at 6. A tie goes to the even code."""
    size = x.abs()
    code = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4))
    return pack_nibbles(code.round().clamp(max=7) + 8 * x.signbit())


def from_e2m1(packed: UInt8[Tensor, "*rows bytes"]) -> Float32[Tensor, "*rows 2*bytes"]:
    values = torch.tensor([*E2M1, *(-each for each in E2M1)], device=packed.device)
    return values[unpack_nibbles(packed).int()]


def to_nvfp4(
    x: Float[Tensor, "*rows head"], scale: float = 1.0
) -> tuple[UInt8[Tensor, "*rows head//2"], Float8e4m3fn[Tensor, "*rows head//16"]]:
    """Each 16 lanes get the block scale e4m3(max |x| / (6 scale)), and the nearest codes under it.

    A block whose scale is 0 gets codes of 0.
    """
    divisors(scale=scale)
    blocks = _blocks(x.double() / scale, NVFP4_BLOCK)
    block_scales = quantise(blocks.abs().amax(-1) / 6, torch.float8_e4m3fn)
    steps = block_scales.double()[..., None]
    return to_e2m1((blocks / steps).where(steps > 0, 0).flatten(-2)), block_scales


def from_nvfp4(
    packed: UInt8[Tensor, "*rows bytes"],
    block_scales: Float8e4m3fn[Tensor, "*rows bytes//8"],
    scale: float = 1.0,
) -> Float64[Tensor, "*rows 2*bytes"]:
    """real = code x block scale x scale."""
    codes = _blocks(from_e2m1(packed).double(), NVFP4_BLOCK)
    has_shape(codes.shape[:-1], block_scales=block_scales)
    return (codes * block_scales.double()[..., None] * scale).flatten(-2)


def to_int4(
    x: Float[Tensor, "*rows head"],
) -> tuple[UInt8[Tensor, "*rows head//2"], Float32[Tensor, " *rows"]]:
    """Each row's scale is max((max - min) / 15, 1e-6), over a range that is widened to hold 0.

    The zero point, round(-min / scale), replaces the scale's 4 lowest bits.
    """
    low, high = x.double().amin(-1).clamp(max=0), x.double().amax(-1).clamp(min=0)
    scale = ((high - low) / 15).clamp(min=1e-6)
    scales = join_zero_point(scale, (-low / scale).round())
    scale, zero = (each.double()[..., None] for each in split_zero_point(scales))
    return pack_nibbles((x / scale + zero).round().clamp(0, 15)), scales


def from_int4(
    packed: UInt8[Tensor, "*rows bytes"], scales: Float32[Tensor, " *rows"]
) -> Float64[Tensor, "*rows 2*bytes"]:
    """real = (code - zero point) x scale."""
    has_shape(packed.shape[:-1], scales=scales)
    scale, zero = (each.double()[..., None] for each in split_zero_point(scales))
    return (unpack_nibbles(packed) - zero) * scale


def join_zero_point(scale: Tensor, zero: Tensor) -> Tensor:
    return (scale.float().view(torch.int32) & -16 | zero.int()).view(torch.float32)


def split_zero_point(scales: Tensor) -> tuple[Tensor, Tensor]:
    raw = scales.view(torch.int32)
    return (raw & -16).view(torch.float32), (raw & 15).float()


def rotate(
    x: Float[Tensor, "*rows head"], signs: Float[Tensor, " head"]
) -> Float64[Tensor, "*rows head"]:
    """H (signs x), on blocks of the largest power of two that divides the head.

    H is Sylvester's Hadamard matrix, not normalised: H H is the block's size times the identity.
    """
    has_shape(x.shape[-1:], signs=signs)
    return _hadamard(x.double() * signs)


def unrotate(
    x: Float[Tensor, "*rows head"], signs: Float[Tensor, " head"]
) -> Float64[Tensor, "*rows head"]:
    """The inverse of `rotate`."""
    has_shape(x.shape[-1:], signs=signs)
    return _hadamard(x.double()) * signs / hadamard_block(len(signs))


def hadamard_block(head_size: int) -> int:
    return head_size & -head_size


def _hadamard(x: Tensor) -> Tensor:
    size = hadamard_block(x.shape[-1])
    return (_blocks(x, size) @ _matrix(size).to(x)).flatten(-2)


@functools.cache
def _matrix(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float64, device="cpu")
    half = _matrix(size // 2)
    return torch.cat([torch.cat([half, half], 1), torch.cat([half, -half], 1)])


def _blocks(x: Tensor, size: int) -> Tensor:
    if x.shape[-1] % size:
        raise ValueError(f"x must have a multiple of {size} lanes; got {x.shape[-1]}")
    return x.unflatten(-1, (x.shape[-1] // size, size))
