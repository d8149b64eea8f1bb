"""vLLM's norms and RoPE."""

import torch
from torch import Tensor

from oracle.runtimes.forms import token_rows
from oracle.targets.vllm.common import DTYPES, LAYERS, kernel, launcher

# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if norm_rope := launcher("fused_qk_rmsnorm_rope_gate", f"{LAYERS}.fused_qk_norm_rope"):

    @kernel("qk_norm", assumes=["packed_heads"])
    def qk_norm(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
    ) -> list[Tensor]:
        """The fused norm and RoPE. It turns each pair by a right angle, which is undone exactly."""
        (tokens, q_heads, head_size), pairs = q.shape, q.shape[2] // 8
        cos_sin = torch.eye(2, device=q.device).repeat_interleave(pairs, 1)
        positions = torch.ones(tokens, dtype=torch.int64, device=q.device)
        q_out, k_out, _ = norm_rope(
            torch.cat([q, -q], 2).flatten(1), token_rows(k), q_weight, k_weight, cos_sin, positions,
            eps, q_heads, k.shape[1], head_size, 2 * pairs,
        )
        turned = q_out.view(q.shape), k_out.view(k.shape)
        parts = (x.tensor_split([pairs, 2 * pairs], 2) for x in turned)
        return [torch.cat([second, -first, rest], 2) for first, second, rest in parts]


if mrope := launcher("triton_mrope", f"{LAYERS}.rotary_embedding.mrope", since="q_token_stride"):

    @kernel("rope", dtypes=DTYPES, assumes=["packed_heads"])
    def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
        """Multimodal RoPE on text, whose three positions are the same."""
        cos, sin = cos_sin.to(q.dtype)[positions.expand(3, -1)].chunk(2, -1)
        pairs = cos.shape[2]
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        rows = token_rows(q), token_rows(k)
        mrope(*rows, cos, sin, sections, q.shape[2], 2 * pairs, True, not interleaved)


if norm := launcher("rms_norm_batch_invariant", "vllm.model_executor.determinism.batch_invariant"):

    @kernel("rms_norm", dtypes=DTYPES, promises=["batch_invariant"])
    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm(x, weight, eps)
