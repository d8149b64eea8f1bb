"""JAX's GPU paged attention at each number of splits, for `oracle bench --against`."""

import functools

from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

import oracle
from oracle.targets.jax import scaled, widened

PAGES = 8  # of a block: the kernel's default


def attend(q, k_cache, v_cache, block_table, seq_lens, splits):
    """Scaling q and padding the table are the caller's work, and are not timed."""
    batch = scaled(q), k_cache, v_cache, widened(block_table, splits * PAGES), seq_lens
    return lambda: paged_attention(*batch, pages_per_compute_block=PAGES, k_splits=splits)


def split_into(splits):
    """It is tried where each split has a block of its own."""
    declare = oracle.kernel(
        "paged_attention",
        device="cuda",
        framework="jax",
        layout="head_major",
        dtypes=["bfloat16"],
        assumes=["finite_unused_slots"],
        supports=lambda max_seq_len, page_size: max_seq_len >= splits * PAGES * page_size,
    )
    return declare(functools.partial(attend, splits=splits))


splits_2, splits_4, splits_16, splits_64 = map(split_into, (2, 4, 16, 64))
