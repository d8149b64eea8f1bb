"""What the recurrences in chunks share: their tiles, and the decay between a chunk's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.targets.triton.common import chip_of, lanes_for, row_tile
from oracle.targets.triton.softmax import LOG2_E

CHUNK = tl.constexpr(64)  # tokens
BLOCK = tl.constexpr(64)  # rows of a state in one program
_FEWEST_TOKENS = 4  # to a sequence, on average
_MOST_LANES = 256


def suits_chunks(x: Tensor, state: Tensor, seqs: int) -> bool:
    """Tensor cores have no exact float32 product, and a decode would leave its chunks empty."""
    return x.itemsize == 2 and state.shape[-1] <= _MOST_LANES and len(x) >= _FEWEST_TOKENS * seqs


def state_tiling(state: Tensor) -> dict[str, int]:
    """A thread holds 64 elements of a state, whose rows are padded to a model's usual width."""
    lanes = lanes_for(max(state.shape[-1], 128))
    return {"HEAD": state.shape[-1], "LANES": lanes, "num_warps": lanes // 32}


def stages_for(lanes: int, state: Tensor, wanted: int) -> int:
    """`wanted` buffers for a chunk's `lanes` 16-bit inputs a token, or one if they do not fit."""
    needed = 2 * CHUNK.value * (wanted * lanes + state_tiling(state)["LANES"] + 2 * BLOCK.value)
    return wanted if needed <= chip_of(state.device).shared_bytes else 1


@triton.jit
def chunk_at(
    index: tl.tensor, query_start: tl.tensor, seqs: tl.tensor, seq_bits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's sequence and first token. Those of s are numbered from query_start[s] // 64 + s."""
    seq, first = tl.zeros_like(index), index * CHUNK
    for step in range(seq_bits):
        guess = tl.minimum(seq + (1 << (seq_bits - 1 - step)), seqs - 1)
        start = tl.load(query_start + guess)
        within = index - (start // CHUNK + guess)
        seq = tl.where(within >= 0, guess, seq)
        first = tl.where(within >= 0, start + within * CHUNK, first)
    return seq, first


@triton.jit
def decays_within(sums: tl.tensor) -> tl.tensor:
    """[i, j]: what is left at token i of what token j wrote. `sums` are running log decays."""
    index = tl.arange(0, CHUNK)
    earlier = index[:, None] >= index[None, :]
    return tl.exp2(tl.where(earlier, LOG2_E * (sums[:, None] - sums[None, :]), -float("inf")))


@triton.jit
def block_tile(
    starts: tl.tensor, live: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `row_tile`, for one block of the lanes of rows that have `SIZE`."""
    pointers, _ = row_tile(starts + block * BLOCK, live, BLOCK, BLOCK, ALIGNED)
    return pointers, live[:, None] & (block * BLOCK + tl.arange(0, BLOCK) < SIZE)[None, :]
