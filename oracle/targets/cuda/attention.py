"""Decode on tensor cores: split to fill the GPU on NHD, and TGI's V1 and V2 on x-packed caches."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.declare import Unsupported, UsageError, dtype_name, kernel
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.common import (
    CACHE_DTYPES,
    PROMISES,
    SOURCES,
    caches,
    ceil_div,
    expect,
    is_aligned,
    rows,
)
from oracle.targets.cuda.plan import TILE, TILE_HEADS, WARPS, Plan, blocks_per_sm, choose_plan

ATTEND = Kernel(SOURCES / "decode.cu", "attend")
REDUCE = Kernel(SOURCES / "reduce.cu", "reduce")

DTYPES = ("bfloat16", "float16")
MAX_HEAD_SIZE = 512
NO_WINDOW = 2**31 - 1
TGI_EPS = 1e-6
REDUCE_BLOCK = 256
H100_SMS = 132  # what is planned for without a GPU
MOST_SCRATCH = 2**25  # elements


class Formula(NamedTuple):
    """As in decode.cuh."""

    alibi_slopes: Tensor | None
    sinks: Tensor | None
    scale: float
    softcap: float
    v_scale: float
    eps: float


class Partitions(NamedTuple):
    """As in decode.cuh. The default is one partition, which needs no scratch."""

    exp_sums: Tensor | None = None
    max_logits: Tensor | None = None
    outputs: Tensor | None = None
    number: int = 1
    size: int = TILE


class Decode:
    """The checked arguments of one call."""

    def __init__(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        x_packed: bool,
        window: int | None = None,
    ) -> None:
        expect("q", q, (None, None, None), DTYPES)
        self.q, (seqs, q_heads, head_size) = q, q.shape
        if head_size > MAX_HEAD_SIZE:
            raise Unsupported(f"heads have at most {MAX_HEAD_SIZE} lanes, not {head_size}")
        self.cache = caches(k_cache, v_cache, q, x_packed=x_packed)
        kv_heads = self.cache.heads
        expect("block_table", block_table, (seqs, None), ["int32"])
        expect("seq_lens", seq_lens, [seqs], ["int32"])
        if q_heads % kv_heads:
            raise UsageError(f"{kv_heads} KV heads do not divide {q_heads} query heads")
        if window is not None and window < 1:
            raise UsageError(f"window must be None or at least 1, not {window}")
        self.window = min(window or NO_WINDOW, NO_WINDOW)
        self.batch = block_table, block_table.stride(0), seq_lens, seqs, q_heads, kv_heads
        self.tasks = seqs * kv_heads * ceil_div(q_heads // kv_heads, TILE_HEADS)
        self.defines: dict[str, Any] = self.cache.defines | {
            "PART_DTYPE": dtype_name(q.dtype) if x_packed else "float32",
            "ALIGNED": is_aligned(8, q, k_cache) and is_aligned(4 if x_packed else 8, v_cache),
            "WARPS": WARPS,
            "BLOCKS_PER_SM": blocks_per_sm(head_size * k_cache.itemsize),
        }

    def plan(self, max_seq_len: int) -> Plan:
        q = self.q
        card = torch.cuda.get_device_properties(q.device) if q.is_cuda else None
        sms = card.multi_processor_count if card else H100_SMS
        resident = sms * self.defines["BLOCKS_PER_SM"] * WARPS
        keys = max(min(max_seq_len, self.window), 1)
        return choose_plan(self.tasks, keys, resident, MOST_SCRATCH // max(q.numel(), 1))

    def run(
        self,
        formula: Formula,
        partitions: Partitions,
        out: Tensor,
        lse: Tensor | None = None,
        *,
        team: int = WARPS,
        sharing: int = 2,
    ) -> None:
        """Launch, with `team` warps to a partition and 2^sharing threads to reduce an element."""
        q, cache = self.q, self.cache
        expect("alibi_slopes", formula.alibi_slopes, q.shape[1:2], ["float32"])
        expect("sinks", formula.sinks, q.shape[1:2], ["float32"])
        expect("out", out, q.shape, [dtype_name(q.dtype)])
        _expect_dense("lse", lse, q.shape[:2], torch.float32)
        shared = (*self.batch, self.window), formula, partitions, (rows(out), lse)
        ATTEND(
            *(rows(q), cache.k, cache.v, *shared, team),
            grid=ceil_div(self.tasks * partitions.number * team, WARPS),
            block=32 * WARPS,
            shared=WARPS * TILE_HEADS * (q.shape[2] + 3) * 4,  # a WarpSums each
            defines=self.defines,
        )
        if partitions.outputs is not None:
            REDUCE(
                *(*shared, q.shape[2], sharing),
                grid=ceil_div(q.numel() << sharing, REDUCE_BLOCK),
                block=REDUCE_BLOCK,
                defines={name: self.defines[name] for name in ("DTYPE", "PART_DTYPE")},
            )


def _expect_dense(name: str, x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    expect(name, x, shape, [dtype_name(dtype)])
    if x is not None and not x.is_contiguous():
        raise UsageError(f"{name} must be contiguous")


@kernel("paged_attention", cache_dtypes=CACHE_DTYPES, promises=[*PROMISES, "page_invariant"])
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    lse: Tensor | None = None,
    max_seq_len: int,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out` and `lse`. `max_seq_len` only chooses the plan: any lengths get their answer."""
    decode = Decode(q, k_cache, v_cache, block_table, seq_lens, x_packed=False, window=window)
    scalars = map(float, (scale * k_scale, softcap or 0, v_scale, 0))
    team, count, size = decode.plan(max_seq_len)
    partitions = Partitions()
    if count > 1:
        sums, peaks = q.new_empty((2, *q.shape[:2], count), dtype=torch.float32)
        outputs = sums.new_empty((*sums.shape, q.shape[2]))
        partitions = Partitions(sums, peaks, outputs, count, size)
    sharing = min(((count - 1) // 4).bit_length(), 5)  # about 4 partitions for a thread
    formula = Formula(alibi_slopes, sinks, *scalars)
    decode.run(formula, partitions, out, lse, team=team, sharing=sharing)


_TGI = {
    "layout": "x_packed",
    "cache_dtypes": CACHE_DTYPES,
    "promises": (*PROMISES, "page_invariant", "batch_invariant"),
}


@kernel("paged_attention", **_TGI)
def paged_attention_v1(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    scale: float,
    alibi_slopes: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out`, with one block for each sequence and KV head. The context may have any length."""
    formula = Formula(alibi_slopes, None, *map(float, (scale * k_scale, 0, v_scale, TGI_EPS)))
    Decode(q, k_cache, v_cache, block_table, seq_lens, x_packed=True).run(
        formula, Partitions(), out
    )


@kernel("partitioned_decode", **_TGI)
def paged_attention_v2(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_output: Tensor,
    scale: float,
    partition_size: int = 512,
    alibi_slopes: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out`, and the entries of the three buffers for each partition that has keys:

    max_logits = m = max z;  exp_sums = e = sum exp(z - m);
    tmp_output = sum exp(z - m) v / (e + 1e-6)
    """
    decode = Decode(q, k_cache, v_cache, block_table, seq_lens, x_packed=True)
    page_size = v_cache.shape[3]
    if partition_size < 1 or partition_size % page_size:
        raise UsageError(f"partition_size must be whole pages of {page_size}, not {partition_size}")
    expect("exp_sums", exp_sums, (*q.shape[:2], None), ["float32"])
    _expect_dense("exp_sums", exp_sums, exp_sums.shape, torch.float32)
    _expect_dense("max_logits", max_logits, exp_sums.shape, torch.float32)
    _expect_dense("tmp_output", tmp_output, (*exp_sums.shape, q.shape[2]), q.dtype)
    count = exp_sums.shape[2]  # 0 if no sequence has a key
    partitions = Partitions(exp_sums, max_logits, tmp_output, count, partition_size)
    formula = Formula(alibi_slopes, None, *map(float, (scale * k_scale, 0, v_scale, TGI_EPS)))
    decode.run(formula, partitions if count else Partitions(), out)
