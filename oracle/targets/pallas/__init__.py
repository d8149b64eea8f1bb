"""Our own Pallas kernels: the TPU's, and the GPU's too where there is an NVIDIA card."""

import jax

from oracle.targets.pallas.tpu import tpu_attention, tpu_cache_write, tpu_delta_rule, tpu_qk_norm

__all__ = ["tpu_attention", "tpu_cache_write", "tpu_delta_rule", "tpu_qk_norm"]

if jax.default_backend() == "gpu":
    from oracle.targets.pallas.gpu import gpu_cache_write, gpu_decode, gpu_delta_rule, gpu_qk_norm

    __all__ += ["gpu_cache_write", "gpu_decode", "gpu_delta_rule", "gpu_qk_norm"]
