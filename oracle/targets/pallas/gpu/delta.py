"""A decode step of the gated delta rule, in place on a pool of states."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, launcher, program
from oracle.targets.pallas.delta import STATE_OPTIONS, require_one_step
from oracle.targets.pallas.gpu.common import (
    DTYPES,
    column,
    gpu_call,
    lanes_for,
    load_rows,
    quotient_and_rest,
    store_rows,
)
from oracle.targets.pallas.maths import delta_step, unit

TILE_ELEMENTS = 4096


@kernel("delta_rule", framework="jax", dtypes=DTYPES, promises=["deterministic"], **STATE_OPTIONS)
@launcher("state")
def gpu_delta_rule(
    q: Array, k: Array, v: Array, beta: Array, log_decay: Array,
    state: Array, state_slots: Array, has_state: Array,
    *, scale: float, l2norm: bool = False,
) -> tuple[Array, Array]:  # fmt: skip
    """The output and the pool, which is donated. A sequence whose slot is negative is padding."""
    require_one_step(q, v, state, state_slots)
    if len(v) == 0:
        return v, state
    return step(state, q, k, v, beta, log_decay, state_slots, has_state, scale, l2norm)


@functools.partial(program, donate_argnames="pool")
def step(
    pool: Array, q: Array, k: Array, v: Array, beta: Array, log_decay: Array,
    slots: Array, has_state: Array, scale: Array, l2norm: Array,
) -> tuple[Array, Array]:  # fmt: skip
    (seqs, heads, value_size), columns = v.shape, v[..., None]
    rows = max(1, TILE_ELEMENTS // lanes_for(q.shape[2]))
    flags = has_state.astype(jnp.int32), jnp.asarray(l2norm, jnp.int32)
    out, pool = gpu_call(
        functools.partial(_step, rows=rows),
        warps=4,
        grid=(seqs * heads * pl.cdiv(value_size, rows),),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (columns, pool)],
        input_output_aliases={0: 1},
    )(pool, q, k, columns, beta, log_decay, slots, *flags, scale)
    return out[..., 0], pool


def _step(
    _: Ref, q: Ref, k: Ref, v: Ref, beta: Ref, log_decay: Ref,
    slots: Ref, has_state: Ref, l2norm: Ref, scale: Ref, out: Ref, pool: Ref,
    *, rows: int,
) -> None:  # fmt: skip
    """One program: a tile of the rows of one head's state. No row needs another."""
    pool_size, heads, value_size, _ = pool.shape
    rest, tile = quotient_and_rest(pl.program_id(0), pl.cdiv(value_size, rows))
    seq, head = quotient_and_rest(rest, heads)
    row, slot = tile * rows + column(rows), slots[seq]
    live = (row < value_size) & (slot >= 0)
    place = jnp.where(slot >= 0, slot, pool_size), head, row

    k_head = lax.div(head, heads // k.shape[1])
    vectors = (load_rows(ref, (seq, k_head), column(1) == 0) for ref in (q, k))
    query, key = (jnp.where(l2norm[...] > 0, unit(x), x) for x in vectors)
    read, state = delta_step(
        load_rows(pool, place, live & (has_state[seq] > 0)),
        *(query, key, load_rows(v, (seq, head, row), live), beta[seq, head], log_decay[seq, head]),
    )
    store_rows(pool, place, live, state)
    store_rows(out, (seq, head, row), live, scale[...] * read)
