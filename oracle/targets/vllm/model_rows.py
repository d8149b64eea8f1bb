"""The norms and RoPEs that vLLM has for one model."""

import functools

from torch import Tensor

from oracle.runtimes.forms import packed, token_rows
from oracle.targets.vllm.common import MODELS, kernel, launcher

norm_rope = functools.partial(
    kernel, "norm_rope", dtypes=["bfloat16"], head_sizes=[64, 128], heads=[(12, 2), (32, 8)],
    assumes=["packed_heads"],
)  # fmt: skip

# The launchers take many arguments, so they are not set one to a line.
# fmt: off
if mistral := launcher("layer_norm", f"{MODELS}.mistral.nvidia.ops.layernorm"):

    @kernel(
        "centred_norm", dtypes=["bfloat16"], sizes={"width": [128, 7168]},
        supports=lambda bias: bias,
    )
    def mistral_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return mistral(x, weight, bias, eps)


if beam := launcher("beam_qk_norm_rope", f"{MODELS}.beam.nvidia.attention_ops"):

    @norm_rope()
    def beam_norm_rope(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, positions: Tensor,
        cos_sin: Tensor, interleaved: bool,
    ) -> tuple[Tensor, Tensor]:
        q_out, k_out = beam(
            token_rows(q), token_rows(k), q_weight, k_weight, eps, positions, cos_sin, q.shape[2],
            cos_sin.shape[1], not interleaved,
        )
        return q_out.view(q.shape), k_out.view(k.shape)


if flint_rope := launcher("qk_norm_rope_cache", f"{MODELS}.flint.ops.qk_norm_rope"):

    @norm_rope(supports=lambda rotary_size, head_size: rotary_size == head_size)
    def flint_norm_rope(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, positions: Tensor,
        cos_sin: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Without a cache. It returns q, and changes k in the fused QKV."""
        qkv, (_, q_heads, head), kv_heads = packed(q, k, k), q.shape, k.shape[1]
        q_out = flint_rope(
            qkv, positions, q_weight, k_weight, eps, cos_sin, None, None, None, q_heads, kv_heads,
            head,
        )
        return q_out.view(q.shape), qkv.unflatten(1, (-1, head))[:, q_heads : q_heads + kv_heads]
