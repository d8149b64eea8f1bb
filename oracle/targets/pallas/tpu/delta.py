"""A decode step of the gated delta rule, in place on a pool of states."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, launcher, program
from oracle.targets.pallas.delta import STATE_OPTIONS, require_one_step
from oracle.targets.pallas.maths import delta_step, unit
from oracle.targets.pallas.tpu.common import OPTIONS, tpu_call

HEADS = 8  # in one program, if that divides them
SEQUENCE, SLOT = 0, 1  # the tables in scalar memory that say where a program's tiles lie


@kernel("delta_rule", **OPTIONS, **STATE_OPTIONS)
@launcher("state")
def tpu_delta_rule(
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
    """Pallas fetches the next state, and stores the last one, while a program works on its own."""
    heads = v.shape[1]
    tile = heads if heads % HEADS else HEADS
    q, k = (jnp.where(l2norm, unit(x), x).repeat(heads // x.shape[1], 1) for x in (q, k))
    # A TPU spreads a value over rows or over lanes, not both, so each gate comes as a whole row.
    vectors = jnp.stack(
        jnp.broadcast_arrays(scale * q, k, beta[..., None], log_decay[..., None]), 2
    )
    values = v.astype(jnp.float32)
    order = jnp.argsort(slots < 0)  # padding goes last, and the grid ends before it

    def tile_of(x: Array, table: int) -> pl.BlockSpec:
        def index(at: Array, part: Array, *tables: Ref) -> tuple[Array | int, ...]:
            return tables[table][at], part, *[0] * (x.ndim - 2)

        return pl.BlockSpec((None, tile, *x.shape[2:]), index)

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=((slots >= 0).sum(), heads // tile),
        in_specs=[tile_of(vectors, SEQUENCE), tile_of(values, SEQUENCE), tile_of(pool, SLOT)],
        out_specs=[tile_of(values, SEQUENCE), tile_of(pool, SLOT)],
    )
    out, pool = tpu_call(
        _step,
        *(order, slots[order], has_state[order].astype(jnp.int32), vectors, values, pool),
        grid_spec=grid,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (values, pool)],
        input_output_aliases={5: 1},
    )
    return out.astype(v.dtype), pool


def _step(
    _order: Ref, _slots: Ref, has_state: Ref,
    vectors: Ref, v: Ref, before: Ref, out: Ref, after: Ref,
) -> None:  # fmt: skip
    """One program: a tile of heads of one sequence."""
    q, k, beta, log_decay = (vectors[:, row : row + 1] for row in range(4))
    state = jnp.where(has_state[pl.program_id(0)] > 0, before[...].astype(jnp.float32), 0)
    read, state = delta_step(state, q, k, v[...][:, :, None], beta, log_decay)
    out[...], after[...] = read.sum(2), state.astype(after.dtype)
