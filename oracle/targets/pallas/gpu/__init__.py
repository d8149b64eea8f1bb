"""Pallas kernels for NVIDIA cards, on the `nhd` layout. Without a card they are interpreted."""

from oracle.targets.pallas.gpu.cache import gpu_cache_write
from oracle.targets.pallas.gpu.decode import gpu_decode
from oracle.targets.pallas.gpu.delta import gpu_delta_rule
from oracle.targets.pallas.gpu.norm import gpu_qk_norm

__all__ = ["gpu_cache_write", "gpu_decode", "gpu_delta_rule", "gpu_qk_norm"]
