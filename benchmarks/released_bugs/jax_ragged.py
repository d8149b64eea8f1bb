"""The ragged paged attention of JAX 0.6, unedited, in Pallas's plain interpreter."""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

import oracle


def while_loop(condition, body, start, stock=lax.while_loop):
    """The same loop with its test in the body, where this interpreter lets it read memory."""

    def tested(state):
        return condition(state), state

    return stock(lambda pair: pair[0], lambda pair: tested(body(pair[1])), tested(start))[1]


def store(reference, idx, val, mask):
    """A masked store as a read and a write, which this interpreter can do on a part of a buffer."""
    reference[idx] = jnp.where(mask, val, reference[idx])


lax.while_loop, pallas.store = while_loop, store
pallas.pallas_call = functools.partial(pallas.pallas_call, interpret=True)


# The kernel needs heads of 128 lanes, counts of heads that XLA can tile, and no empty sequence.
@oracle.kernel(
    "paged_attention",
    framework="jax",
    device="cpu",
    layout="tpu",
    dtypes=["float32"],
    head_sizes=[128],
    page_sizes=[16, 32],
    heads=[(2, 1), (4, 2), (8, 2)],
    assumes=["no_empty_sequences"],
)
def attend(q, kv_cache, block_table, seq_lens, query_start, scale):
    return ragged_paged_attention(
        q,
        kv_cache,
        seq_lens,
        block_table,
        query_start,
        jnp.array([len(seq_lens)], jnp.int32),
        sm_scale=scale,
        num_kv_pages_per_block=min(2, block_table.shape[1]),
        num_queries_per_block=8,
    )
