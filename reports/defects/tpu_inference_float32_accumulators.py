"""tpu-inference 0.32.0: ragged attention v3 raises for `out_dtype=float32` with bfloat16 queries.

Its documentation offers that option "for better accuracy", and it is the only way to get float32
accumulators. The error comes while the kernel is traced, so neither a TPU nor an interpreter is
involved. Give the script the folder of the unzipped wheel, or install the package.
"""

from _verdict import verdict

import functools

import jax
import jax.numpy as jnp

from _tpu_inference_v3 import BLOCKS, one_prefill, v3


def traced(out_dtype):
    call = functools.partial(v3.ragged_paged_attention, out_dtype=out_dtype, **BLOCKS)
    print(out_dtype.__name__, "gives", jax.eval_shape(call, *one_prefill())[0])


traced(jnp.bfloat16)
errors = 0
try:
    traced(jnp.float32)
except (TypeError, ValueError) as error:
    print("float32 raises", repr(error))
    errors = 1
verdict("The number of errors", errors, 0)
