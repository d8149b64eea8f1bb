"""How attention is cut into programs. All of its tuning is here."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.targets.triton.common import INTERPRETER, chip_of, lanes_for

MAX_SPLITS = 64
WARPS_PER_PROCESSOR = 8  # the keys are split until there are so many
MIN_KEYS_PER_SPLIT = 128  # for each query up to 8: every one leaves a state to merge
SPARE_BYTES = 2048  # of shared memory, for page ids and reductions


class Tiling(NamedTuple):
    """How the work is cut up. It changes the speed and the rounding, and nothing else."""

    rows: int  # pairs of a query and a head in one program
    keys: int  # keys in one step of its loop
    splits: int  # programs that share the keys of the same rows
    warps: int = 4
    stages: int = 2  # buffers of K and V
    registers: int | None = None  # a limit for each thread, so that more programs run at once

    def slack(self, group: int) -> int:
        """The most rows that a sequence can leave unused in its last tile."""
        return self.rows - math.gcd(self.rows, group)

    def tiles(self, tokens: int, seqs: int, group: int) -> int:
        """Enough tiles for any division of the tokens among the sequences."""
        return (tokens * group + seqs * self.slack(group)) // self.rows

    def merge_tile(self) -> tuple[int, int]:
        """The rows and the splits that one program of the merge loads, all at once."""
        return (MAX_SPLITS // 8, 8) if self.splits <= 8 else (1, MAX_SPLITS)


# By the most lanes that a value may have.
FEW_ROWS = {128: Tiling(16, 32, 1, warps=2, stages=3), 512: Tiling(16, 32, 1, stages=3)}
# Widening 8-bit codes takes most of a decode's instructions. A warp alone needs the fewest others.
FEW_ROWS_OF_CODES = FEW_ROWS | {128: Tiling(16, 32, 1, warps=1, stages=3)}
MANY_ROWS = {
    128: Tiling(128, 64, 1, warps=8, registers=128),
    256: Tiling(128, 64, 1, warps=8),
    512: Tiling(64, 64, 1, warps=8),
}
# For float32 and for rows that are not aligned, which unroll element by element.
PLAIN = Tiling(16, 16, 1, warps=8, stages=1)
PLAIN_INTERPRETED = Tiling(32, 32, 1, warps=8, stages=1)  # fewer steps, and still fits an H100


def choose_tiling(
    q: Tensor,
    kv_heads: int,
    max_query_len: int,
    max_keys: int,
    *,
    tail: int = 0,
    latent: bool = True,
    aligned: bool = True,
    invariant: bool = False,
    codes: bool = False,
) -> Tiling:
    """An `invariant` tiling depends on no length. `codes` says that the cache has 8 bits.

    `tail` is the lanes that a key has beyond a value's. In a `latent` cache they share the rest.
    """
    (tokens, q_heads, head_size), chip = q.shape, chip_of(q.device)
    group, lanes = q_heads // kv_heads, lanes_for(head_size - tail)
    # On an H200 with Triton 3.6, tiles of many rows gave wrong sums for 16-lane values beside
    # wider keys, and tiles of few rows did not. No model has values so narrow.
    slim = tail and not latent and lanes < 64
    few_rows = FEW_ROWS_OF_CODES if codes else FEW_ROWS
    tuned = few_rows if slim or (max_query_len * group <= 32 and not invariant) else MANY_ROWS
    tiling = next((each for most, each in tuned.items() if lanes <= most), PLAIN)
    if not aligned or q.dtype == torch.float32:
        tiling = PLAIN_INTERPRETED if chip is INTERPRETER else PLAIN
    q_lanes = lanes + lanes_for(tail) if tail else lanes
    if tail and not latent:  # a wider q needs more registers than the limit was tuned for
        tiling = tiling._replace(registers=None)
    kv_lanes = q_lanes if tail and latent else q_lanes + lanes
    tiling = fitted(tiling, q_lanes, kv_lanes, chip.shared_bytes)
    if invariant:
        return tiling
    queries = max(max_query_len, 1)
    programs = kv_heads * tiling.tiles(tokens, -(-tokens // queries), group)
    wanted = WARPS_PER_PROCESSOR * chip.processors // max(programs * tiling.warps, 1)
    worthwhile = -(-max_keys // (MIN_KEYS_PER_SPLIT * min(queries, 8)))
    return tiling._replace(splits=max(1, min(wanted, worthwhile, MAX_SPLITS)))


def fitted(tiling: Tiling, q_lanes: int, kv_lanes: int, shared_bytes: int) -> Tiling:
    """The tiling, cut down until its queries, weights, keys and values fit in shared memory."""
    rows, keys, stages = tiling.rows, tiling.keys, tiling.stages
    elements = rows * (q_lanes + keys) + stages * keys * kv_lanes
    if 2 * elements + SPARE_BYTES <= shared_bytes:
        return tiling
    if stages > 2:
        tiling = tiling._replace(stages=2)
    elif keys > 16:
        tiling = tiling._replace(keys=keys // 2)
    elif rows > 16:
        tiling = tiling._replace(rows=rows // 2)
    else:
        return PLAIN
    return fitted(tiling, q_lanes, kv_lanes, shared_bytes)
