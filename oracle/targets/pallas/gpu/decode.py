"""Paged attention for one query a sequence, split over the context where the batch is small."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from oracle.declare import UsageError, kernel
from oracle.targets.pallas.buckets import Array, Ref, bucketed, launcher, program, trimmed
from oracle.targets.pallas.gpu.common import (
    column,
    gpu_call,
    least_rows,
    load_rows,
    quotient_and_rest,
    store_rows,
)
from oracle.targets.pallas.gpu.pool import addressable, load_heads
from oracle.targets.pallas.maths import CACHE_DTYPES, NO_WINDOW, Softmax, finite, product

ROWS = 16  # query heads in a tile: the fewest that a tensor core takes
PROGRAMS_TO_FILL_A_GPU = 256
MAX_SPLITS = 64


class Tiling(NamedTuple):
    """How the work is cut up. It changes the speed and the rounding, and nothing else."""

    splits: int  # programs that share the keys of the same heads
    keys: int  # keys in one step of a program's loop
    warps: int
    stages: int  # of the pipeline: with 5, two steps' keys are in flight behind their pages


class Scalars(NamedTuple):
    """Run-time values, so that a new one compiles nothing."""

    scale: Array
    window: Array
    softcap: Array | None
    k_scale: Array
    v_scale: Array


def choose_tiling(seqs: int, kv_heads: int, head_size: int) -> Tiling:
    splits = min(pl.cdiv(PROGRAMS_TO_FILL_A_GPU, seqs * kv_heads), MAX_SPLITS)
    return Tiling(splits, keys=32, warps=2 if head_size <= 128 else 4, stages=5)


@kernel("paged_attention", framework="jax", cache_dtypes=CACHE_DTYPES, promises=["deterministic"])
@launcher()
def gpu_decode(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: Array,
    seq_lens: Array,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Array:
    """The output [seqs, q_heads, head]. A sequence without keys gives 0."""
    (seqs, q_heads, head_size), (_, _, kv_heads, width) = q.shape, k_cache.shape
    if q_heads % kv_heads or head_size != width or seqs != len(seq_lens):
        shapes = f"q {q.shape}, k_cache {k_cache.shape} and seq_lens {seq_lens.shape}"
        raise UsageError(f"{shapes} are not one query a sequence, in whole groups of equal heads")
    if seqs == 0:
        return q
    least_pages = least_rows(k_cache)
    rows = bucketed(q, 8)
    out = decode(
        rows,
        bucketed(k_cache, least_pages),
        bucketed(v_cache, least_pages),
        bucketed(block_table, 8, 2048, fill=0),
        bucketed(seq_lens, 8, fill=0),
        Scalars(scale, NO_WINDOW if window is None else window, softcap, k_scale, v_scale),
        choose_tiling(len(rows), kv_heads, head_size),
    )
    return trimmed(out, q)


@functools.partial(program, static_argnames="tiling")
def decode(
    q: Array, k: Array, v: Array, table: Array, seq_lens: Array, scalars: Scalars, tiling: Tiling
) -> Array:
    (seqs, q_heads, head_size), kv_heads = q.shape, k.shape[2]
    out = jax.ShapeDtypeStruct(q.shape, q.dtype)
    parts = Softmax(
        *(
            jax.ShapeDtypeStruct((seqs, q_heads, tiling.splits, width), jnp.float32)
            for width in (head_size, 1, 1)
        )
    )
    # Neighbouring programs take the heads of the same tokens, which lie side by side in memory.
    programs = seqs * tiling.splits * pl.cdiv(q_heads // kv_heads, ROWS) * kv_heads
    [result] = gpu_call(
        functools.partial(_attend, tiling=tiling, stored=k.dtype),
        tiling.warps,
        tiling.stages,
        grid=(programs,),
        out_shape=[out if tiling.splits == 1 else parts],
    )(q, addressable(k), addressable(v), table, seq_lens, scalars)
    if tiling.splits == 1:
        return result
    return gpu_call(_merge, warps=4, grid=(seqs * q_heads,), out_shape=out)(result, scalars.v_scale)


def _attend(
    q_ref: Ref, k_ref: Ref, v_ref: Ref, table: Ref, seq_lens: Ref, scalars: Scalars, out: Ref,
    *, tiling: Tiling, stored: jnp.dtype,
) -> None:  # fmt: skip
    """One program: up to ROWS query heads of one KV head, over one split of a sequence's keys."""
    q_heads, (_, page_size, kv_heads, _) = q_ref.shape[1], k_ref.shape
    group = q_heads // kv_heads
    rest, kv_head = quotient_and_rest(pl.program_id(0), kv_heads)
    rest, tile = quotient_and_rest(rest, pl.cdiv(group, ROWS))
    seq, split = quotient_and_rest(rest, tiling.splits)
    member = tile * ROWS + column(ROWS)
    head, real = kv_head * group + member, member < group
    q = load_rows(q_ref, (seq, head), real)
    scale = scalars.scale[...] * scalars.k_scale[...]
    cap = None if scalars.softcap is None else scalars.softcap[...]

    length = seq_lens[seq]
    first = jnp.maximum(length - scalars.window[...], 0)
    share = pl.cdiv(length - first, tiling.splits * tiling.keys) * tiling.keys
    start = first + split * share
    stop = jnp.minimum(start + share, length)

    def step(index: Array, state: Softmax) -> Softmax:
        position = start + index * tiling.keys + jnp.arange(tiling.keys)
        live, (entry, row) = position < stop, quotient_and_rest(position, page_size)
        page = plgpu.load(table.at[seq, entry], mask=live, other=0)
        slot = page[:, None], row[:, None], kv_head
        k, v = (
            load_heads(ref, slot, live[:, None], stored).astype(q.dtype) for ref in (k_ref, v_ref)
        )
        logits = product(q, k, -1) * scale
        if cap is not None:
            logits = cap * jnp.tanh(logits / cap)
        return state.absorb(jnp.where(live[None, :], logits, -jnp.inf), v)

    steps = pl.cdiv(stop - start, tiling.keys)
    state = lax.fori_loop(0, steps, step, Softmax.empty(q.shape))
    if tiling.splits == 1:
        store_rows(out, (seq, head), real, state.output(scalars.v_scale[...]))
    else:
        for ref, rows in zip(out, state, strict=True):
            store_rows(ref, (seq, head, split), real, rows)


def _merge(parts: Softmax, v_scale: Ref, out: Ref) -> None:
    """One program: the splits of one head of one sequence."""
    _, q_heads, splits, _ = parts.total.shape
    seq, head = quotient_and_rest(pl.program_id(0), q_heads)
    split = column(pl.next_power_of_2(splits))
    total, peak, mass = (load_rows(ref, (seq, head, split), split < splits) for ref in parts)
    peak = jnp.where(split < splits, peak, -jnp.inf)
    top = peak.max(0, keepdims=True)
    weight = jnp.exp(peak - finite(top))
    total, mass = ((weight * x).sum(0, keepdims=True) for x in (total, mass))
    rows = Softmax(total, top, mass).output(v_scale[...])
    store_rows(out, (seq, head), column(1) == 0, rows)
