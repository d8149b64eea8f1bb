"""Pallas kernels for TPUs, on the `tpu` layout. Without a TPU they run in JAX's interpreter."""

from oracle.targets.pallas.tpu.attention import tpu_attention
from oracle.targets.pallas.tpu.cache import tpu_cache_write
from oracle.targets.pallas.tpu.delta import tpu_delta_rule
from oracle.targets.pallas.tpu.norm import tpu_qk_norm

__all__ = ["tpu_attention", "tpu_cache_write", "tpu_delta_rule", "tpu_qk_norm"]
