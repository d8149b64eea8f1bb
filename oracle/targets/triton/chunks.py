"""What the recurrences in chunks share: their tiles, and the decay between a chunk's tokens."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.targets.triton.common import lanes_for, row_tile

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


@triton.jit
def decays_within(sums: tl.tensor) -> tl.tensor:
    """[i, j]: what is left at token i of what token j wrote. `sums` are running log decays."""
    index = tl.arange(0, CHUNK)
    earlier = index[:, None] >= index[None, :]
    return tl.exp(tl.where(earlier, sums[:, None] - sums[None, :], -float("inf")))


@triton.jit
def block_tile(
    starts: tl.tensor, live: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """As `row_tile`, for one block of the lanes of rows that have `SIZE`."""
    pointers, _ = row_tile(starts + block * BLOCK, live, BLOCK, BLOCK, ALIGNED)
    return pointers, live[:, None] & (block * BLOCK + tl.arange(0, BLOCK) < SIZE)[None, :]


@triton.jit
def state_tile(
    state: tl.tensor, row_stride: tl.tensor, block: tl.tensor,
    ROWS: tl.constexpr, HEAD: tl.constexpr, LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers [LANES, BLOCK] to a block of the rows of a state, transposed, and their mask."""
    row, lane = block * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, LANES)[:, None]
    return state + row * row_stride + lane, (row < ROWS) & (lane < HEAD)
