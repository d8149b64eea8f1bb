"""JAX 0.10.2: the TPU `paged_attention` keeps its running mean in bfloat16, where it stalls.

It does so when 8 divides the group of query heads, as in Llama 3 70B, and uses float32 otherwise.
With q = 0, the first half of the keys has the value 1 and the second 1.25: the mean is 1.125.
Seen in the stock TPU interpreter, which runs the kernel's own casts; not run on a TPU.
"""

from _verdict import verdict

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

pages = jnp.ones((1, 2, 256, 128), jnp.bfloat16).at[:, 1].set(1.25)
table, lengths = jnp.repeat(jnp.arange(2), 64)[None], jnp.array([32_768])
if jax.default_backend() != "tpu":
    pltpu.set_tpu_interpret_mode()

means = {}
for group in (4, 8):
    q = jnp.zeros((1, group, 128), jnp.bfloat16)
    out = paged_attention(q, pages, pages, lengths, table, pages_per_compute_block=1)
    means[group] = float(out[0, 0, 0])
print(f"With a group of 4 the output is {means[4]}")
verdict(f"JAX {jax.__version__}: the output with a group of 8", means[8], 1.125, 2**-6)
