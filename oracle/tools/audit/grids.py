"""Fixed grids of shapes with normal inputs, of the sort that engines test their kernels on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.declare import FOUR_BITS, Kernel
from oracle.reference.layouts import LAYOUTS, to_layout

Arguments = dict[str, Any]

PAGES, PAGE_SIZE, PARTITION = 256, 16, 512
HEADS = [(4, 4, 128), (8, 2, 80), (16, 1, 64)]  # query heads, KV heads, head size
BATCHES = [[(1, 1328), (5, 18), (129, 463)], [(1, 523), (1, 37), (1, 2011)]]  # queries, keys
TOKENS = [1, 7, 83, 512]


class Point(NamedTuple):
    """The compile-time choices of a call."""

    kernel: Kernel
    dtype: torch.dtype
    stored: torch.dtype
    q_heads: int
    kv_heads: int
    head: int

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.dtype)

    def cache(self) -> Arguments:
        scales = (0.5, 0.25) if self.stored.itemsize == 1 else (1.0, 1.0)
        shape = (PAGES, PAGE_SIZE, self.kv_heads, self.head)
        k, v = ((torch.randn(shape) / scale).to(self.stored) for scale in scales)
        tensors = to_layout(self.kernel.options.layout, k, v)
        named = {"k_cache": tensors[0], "v_cache": tensors[-1], "kv_cache": tensors[0]}
        return {**named, "k_scale": scales[0], "v_scale": scales[1], "page_size": PAGE_SIZE}

    def rows(self, tokens: int) -> Arguments:
        q = self.normal(tokens, self.q_heads, self.head)
        k, v = self.normal(2, tokens, self.kv_heads, self.head)
        return {"q": q, "k": k, "key": k, "value": v}


def has_grid(kernel: Kernel) -> bool:
    """Whether a grid has the kernel's op, its kind of cache, and every argument that it names."""
    options = kernel.options
    usual_cache = options.layout in LAYOUTS and set(FOUR_BITS).isdisjoint(options.cache_dtypes)
    if kernel.op not in _GRIDS or not usual_cache or options.value_sizes or options.query_lens:
        return False
    first = next(_GRIDS[kernel.op](Point(kernel, torch.float32, torch.float32, *HEADS[0])))
    return first.keys() >= set(kernel.wants)


def grid(kernel: Kernel) -> Iterator[Arguments]:
    """Every call of the op's grid, over the dtypes and the features that the kernel has."""
    options = kernel.options
    for dtype, stored, heads in product(options.dtypes, options.cache_dtypes, HEADS):
        dtypes = getattr(torch, dtype), getattr(torch, dtype if stored == "auto" else stored)
        for arguments in _GRIDS[kernel.op](Point(kernel, *dtypes, *heads)):
            yield {name: arguments[name] for name in kernel.wants}


def _ints(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def _attention(point: Point) -> Iterator[Arguments]:
    off = {"causal": True, **dict.fromkeys(["window", "softcap", "alibi_slopes", "sinks"])}
    slopes = 2 ** (-8 * torch.arange(1, point.q_heads + 1) / point.q_heads)
    features: list[Arguments] = [{}, {"window": 256}, {"softcap": 50.0}, {"causal": False}]
    features += [{"window": 256, "softcap": 50.0}, {"alibi_slopes": slopes}]
    features += [{"sinks": torch.randn(point.q_heads)}]
    cache = point.cache()
    for batch in BATCHES:
        ragged = point.kernel.names("query_start")
        arguments = {**cache, **off, **_batch(point, [(n if ragged else 1, k) for n, k in batch])}
        if point.kernel.op == "mla_attention":
            arguments |= {"kv_cache": cache["k_cache"][:, :, 0], "value_size": point.head - 16}
        yield from (arguments | on for on in features if all(map(point.kernel.names, on)))


def _batch(point: Point, batch: list[tuple[int, int]]) -> Arguments:
    counts, lengths = zip(*batch, strict=True)
    used = [math.ceil(length / PAGE_SIZE) for length in lengths]
    pages = torch.randperm(PAGES).int()[: sum(used)].split(used)
    rows = point.rows(sum(counts))
    partitions = (len(batch), point.q_heads, math.ceil(max(lengths) / PARTITION))
    picks = torch.full((sum(counts), 64), -1, dtype=torch.int32)
    for row, seen in zip(picks, (k - i for n, k in batch for i in range(n)[::-1]), strict=True):
        row[:seen] = torch.randperm(seen)[:64]
    return rows | {
        "block_table": torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True),
        "seq_lens": _ints(lengths),
        "query_start": _ints(accumulate(counts, initial=0)),
        "num_seqs": len(batch),
        "scale": point.head**-0.5,
        "q_scale": 1.0,
        "kv_head_mapping": _ints(range(point.q_heads)) // (point.q_heads // point.kv_heads),
        "topk_indices": picks,
        "out": torch.zeros_like(rows["q"]),
        "lse": torch.zeros(rows["q"].shape[:2]),
        "partition_size": PARTITION,
        "exp_sums": torch.zeros(partitions),
        "max_logits": torch.zeros(partitions),
        "tmp_output": torch.zeros(*partitions, point.head, dtype=point.dtype),
    }


def _write(point: Point) -> Iterator[Arguments]:
    cache = point.cache()
    for tokens in TOKENS:
        yield cache | point.rows(tokens) | {"slots": torch.randperm(PAGES * PAGE_SIZE)[:tokens]}


def _rope(point: Point) -> Iterator[Arguments]:
    for rotary in (point.head, 32):
        angles = torch.arange(8192.0)[:, None] * 1e4 ** (-torch.arange(0, rotary, 2) / rotary)
        table = torch.cat([angles.cos(), angles.sin()], 1)
        for arguments, interleaved in product(_write(point), (False, True)):
            positions = torch.randint(len(table), arguments["slots"].shape)
            yield arguments | {"cos_sin": table, "positions": positions, "interleaved": interleaved}


def _qk_norm(point: Point) -> Iterator[Arguments]:
    for tokens in TOKENS:
        weights = {name: 1 + point.normal(point.head) / 10 for name in ("q_weight", "k_weight")}
        yield point.rows(tokens) | weights | {"eps": 1e-6, "k_eps": 1e-5}


def _rms_norm(point: Point) -> Iterator[Arguments]:
    width = 64 * point.head
    for tokens in TOKENS:
        yield {
            "x": point.normal(tokens, width),
            "weight": 1 + point.normal(width) / 10,
            "eps": 1e-5,
        }


def _merge(point: Point) -> Iterator[Arguments]:
    """A tenth of the rows have no side a, and another tenth no side b."""
    for tokens in TOKENS:
        out_a, out_b = point.normal(2, tokens, point.q_heads, point.head)
        (lse_a, lse_b), lot = torch.randn(2, *out_a.shape[:2]), torch.rand(out_a.shape[:2])
        lse_a[lot < 0.1], lse_b[lot > 0.9] = -math.inf, -math.inf
        yield {"out_a": out_a, "out_b": out_b, "lse_a": lse_a, "lse_b": lse_b}


def _copy(point: Point) -> Iterator[Arguments]:
    source, target = point.normal(2, PAGES, PAGE_SIZE, point.kv_heads, point.head)
    pairs = torch.randperm(PAGES)[:128].view(-1, 2)
    yield {"source": source, "target": target, "pairs": pairs}


def _ranks(point: Point) -> Iterator[Arguments]:
    for ranks, tokens in product((2, 4, 8), (64, 83, 512)):
        x = point.normal(tokens, point.head)
        blocks = x.tensor_split(2 * ranks)
        shards = [
            torch.cat([blocks[r], blocks[-1 - r]])
            if point.kernel.options.cp_mode == "zigzag"
            else x[r::ranks].clone()
            for r in range(ranks)
        ]
        shared = {"x": x, "shards": shards, "ranks": ranks, "query_lens": _ints([tokens, 5, 129])}
        yield from (shared | {"rank": rank} for rank in range(ranks))


def _page_maths(point: Point) -> Iterator[Arguments]:
    names = ("max_model_len", "max_seqs", "page_size", "bits")
    for values in product((2048, 8192, 32768, 131072), (8, 256), (16, 128), (8, 16)):
        yield dict(zip(names, values, strict=True), kv_heads=point.kv_heads, head_size=point.head)


_GRIDS: dict[str, Callable[[Point], Iterator[Arguments]]] = {
    op: calls
    for calls, ops in {
        _attention: "paged_attention write_attention partitioned_decode mla_attention"
        " sparse_attention",
        _write: "cache_write",
        _rope: "rope rope_write",
        _qk_norm: "qk_norm",
        _rms_norm: "rms_norm",
        _merge: "merge_states",
        _copy: "copy_pages",
        _ranks: "cp_split cp_gather cp_query_lens",
        _page_maths: "tpu_page_size tpu_min_page_size tpu_max_seqs tpu_page_bytes",
    }.items()
    for op in ops.split()
}
