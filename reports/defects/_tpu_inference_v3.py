"""tpu-inference's ragged attention v3: installed, or in the unzipped wheel named as an argument."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import jax.numpy as jnp

if sys.argv[1:]:  # leave out the package's `__init__`, which needs vLLM
    sys.modules["tpu_inference"] = ModuleType("tpu_inference")
    sys.modules["tpu_inference"].__path__ = [str(Path(sys.argv[1], "tpu_inference"))]
v3 = importlib.import_module("tpu_inference.kernels.ragged_paged_attention.v3.kernel")

BLOCKS = {"d_block_sizes": (1, 32, 1, 32), "m_block_sizes": (32,) * 4, "vmem_limit_bytes": 2**26}


def one_prefill():
    """The arguments for 32 new tokens in bfloat16. q is 0, and the last 16 values are 1."""
    q, k, v = (jnp.zeros((32, 1, 128), jnp.bfloat16) for _ in "qkv")
    cache = jnp.zeros(v3.get_kv_cache_shape(1, 32, 1, 128, q.dtype), q.dtype)
    return q, k, v.at[16:].set(1), cache, *map(jnp.array, ([32], [0], [0, 32], [0, 0, 1]))
