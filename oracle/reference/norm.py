"""RMS norm, exact and as engines round it, its use on each head of q and k, and layer norm."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

import torch

from oracle.reference._checks import at_least, has_shape, split_heads

if TYPE_CHECKING:
    from jaxtyping import Float, Float64
    from torch import Tensor

NormVariant: TypeAlias = Literal["cast_after", "cast_before", "gemma"]
ACTIVATIONS = ("silu", "sigmoid")


def rms_norm(
    x: Float[Tensor, "*rows width"],
    weight: Float[Tensor, " width"],
    *,
    eps: float,
    weight_offset: float = 0.0,
    residual: Float[Tensor, "*rows width"] | None = None,
    gate: Float[Tensor, "*rows width"] | None = None,
    activation: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Float64[Tensor, "*rows width"]:
    """y = x / sqrt(mean(x^2) + eps) (weight_offset + weight), for each row alone, in float64.

    x + residual takes the place of x. The mean is over each group of `group_size` lanes, or over
    the row. activation(gate) multiplies x if `gate_first`, and otherwise y.
    """
    has_shape(x.shape[-1:], weight=weight)
    has_shape(x.shape, residual=residual, gate=gate)
    if group_size is not None and (group_size < 1 or len(weight) % group_size):
        raise ValueError(f"group_size must divide the width {len(weight)}; got {group_size}")
    x = x.double() if residual is None else x.double() + residual
    factor = None if gate is None else activated(gate, activation)
    if factor is not None and gate_first:
        x, factor = x * factor, None
    if group_size is None:
        unit = _unit_rms(x, eps)
    else:
        unit = _unit_rms(x.unflatten(-1, (len(weight) // group_size, group_size)), eps).flatten(-2)
    y = unit * (weight_offset + weight.double())
    return y if factor is None else y * factor


def layer_norm(
    x: Float[Tensor, "*rows width"],
    weight: Float[Tensor, " width"],
    bias: Float[Tensor, " width"] | None = None,
    *,
    eps: float,
) -> Float64[Tensor, "*rows width"]:
    """The RMS norm of x less its mean, plus the bias."""
    has_shape(x.shape[-1:], bias=bias)
    y = rms_norm(x.double() - x.double().mean(-1, keepdim=True), weight, eps=eps)
    return y if bias is None else y + bias


def activated(gate: Float[Tensor, "*shape"], activation: str) -> Float64[Tensor, "*shape"]:
    """sigmoid(gate), or silu(gate) = gate sigmoid(gate)."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be silu or sigmoid; got {activation!r}")
    sigmoid = gate.double().sigmoid()
    return gate * sigmoid if activation == "silu" else sigmoid


def rounded_rms_norm(
    x: Float[Tensor, "*rows width"],
    weight: Float[Tensor, " width"],
    *,
    eps: float,
    variant: NormVariant,
) -> Float[Tensor, "*rows width"]:
    """cast(u w), cast(u) w or cast(u (1 + w)), where u = x / sqrt(mean(x^2) + eps) in float32.

    These are "cast_after" (SGLang), "cast_before" (vLLM, Llama) and "gemma". The cast is to x's
    dtype. In 16 bits the first two differ by an ulp in about one element of four.
    """
    has_shape(x.shape[-1:], weight=weight)
    unit = _unit_rms(x.float(), eps)
    if variant == "cast_after":
        return (unit * weight.float()).to(x.dtype)
    if variant == "cast_before":
        return unit.to(x.dtype) * weight
    if variant == "gemma":
        return (unit * (1 + weight.float())).to(x.dtype)
    raise ValueError(f"variant must be cast_after, cast_before or gemma; got {variant!r}")


def qk_norm(
    q: Float[Tensor, "tokens q_heads head"],
    k: Float[Tensor, "tokens kv_heads head"],
    q_weight: Float[Tensor, " head"],
    k_weight: Float[Tensor, " head"],
    *,
    eps: float,
    k_eps: float | None = None,
    weight_offset: float = 0.0,
) -> tuple[Float64[Tensor, "tokens q_heads head"], Float64[Tensor, "tokens kv_heads head"]]:
    """`rms_norm` of each head of q and of k, in float64. All heads share one weight.

    The heads may also lie side by side, as [tokens, heads x head]. `k_eps` defaults to `eps`.
    """
    k_eps = eps if k_eps is None else k_eps
    has_shape(q_weight.shape, k_weight=k_weight)
    q_heads, k_heads = split_heads(len(q_weight), q=q, k=k)
    q_out = rms_norm(q_heads, q_weight, eps=eps, weight_offset=weight_offset)
    k_out = rms_norm(k_heads, k_weight, eps=k_eps, weight_offset=weight_offset)
    return q_out.reshape(q.shape), k_out.reshape(k.shape)


def rounded_qk_norm(
    q: Float[Tensor, "tokens q_heads head"],
    k: Float[Tensor, "tokens kv_heads head"],
    q_weight: Float[Tensor, " head"],
    k_weight: Float[Tensor, " head"],
    *,
    eps: float,
    k_eps: float | None = None,
    variant: NormVariant,
) -> tuple[Float[Tensor, "tokens q_heads head"], Float[Tensor, "tokens kv_heads head"]]:
    """`qk_norm`, rounded as one variant of `rounded_rms_norm`."""
    k_eps = eps if k_eps is None else k_eps
    has_shape(q_weight.shape, k_weight=k_weight)
    q_heads, k_heads = split_heads(len(q_weight), q=q, k=k)
    q_out = rounded_rms_norm(q_heads, q_weight, eps=eps, variant=variant)
    k_out = rounded_rms_norm(k_heads, k_weight, eps=k_eps, variant=variant)
    return q_out.reshape(q.shape), k_out.reshape(k.shape)


def can_fuse_qk_norm(
    head_size: int,
    dtype: torch.dtype,
    *,
    cuda: bool,
    in_place: bool,
    equal_eps: bool,
    deterministic: bool,
) -> bool:
    """Whether SGLang takes its fused kernel, which overwrites q and k."""
    builds = head_size in (64, 128, 256, 512, 1024) and dtype in (torch.float16, torch.bfloat16)
    return builds and cuda and in_place and equal_eps and not deterministic


def _unit_rms(x: Tensor, eps: float) -> Tensor:
    at_least(0, eps=eps)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
