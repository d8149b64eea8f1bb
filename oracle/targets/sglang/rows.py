"""SGLang's norms and RoPE."""

from torch import Tensor

from oracle.runtimes.forms import token_rows
from oracle.targets.sglang.common import CACHES, DTYPES, OPS, kernel, release

mrope = release.entry("triton_mrope_fused", f"{OPS}.attention.rotary_triton")
rope_and_cache = release.entry(
    "fused_qk_rope_reshape_and_cache", f"{OPS}.attention.fused_qk_rope_reshape_and_cache"
)
norm = release.entry("fused_rmsnorm", f"{OPS}.layernorm.fused_rmsnorm")
gemma_qk_norm = release.entry("fused_qk_gemma_rmsnorm", "sglang.srt.layers.qk_norm")


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel(
    "rope_write", dtypes=DTYPES, cache_dtypes=CACHES, head_sizes=[32, 64, 128, 256],
    page_sizes=[1, 16, 64, 256], assumes=["no_padding_slots", "packed_heads"],
    supports=lambda head_size, rotary_size: rotary_size == head_size,
)
def rope_write(
    q: Tensor, k: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    positions: Tensor, cos_sin: Tensor, interleaved: bool, k_scale_tensor: Tensor,
    v_scale_tensor: Tensor,
) -> None:
    rope_and_cache(
        q, k, value, k_cache, v_cache, slots, positions, cos_sin, k_scale_tensor, v_scale_tensor,
        not interleaved, True, k_cache.itemsize == 1, q_out=q, k_out=k, output_zeros=False,
    )


@kernel("rope", dtypes=DTYPES, assumes=["packed_heads"])
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """Multimodal RoPE on text, whose three positions are the same."""
    pairs = cos_sin.shape[1] // 2
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    mrope(
        token_rows(q), token_rows(k), cos_sin, positions.expand(3, -1), sections, q.shape[2],
        2 * pairs, True, False, not interleaved, None,
    )


@kernel("qk_norm", dtypes=DTYPES, weight_offset=1)
def qk_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> list[Tensor]:
    q_out, k_out = gemma_qk_norm(q, k, q_weight, k_weight, eps, q.shape[2])
    return [q_out.view(q.shape), k_out.view(k.shape)]


@kernel("rms_norm", dtypes=DTYPES, assumes=["dense_inputs"])
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(x, weight, eps)
