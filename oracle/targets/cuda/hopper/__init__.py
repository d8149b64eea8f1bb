"""The launches of the kernels that need Hopper's wgmma and copy engine: prefill and MLA."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from oracle.declare import dtype_name
from oracle.runtimes.nvrtc import Kernel
from oracle.targets.cuda.batch import Call
from oracle.targets.cuda.common import ceil_div, is_aligned, multiprocessors, rows
from oracle.targets.cuda.hopper.tensor_maps import PANEL, TensorMap, tensor_map
from oracle.targets.cuda.hopper.tiling import choose_partitions, choose_rows, heads_together

PREFILL, LATENT, JOIN = (
    Kernel(Path(__file__).with_name(f"{name}.cu"), name, ["--gpu-architecture=sm_90a"])
    for name in ("prefill", "latent", "join")
)

MAX_HEAD_SIZE = 256
LATENT_SIZES = 576, 512  # of a key, and of its value
WARPGROUP, TEAM_ROWS, BOX = 128, 64, 16  # as in the kernels
SHARED_BYTES = 227 * 1024  # all that a block can have
JOIN_BLOCK = 128


class Build(NamedTuple):
    """A kernel, as it is compiled for one call."""

    kernel: Kernel
    sources: list[tuple[object, ...]]  # a `Source` of load.cuh for each cache
    rows: int  # of a job
    keys: int  # of a tile
    warpgroups: int
    defines: dict[str, object]


class Tiling(NamedTuple):
    """As in jobs.cuh."""

    taken: Tensor | None
    tokens: int
    heads: int
    together: int
    partitions: int
    page_size: int
    head_size: int


def prefill(call: Call) -> Build | None:
    """The kernel for many queries, if it can take this call."""
    q, k, v = call.q, call.k_cache, call.v_cache
    if not _on_hopper(call) or q.shape[2] > MAX_HEAD_SIZE:
        return None
    width = ceil_div(q.shape[2], PANEL) * PANEL
    narrow = width <= 128  # which leaves registers for more keys
    sources: list[tuple[object, ...]]
    defines: dict[str, object]
    if _suits_tma(k) and _suits_tma(v):
        keys, teams = 128 if narrow else 80, 2 if call.queries * call.group > TEAM_ROWS else 1
        sources = [_tensor_maps(k), _tensor_maps(v)]
        defines = {"BY_TMA": True, "LOADERS": 1, "PLAIN": _is_plain(call)}
        helpers = 1
    else:
        keys, teams, helpers = 128 if narrow else 64, 2, 2
        sources = [call.cache.k, call.cache.v]
        defines = {"BY_TMA": False, "LOADERS": 3, "PLAIN": False}
        defines |= {"CACHE_DTYPE": dtype_name(k.dtype), "ALIGNED": is_aligned(8, k, v)}
    defines |= {"WIDTH": width, "TEAMS": teams}
    return Build(PREFILL, sources, TEAM_ROWS * teams, keys, helpers + teams, defines)


def latent(call: Call) -> Build | None:
    """The kernel for a cache whose rows begin with the values, if it can take this call."""
    width, value = sizes = call.q.shape[2], call.out.shape[2]
    if not _on_hopper(call) or sizes != LATENT_SIZES or not _suits_tma(call.k_cache):
        return None
    defines: dict[str, object] = {"WIDTH": width, "VALUE": value, "PLAIN": _is_plain(call)}
    defines |= {"BY_TMA": True, "LOADERS": 3}
    sources: list[tuple[object, ...]] = [_tensor_maps(call.k_cache)]
    return Build(LATENT, sources, TEAM_ROWS, keys=PANEL, warpgroups=4, defines=defines)


def launch(build: Build, call: Call) -> None:
    """Fill the call's results. Rows of q or `out` that are not aligned go through a copy."""
    q, out, batch = call.q, call.out, call.batch
    if not is_aligned(8, q):
        q = _aligned_like(q)
        q[..., : call.q.shape[2]] = call.q
    if not is_aligned(8, out):
        out = _aligned_like(out)
    tiling, blocks = _plan(build, call)
    dtype = {"DTYPE": dtype_name(q.dtype)}
    results = parts = rows(out), call.lse
    if tiling.partitions > 1:
        outputs = out.new_empty((batch.tokens, batch.q_heads * tiling.partitions, out.shape[2]))
        parts = rows(outputs), out.new_empty(outputs.shape[:2], dtype=torch.float32)
    queries = tensor_map(q[None], tiling.tokens, tiling.heads)
    build.kernel(
        *(queries, *build.sources, batch, call.formula, tiling, parts),
        grid=blocks,
        block=build.warpgroups * WARPGROUP,
        shared=SHARED_BYTES,
        defines=dtype | {"KEYS": build.keys} | build.defines,
    )
    if tiling.partitions > 1:
        JOIN(
            *(parts, results, batch, tiling.partitions, out.shape[2] // 8),
            grid=ceil_div(out.numel() // 8, JOIN_BLOCK),
            block=JOIN_BLOCK,
            defines=dtype,
            early=True,
        )
    if out is not call.out:
        call.out.copy_(out[..., : call.out.shape[2]])


def _plan(build: Build, call: Call) -> tuple[Tiling, int]:
    """The tiling and the grid. `most` jobs holds for any lengths, and `likely` for the hints."""
    batch, blocks = call.batch, multiprocessors(call.q)
    tokens, heads = choose_rows(build.rows, call.group, call.queries)
    slices = batch.q_heads // heads
    most = slices * min(batch.tokens, (batch.tokens + batch.seqs * (tokens - 1)) // tokens)
    hinted = max(batch.seqs * ceil_div(call.queries, tokens), ceil_div(batch.tokens, tokens))
    likely = min(most, slices * hinted)
    partitions = choose_partitions(likely, ceil_div(call.keys, build.keys), blocks)
    kv_heads = heads_together(batch.kv_heads) if call.queries > tokens else batch.kv_heads
    taken = call.q.new_zeros(1, dtype=torch.int32) if most * partitions > blocks else None
    sizes = call.k_cache.shape[1], call.out.shape[2]
    tiling = Tiling(taken, tokens, heads, kv_heads * call.group // heads, partitions, *sizes)
    return tiling, min(most * partitions, blocks)


def _on_hopper(call: Call) -> bool:
    """Without a GPU the kernels are compiled. The copy engine takes no empty tensor."""
    q = call.q
    capable = not q.is_cuda or torch.cuda.get_device_capability(q.device) == (9, 0)
    return capable and all((q.numel(), call.k_cache.numel(), call.batch.seqs))


def _is_plain(call: Call) -> bool:
    formula = call.formula
    return formula.scale > 0 and not formula.softcap and formula.alibi_slopes is None


def _suits_tma(cache: Tensor) -> bool:
    return cache.itemsize == 2 and cache.shape[1] % BOX == 0 and is_aligned(8, cache)


def _tensor_maps(cache: Tensor) -> tuple[TensorMap, ...]:
    return tensor_map(cache, BOX), tensor_map(cache, 1)


def _aligned_like(x: Tensor) -> Tensor:
    return x.new_zeros((*x.shape[:2], ceil_div(x.shape[2], 8) * 8))
