"""tpu-inference 0.32.0: ragged attention v3 raises for `out_dtype=float32` with bfloat16 queries.

Its documentation offers that option "for better accuracy", and it is the only way to get float32
accumulators. The error comes while the kernel is traced, so neither a TPU nor an interpreter is
involved. Give the script the folder of the unzipped wheel, or install the package.
"""

import functools

import jax
import jax.numpy as jnp
from _tpu_inference_v3 import BLOCKS, one_prefill, v3
from _verdict import verdict

errors = 0
for out_dtype in (jnp.bfloat16, jnp.float32):
    call = functools.partial(v3.ragged_paged_attention, out_dtype=out_dtype, **BLOCKS)
    try:
        print(out_dtype.__name__, "gives", jax.eval_shape(call, *one_prefill())[0])
    except (TypeError, ValueError) as error:
        print(out_dtype.__name__, "raises", repr(error))
        errors += 1
verdict("The number of errors", errors, 0)
