"""JAX 0.10.2 and 0.11.2: the GPU `paged_attention` overflows in float16.

It keeps the sum of values in q's dtype before dividing it. With q = 0 and 1,024 values of 64 the
mean is 64, and the sum is 65,536. Seen on an H200 and in the stock interpreter. JAX 0.12 has
dropped the kernel.
"""

from _verdict import verdict

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

q = jnp.zeros((1, 1, 64), jnp.float16)
pages = jnp.full((1, 64, 16, 64), 64, jnp.float16)
table, lengths = jnp.arange(64)[None], jnp.array([1024])

interpret = jax.default_backend() != "gpu"
out = float(paged_attention(q, pages, pages, table, lengths, interpret=interpret)[0, 0, 0])
verdict(f"JAX {jax.__version__} on the {jax.default_backend()}: the output", out, 64)
