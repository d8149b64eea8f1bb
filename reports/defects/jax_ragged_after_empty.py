"""JAX 0.10.2: the TPU `ragged_paged_attention` misreads the sequence after an empty one.

It prefetches the empty sequence's first page, and the next sequence attends to that. Page p holds
the value p, and the third sequence owns page 2. Its own validation accepts the batch.

UNCONFIRMED: seen only in an interpreter that `oracle.runtimes.pallas_repair` has patched. On a TPU
the script uses no oracle code.
"""

from _verdict import verdict

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel

if jax.default_backend() != "tpu":
    from oracle.runtimes import pallas_repair

    pallas_repair.apply()
    pltpu.set_tpu_interpret_mode()

q = jnp.zeros((2, 1, 128))
pages = jnp.broadcast_to(jnp.arange(3.0)[:, None, None, None], (3, 16, 2, 128))
batch = q, pages, *map(jnp.array, ([1, 0, 1], [[0], [1], [2]], [0, 1, 1, 2], [3]))
kernel.dynamic_validate_inputs(*batch)
out = kernel.ragged_paged_attention(*batch, num_kv_pages_per_block=1, num_queries_per_block=8)
verdict(f"JAX {jax.__version__}: the third sequence's output", out[1, 0, 0], 2)
