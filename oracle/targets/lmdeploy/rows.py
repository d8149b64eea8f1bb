"""lmdeploy's norm and RoPE."""

import torch
from torch import Tensor

from oracle.targets.lmdeploy.common import CUDA, kernel, release

norm = release.entry("rms_norm", f"{CUDA}.rms_norm")
rotate = release.entry("apply_rotary_pos_emb", f"{CUDA}.apply_rotary_pos_emb")


@kernel("rms_norm", sizes={"width": [128, 2880, 4096, 7168]}, assumes=["no_empty_sequences"])
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    return norm(x, weight, eps, residual)


@kernel("rope", heads=[(32, 8), (7, 1)], head_sizes=[64, 96, 128, 256])
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """It takes each token's cosines and sines: twice over, unless the pairs are interleaved."""
    angles = cos_sin[positions].chunk(2, dim=1)
    cos, sin = (each if interleaved else torch.cat([each, each], 1) for each in angles)
    rotate(q, k, cos, sin, q, k, interleaved)
