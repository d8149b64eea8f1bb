"""FlashInfer's norms and RoPE."""

import functools

from torch import Tensor

from oracle.declare import kernel
from oracle.targets.flashinfer.common import GPU, api, refusals


@refusals()
def normalise(x: Tensor, weight: Tensor, eps: float, out: Tensor, name: str = "rmsnorm") -> None:
    api(name, "norm")(x, weight, eps, out)


# These launch a grid of 0 for no tokens.
ROWS = GPU | {"assumes": ["no_empty_sequences"]}
rms_norm = kernel("rms_norm", **ROWS)(functools.partial(normalise, name="rmsnorm"))
gemma_rms_norm = kernel("rms_norm", **ROWS, weight_offset=1)(
    functools.partial(normalise, name="gemma_rmsnorm")
)


@refusals()
def add_and_normalise(x: Tensor, residual: Tensor, weight: Tensor, eps: float, name: str) -> None:
    api(name, "norm")(x, residual, weight, eps)


add_rms_norm = kernel("rms_norm", **ROWS)(
    functools.partial(add_and_normalise, name="fused_add_rmsnorm")
)
gemma_add_rms_norm = kernel("rms_norm", **ROWS, weight_offset=1)(
    functools.partial(add_and_normalise, name="gemma_fused_add_rmsnorm")
)


@kernel("qk_norm", **ROWS)
def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, k_eps: float
) -> None:
    normalise(q, q_weight, eps, out=q)
    normalise(k, k_weight, k_eps, out=k)


# Its q and k are [tokens, heads x head], which cannot express a gap between heads.
@kernel("rope", **GPU, assumes=["no_empty_sequences", "packed_heads"])
@refusals()
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    rotate = api("apply_rope_with_cos_sin_cache_inplace", "rope")
    rotate(positions, q.view(len(q), -1), k.view(len(k), -1), q.shape[2], cos_sin, not interleaved)
