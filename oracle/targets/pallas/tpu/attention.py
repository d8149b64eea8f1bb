"""Ragged paged attention: prefill and decode in any mixture, with the cache left in HBM."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from oracle.declare import kernel
from oracle.targets.pallas.buckets import Array, Ref, bucketed, launcher, program, trimmed
from oracle.targets.pallas.maths import CACHE_DTYPES, NO_WINDOW, Softmax, product
from oracle.targets.pallas.tpu.common import (
    IN_HBM,
    ON_TPU,
    OPTIONS,
    as_bits,
    as_slots,
    await_copies,
    bucketed_rows,
    start_copy,
    tpu_call,
    widened,
)

ROWS = 64  # pairs of a query and a head of its group in one program
KEYS = 128  # keys in one of the two buffers


class Sizes(NamedTuple):
    """Run-time values, so that a new one compiles nothing."""

    num_seqs: Array
    group: Array
    page_size: Array
    table_width: Array
    window: Array


class Block(NamedTuple):
    """Up to KEYS keys of one sequence, from `start`. The program needs its keys up to `stop`."""

    seq: Array
    start: Array
    stop: Array
    first_token: Array  # the sequence's rows of q
    end_token: Array
    length: Array

    @property
    def count(self) -> Array:
        return jnp.clip(self.stop - self.start, 0, KEYS)


def in_reach(max_seq_len: int, page_size: int) -> bool:
    """The interpreter spends 2 ms on a page, so a context of single tokens could time out."""
    return ON_TPU or max_seq_len <= 8192 * page_size


@kernel("paged_attention", layout="tpu", cache_dtypes=CACHE_DTYPES, supports=in_reach, **OPTIONS)
@launcher()
def tpu_attention(
    q: Array,
    kv_cache: Array,
    block_table: Array,
    seq_lens: Array,
    query_start: Array,
    num_seqs_tensor: Array,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Array:
    """The output [tokens, q_heads, head]. A row without keys gives 0, a padding row anything."""
    (tokens, q_heads, head_size), (_, page_size, both, lanes) = q.shape, kv_cache.shape
    if tokens == 0:
        return q
    kv_heads, group = both // 2, 2 * q_heads // both
    rows = q.reshape(tokens, kv_heads, group, head_size).swapaxes(1, 2)
    rows = widened(rows.reshape(-1, kv_heads, head_size), lanes)
    window = NO_WINDOW if window is None else window
    out = attend(
        bucketed(rows, 512),
        bucketed_rows(as_slots(kv_cache), 2**21),
        bucketed(block_table.reshape(-1), 2**14, fill=0),
        bucketed(seq_lens, 1024, fill=0),
        bucketed(query_start, 1024, fill=0),
        Sizes(num_seqs_tensor[0], group, page_size, block_table.shape[1], window),
        (scale * k_scale, 0.0 if softcap is None else softcap, v_scale),
    )
    out = trimmed(out, rows)[..., :head_size].reshape(tokens, group, kv_heads, head_size)
    return out.swapaxes(1, 2).reshape(q.shape)


@program
def attend(
    rows: Array, cache: Array, table: Array, seq_lens: Array, query_start: Array,
    sizes: Sizes, factors: tuple[Array, ...],
) -> Array:  # fmt: skip
    """Attention for rows [tokens x group, kv_heads, lanes]: a group shares one read of its keys."""
    (count, kv_heads, lanes), bits = rows.shape, as_bits(cache)
    tiles = pl.cdiv(count, ROWS)
    # Each tile starts at the first sequence that ends after the tile's first row.
    ends = query_start[1:] * sizes.group
    over = (ends <= ROWS * jnp.arange(tiles)[:, None]) & (jnp.arange(len(ends)) < sizes.num_seqs)
    tile = pl.BlockSpec((kv_heads, ROWS, lanes), lambda index, *_: (0, index, 0))
    scalars = jnp.array(sizes), jnp.array(factors), over.sum(1), seq_lens, query_start, table
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=len(scalars),
        grid=(lax.div(query_start[sizes.num_seqs] * sizes.group + ROWS - 1, ROWS),),
        in_specs=[tile, IN_HBM],
        out_specs=tile,
        scratch_shapes=[
            pltpu.VMEM((2 * KEYS, *bits.shape[1:]), bits.dtype),
            pltpu.SemaphoreType.DMA((2,)),
        ],
    )
    out = jax.ShapeDtypeStruct((kv_heads, count, lanes), rows.dtype)
    body, q = functools.partial(_attend, stored=cache.dtype), rows.swapaxes(0, 1)
    return tpu_call(body, *scalars, q, bits, grid_spec=grid, out_shape=out).swapaxes(0, 1)


def _attend(
    size_ref: Ref, factors: Ref, first_seqs: Ref, seq_lens: Ref, query_start: Ref, table: Ref,
    q_ref: Ref, cache: Ref, out: Ref, buffers: Ref, arrived: Ref, *, stored: jnp.dtype,
) -> None:  # fmt: skip
    """One program: a tile of rows, against the keys of each sequence that has rows in it."""
    sizes = Sizes(*(size_ref[index] for index in range(len(Sizes._fields))))
    scale, cap, v_scale = (factors[index] for index in range(3))
    q, tile = q_ref[...], pl.program_id(0)
    token = lax.div(tile * ROWS + lax.broadcasted_iota(jnp.int32, (ROWS, 1), 0), sizes.group)
    low = lax.div(tile * ROWS, sizes.group)  # the tile has rows of the tokens [low, high)
    high = lax.div((tile + 1) * ROWS - 1, sizes.group) + 1

    def opening(seq: Array) -> Block:
        """A sequence's first block. Past the tile's sequences it is empty, and ends the loop."""
        known = jnp.minimum(seq, sizes.num_seqs - 1)
        first, end, length = query_start[known], query_start[known + 1], seq_lens[known]
        first = jnp.where(seq == known, first, high)
        here, there = jnp.maximum(first, low), jnp.minimum(end, high)
        start = jnp.maximum(length - end + here + 1 - sizes.window, 0)
        stop = jnp.where(here < there, length - end + there, 0)
        return Block(seq, start, stop, first, end, length)

    def step(carry: tuple[Block, Array, Softmax]) -> tuple[Block, Array, Softmax]:
        block, side, state = carry
        following = lax.cond(
            block.start + KEYS < block.stop,
            lambda: block._replace(start=block.start + KEYS),
            lambda: opening(block.seq + 1),
        )
        _fetch(following, sizes, table, cache, buffers, arrived, 1 - side)

        def absorb() -> Softmax:
            await_copies(buffers, block.count, arrived.at[side])
            buffer = buffers[pl.ds(side * KEYS, KEYS)].view(stored)
            k, v = _keys_and_values(buffer, block.count, q.dtype)
            logits = product(q, k, -1) * scale
            logits = lax.cond(cap > 0, lambda: cap * jnp.tanh(logits / cap), lambda: logits)
            return state.absorb(jnp.where(_visible(block, token, sizes), logits, -jnp.inf), v)

        return following, 1 - side, lax.cond(block.count > 0, absorb, lambda: state)

    zero = jnp.int32(0)  # the first step only fetches, after a block without keys
    start = Block(first_seqs[tile] - 1, *[zero] * 5), zero, Softmax.empty(q.shape)
    _, _, state = lax.while_loop(lambda carry: carry[0].first_token < high, step, start)
    out[...] = state.output(v_scale).astype(out.dtype)


def _fetch(
    block: Block, sizes: Sizes, table: Ref, cache: Ref, buffers: Ref, arrived: Ref, side: Array
) -> None:
    """Start one copy for each page of the block. No slot outside the block is read."""

    def copy(done: Array) -> Array:
        key = block.start + done
        entry, row = lax.div(key, sizes.page_size), lax.rem(key, sizes.page_size)
        slot = table[block.seq * sizes.table_width + entry] * sizes.page_size + row
        run = jnp.minimum(sizes.page_size - row, block.count - done)
        start_copy(cache, slot, buffers, side * KEYS + done, run, arrived.at[side])
        return done + run

    lax.while_loop(lambda done: done < block.count, copy, jnp.int32(0))


def _keys_and_values(buffer: Array, count: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Each [kv_heads, KEYS, lanes]. The buffer's stale rows become 0, as 0 x NaN would be NaN."""
    heads = buffer.astype(jnp.float32).swapaxes(0, 1)
    heads = jnp.where(lax.broadcasted_iota(jnp.int32, heads.shape, 1) < count, heads, 0)
    pairs = heads.astype(dtype).reshape(-1, 2, *heads.shape[1:])
    return pairs[:, 0], pairs[:, 1]


def _visible(block: Block, token: Array, sizes: Sizes) -> Array:
    """[ROWS, KEYS]: whether the row is of the block's sequence, and sees the key."""
    key = block.start + lax.broadcasted_iota(jnp.int32, (ROWS, KEYS), 1)
    behind = block.length - block.end_token + token - key
    own = (token >= block.first_token) & (token < block.end_token)
    return own & (behind >= 0) & (behind < sizes.window)
