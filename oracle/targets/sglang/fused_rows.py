"""SGLang's gated norms, its norms that also rotate, and its RoPE on three axes."""

from typing import Any

import torch
from torch import Tensor

from oracle.runtimes.forms import token_rows
from oracle.targets.sglang.common import OPS, kernel, release
from oracle.targets.sglang.rows import mrope

ATTENTION = f"{OPS}.attention"
gated = release.entry("rms_norm_gated", f"{ATTENTION}.fla.layernorm_gated")
head_gated = release.entry("rms_norm_gated", f"{ATTENTION}.fla.fused_norm_gate")
table_norm = release.entry("table_qk_norm_rope_", f"{ATTENTION}.table_qk_norm_rope")
gemma_norm = release.entry(
    "fused_qk_gemma_rmsnorm_rope_gate", f"{ATTENTION}.fused_qk_rmsnorm_rope_gate"
)

HEADS: dict[str, Any] = {"heads": [(32, 8), (7, 1)], "assumes": ["packed_heads"]}


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel("rms_norm", head_sizes=[128, 1920, 4096], assumes=["no_empty_sequences"])
def gated_norm(
    x: Tensor, weight: Tensor, eps: float, gate: Tensor | None, activation: str, gate_first: bool,
    group_size: int | None,
) -> Tensor:
    return gated(
        x=x, weight=weight, bias=None, z=gate, eps=eps, group_size=group_size,
        norm_before_gate=not gate_first, is_rms_norm=True, activation=activation,
    )


@kernel("centred_norm", head_sizes=[128, 1152], assumes=["no_empty_sequences"])
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """The same kernel, told to take the mean off."""
    return gated(x=x, weight=weight, bias=bias, eps=eps)


@kernel("rms_norm", head_sizes=[128], supports=lambda gate: gate)
def kda_norm(x: Tensor, weight: Tensor, eps: float, gate: Tensor, activation: str) -> Tensor:
    """The norm after KDA, which writes its result over x."""
    return head_gated(x.clone(), gate, weight, None, activation, eps=eps)


@kernel(
    "norm_rope", **HEADS, dtypes=["bfloat16"], head_sizes=[64, 128],
    supports=lambda head_size, rotary_size: rotary_size == head_size,
)
def norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cos_sin: Tensor,
    axis_map: Tensor, eps: float,
) -> tuple[Tensor, ...]:
    """Qwen3's, which works in place on the result of the projection."""
    qkv, heads = torch.cat([q, k, k], 1), [q.shape[1], k.shape[1]]
    table_norm(
        token_rows(qkv), positions, q_weight, k_weight, cos_sin, *heads, q.shape[2], eps,
        match_cuda=q.is_cuda, axis_map=axis_map.long(),
    )
    return qkv[:, : sum(heads)].split(heads, 1)


@kernel("norm_rope", **HEADS, head_sizes=[256], weight_offset=1)
def gemma_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, positions: Tensor, cos_sin: Tensor,
    axis_map: Tensor, eps: float,
) -> tuple[Tensor, Tensor]:
    """Qwen3.5's, in which each head of q lies beside its gate."""
    q_out, k_out, _ = gemma_norm(
        token_rows(torch.cat([q, -q], 2)), token_rows(k), q_weight, k_weight, cos_sin, positions,
        eps, q.shape[1], k.shape[1], q.shape[2], cos_sin.shape[1], mrope_axis_map=axis_map.long(),
    )
    return q_out.view(q.shape), k_out.view(k.shape)


@kernel("rope", **HEADS, head_sizes=[128, 256])
def image_rope(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool,
    sections: tuple[int, int, int], section_style: str, axis_map: Tensor,
) -> None:
    mrope(
        token_rows(q), token_rows(k), cos_sin, positions, sections, q.shape[2], cos_sin.shape[1],
        section_style != "blocks", section_style == "round_robin", not interleaved, axis_map.long(),
    )
