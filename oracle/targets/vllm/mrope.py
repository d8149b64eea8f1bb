"""vLLM's RoPE on three axes, alone and after the norm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oracle.runtimes.forms import token_rows
from oracle.targets.vllm.common import DTYPES, LAYERS, kernel, launcher

_FUSED = f"{LAYERS}.fused_qk_norm_rope"

# The launchers take many arguments, so they are not set one to a line.
# fmt: off
if turn := launcher("triton_mrope", f"{LAYERS}.rotary_embedding.mrope", since="q_token_stride"):

    @kernel(
        "rope", dtypes=DTYPES, weight_dtypes=["auto"], assumes=["packed_heads"],
        supports=lambda section_style: section_style != "round_robin",
    )
    def mrope(
        q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool,
        sections: Sequence[int], section_style: str,
    ) -> None:
        """It takes each token's cosines and sines, which the layer gathers."""
        cos, sin = cos_sin[positions].chunk(2, -1)
        turn(
            token_rows(q), token_rows(k), cos, sin, list(sections), q.shape[2], cos_sin.shape[1],
            section_style == "interleaved", not interleaved,
        )


if fused := launcher("fused_qk_rmsnorm_rope_gate", _FUSED, since="norm_beta"):

    @kernel(
        "norm_rope", weight_offset=1, assumes=["packed_heads"],
        supports=lambda section_style: section_style == "interleaved",
    )
    def norm_mrope(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float,
        positions: Tensor, cos_sin: Tensor, sections: Sequence[int], section_style: str,
    ) -> tuple[Tensor, Tensor]:
        """Qwen3.5's. Each head of q has a gate beside it, which the kernel only copies."""
        q_out, k_out, _ = fused(
            torch.cat([q, -q], 2).flatten(1), token_rows(k), q_weight, k_weight, cos_sin, positions,
            eps, q.shape[1], k.shape[1], q.shape[2], cos_sin.shape[1], sections, norm_beta=1.0,
        )
        return q_out.view(q.shape), k_out.view(k.shape)
