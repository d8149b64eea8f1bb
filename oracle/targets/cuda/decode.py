"""The launch of `attend` and `reduce`, which take each query by itself."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from oracle.declare import Unsupported, dtype_name
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.batch import Call
from oracle.targets.cuda.common import SOURCES, ceil_div, is_aligned, multiprocessors, rows
from oracle.targets.cuda.plan import TILE, TILE_HEADS, WARPS, blocks_per_sm, choose_plan

ATTEND = Kernel(SOURCES / "decode.cu", "attend")
REDUCE = Kernel(SOURCES / "reduce.cu", "reduce")

MAX_HEAD_SIZE = 576
REDUCE_BLOCK = 256
MOST_SCRATCH = 2**25  # elements


class Partitions(NamedTuple):
    """As in decode.cuh. The default is one partition, which needs no scratch."""

    exp_sums: Tensor | None = None
    max_logits: Tensor | None = None
    outputs: Tensor | None = None
    number: int = 1
    size: int = TILE


def decode(call: Call) -> None:
    """Launch with as many partitions as fill the card."""
    q = call.q
    resident = multiprocessors(q) * _blocks_per_sm(call) * WARPS
    most = MOST_SCRATCH // max(q.numel(), 1)
    team, count, size = choose_plan(_tasks(call), call.keys, resident, most)
    partitions = Partitions()
    if count > 1:
        sums, peaks = q.new_empty((2, *q.shape[:2], count), dtype=torch.float32)
        outputs = sums.new_empty((*sums.shape, q.shape[2]))
        partitions = Partitions(sums, peaks, outputs, count, size)
    sharing = min(((count - 1) // 4).bit_length(), 5)  # about 4 partitions for a thread
    decode_in(partitions, call, team=team, sharing=sharing)


def decode_in(partitions: Partitions, call: Call, *, team: int = WARPS, sharing: int = 2) -> None:
    """Launch with `team` warps to a partition, and 2^sharing threads to reduce an element."""
    q, cache, defines = call.q, call.cache, _defines(call)
    if q.shape[2] > MAX_HEAD_SIZE:
        raise Unsupported(f"heads have at most {MAX_HEAD_SIZE} lanes, not {q.shape[2]}")
    if not call.batch.seqs:
        return
    shared = call.batch, call.formula, partitions, (rows(call.out), call.lse)
    ATTEND(
        *(rows(q), cache.k, cache.v, *shared, team),
        grid=ceil_div(_tasks(call) * partitions.number * team, WARPS),
        block=32 * WARPS,
        shared=WARPS * TILE_HEADS * (q.shape[2] + 3) * 4,  # a WarpSums each
        defines=defines,
    )
    if partitions.outputs is not None:
        REDUCE(
            *(*shared, q.shape[2], sharing),
            grid=ceil_div(q.numel() << sharing, REDUCE_BLOCK),
            block=REDUCE_BLOCK,
            defines={name: defines[name] for name in ("DTYPE", "PART_DTYPE")},
            early=True,
        )


def _tasks(call: Call) -> int:
    batch = call.batch
    return batch.tokens * batch.kv_heads * ceil_div(call.group, TILE_HEADS)


def _blocks_per_sm(call: Call) -> int:
    return blocks_per_sm(call.q.shape[2] * call.k_cache.itemsize)


def _defines(call: Call) -> dict[str, object]:
    q, k, v, x_packed = call.q, call.k_cache, call.v_cache, call.cache.defines["X_PACKED"]
    # 8-bit codes are loaded 16 at a time where that leaves no thread without any.
    wide = k.itemsize == 1 and not x_packed and q.shape[2] % 128 == 0 and is_aligned(16, k, v)
    return call.cache.defines | {
        "PART_DTYPE": dtype_name(q.dtype) if x_packed else "float32",
        "ALIGNED": is_aligned(8, q, k) and is_aligned(4 if x_packed else 8, v),
        "RUN": 16 if wide else 8,
        "WARPS": WARPS,
        "BLOCKS_PER_SM": _blocks_per_sm(call),
    }
