"""Turn a block table into the slots of new tokens, or into those of all keys."""

import triton
import triton.language as tl
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton.common import PROMISES, chip_of, require_shapes, unspecialised_jit


@kernel("slot_mapping", promises=PROMISES)
def slot_mapping(
    block_table: Tensor, query_start: Tensor, positions: Tensor, page_size: int, *, out: Tensor
) -> None:
    """Fill `out` with each token's slot, and with -1 past the last sequence."""
    require_shapes(out=(out, (-1,)), positions=(positions, out.shape))
    require_shapes(query_start=(query_start, (len(block_table) + 1,)))
    launch(block_table, query_start, positions, None, page_size, out)


@kernel("key_slots", promises=PROMISES)
def key_slots(
    block_table: Tensor,
    kv_indptr: Tensor,
    page_size: int,
    first_key: Tensor | None = None,
    *,
    out: Tensor,
) -> None:
    """Fill `out` with the slots of each sequence's keys, end to end."""
    seqs = len(block_table)
    require_shapes(out=(out, (-1,)), kv_indptr=(kv_indptr, (seqs + 1,)))
    require_shapes(first_key=(first_key, (seqs,)))
    launch(block_table, kv_indptr, None, first_key, page_size, out)


def launch(
    table: Tensor,
    starts: Tensor,
    positions: Tensor | None,
    firsts: Tensor | None,
    page_size: int,
    out: Tensor,
) -> None:
    require_shapes(block_table=(table, (-1, -1)))
    if page_size < 1:
        raise UsageError(f"page_size must be at least 1, not {page_size}")
    tile = chip_of(out.device).tile_elements
    find_slots[(-(-len(out) // tile),)](
        table, table.stride(0), starts, positions, firsts, page_size,
        out, len(out), len(table), len(table).bit_length(), TILE=tile,
    )  # fmt: skip


@unspecialised_jit
def find_slots(
    table: tl.tensor, table_stride: tl.int64, starts: tl.tensor,
    positions: tl.tensor, firsts: tl.tensor, page_size: tl.int32,
    out: tl.tensor, rows: tl.int32, seqs: tl.int32, seq_bits: tl.int32, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a tile of rows, however the sequences cut it."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    seq = sequence_of(row, starts, seqs, seq_bits)
    real = (row < rows) & (seq < seqs)
    if positions is not None:
        position = tl.load(positions + row, real, other=0)
    else:
        position = row - tl.load(starts + seq, real, other=0)
        if firsts is not None:
            position += tl.load(firsts + seq, real, other=0)
    page = tl.load(table + seq * table_stride + position // page_size, real, other=0)
    slot = page.to(tl.int64) * page_size + position % page_size
    tl.store(out + row, tl.where(real, slot, -1), row < rows)


@triton.jit
def sequence_of(
    row: tl.tensor, starts: tl.tensor, seqs: tl.tensor, seq_bits: tl.tensor
) -> tl.tensor:
    """The last s with starts[s] <= row, a bit at a time. Past the last sequence that is `seqs`."""
    seq = tl.zeros_like(row)
    for step in range(seq_bits):
        guess = seq + (1 << (seq_bits - 1 - step))
        exists = guess <= seqs
        seq = tl.where(exists & (tl.load(starts + guess, exists, other=0) <= row), guess, seq)
    return seq
