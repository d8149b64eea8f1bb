"""PyTorch's own kernels: compiled `flex_attention` over pages, `varlen_attn` and `rms_norm`."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from oracle.declare import kernel

VERSION = torch.__version__
HAS_GPU = torch.cuda.is_available()
DTYPES = ["bfloat16", "float16", "float32"]

# Each dtype, size and kind of stride is compiled for seconds, so the compiled kernels declare few.
# A masked key weighs 0, and 0 x NaN is NaN: the whole of a visited page must be finite. The CPU's
# kernel allocates buffers as large as the pool.
FLEX: dict[str, Any] = {
    "layout": "flat",
    "dtypes": ["bfloat16"],
    "head_sizes": [64],
    "page_sizes": [16],
    "heads": [(4, 2)],
    "assumes": ["finite_unused_slots", "finite_outside_window", *["small_pool"] * (not HAS_GPU)],
}
BATCH = 8  # tiles of queries in one call
EPS = 1e-6


@functools.cache
def compiled(function: Any, *variant: object) -> Any:
    """Only sizes marked as dynamic are so, and nothing falls back to eager mode.

    Each variant has its own code, so that a graph for any strides never serves dense tensors too.
    """
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
    torch.fx.experimental._config.use_duck_shape = False
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(own, dynamic=False, fullgraph=True)


def dynamic(axis: int, *tensors: Tensor) -> None:
    """One compilation is to serve every size on this axis."""
    for each in tensors:
        torch._dynamo.maybe_mark_dynamic(each, axis)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    page_size: int,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    tile: int,
) -> Tensor:
    """The pool is one sequence, of which a block mask names the pages.

    `flex_attention` takes a rectangular batch. Each entry is `tile` queries of one sequence.
    """
    table, reach = block_table.cpu().long(), window or 2**30
    sequence, rows, positions = tiles(query_start.cpu().long(), seq_lens.cpu().long(), tile)
    starts = torch.arange(table.shape[1]) * page_size
    live = starts < seq_lens.cpu()[:, None]
    page_starts = torch.zeros(len(k_cache) // page_size, dtype=torch.int32)
    page_starts[table[live]] = starts.expand_as(table)[live].int()

    first, last, ends = positions[:, :1], positions[:, -1:], starts + page_size - 1
    full = (ends <= first) & (starts > last - reach)
    partial = (starts <= last) & (ends > first - reach) & ~full
    slopes = torch.zeros(q.shape[1]) if alibi_slopes is None else alibi_slopes.clone()
    on_host = page_starts, torch.tensor(reach), torch.tensor(softcap or 0.0), slopes
    features = [each.to(q.device) for each in on_host]
    dynamic(0, k_cache, v_cache, features[0])
    call, outs = compiled(flex, k_cache.is_contiguous(), v_cache.is_contiguous()), []
    for part in torch.arange(len(rows)).split(BATCH):
        pages = table[sequence[part]]
        lists = [page_list(pages, each[part], len(page_starts), q) for each in (partial, full)]
        tile_q, tile_positions = q[rows[part]], positions[part].to(q.device)
        outs.append(call(tile_q, k_cache, v_cache, lists, tile_positions, page_size, *features))
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    out[rows] = torch.cat(outs)
    return out


def tiles(query_start: Tensor, seq_lens: Tensor, tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each tile's sequence, and its queries' rows and positions. The last one fills any gap."""
    counts = (query_start.diff() + tile - 1) // tile
    index = torch.arange(-(-int(counts.sum()) // BATCH) * BATCH).clamp(max=int(counts.sum()) - 1)
    sequence = torch.repeat_interleave(counts)[index]
    start = query_start[sequence] + (index - (counts.cumsum(0) - counts)[sequence]) * tile
    stop = query_start[sequence + 1, None]
    rows = torch.minimum(start[:, None] + torch.arange(tile), stop - 1)
    return sequence, rows, rows - stop + seq_lens[sequence, None]


def page_list(pages: Tensor, chosen: Tensor, num_pages: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """How many pages each tile has chosen, and those pages, as a block mask lists them."""
    packed = pages.gather(1, chosen.argsort(dim=1, descending=True, stable=True))
    packed = packed[:, None, None, :num_pages].to(like.device, torch.int32)
    indices = functional.pad(packed, (0, num_pages - packed.shape[-1]))
    dynamic(3, indices)
    return chosen.sum(1).view(-1, 1, 1).to(like.device, torch.int32), indices


def flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lists: list[tuple[Tensor, Tensor]],
    positions: Tensor,
    page_size: int,
    page_starts: Tensor,
    window: Tensor,
    cap: Tensor,
    slopes: Tensor,
) -> Tensor:
    """The features are tensors, so that one compilation serves all their values."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    def age(batch: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        return positions[batch, query] - page_starts[slot // page_size] - slot % page_size

    def visible(batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        return (age(batch, query, slot) >= 0) & (age(batch, query, slot) < window)

    def logit(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        capped = torch.where(cap > 0, cap * torch.tanh(score / cap), score)
        return capped - slopes[head] * age(batch, query, slot)

    mask = BlockMask.from_kv_blocks(
        *lists[0], *lists[1], (128, page_size), visible, (q.shape[1], len(k)), False
    )
    options: Any = {"BLOCK_N": min(page_size, 64), "FORCE_USE_FLEX_ATTENTION": q.shape[1] > 1}
    q, k, v = (each.transpose(1, 2) for each in (q, k[None], v[None]))
    out = flex_attention(q, k, v, logit, mask, enable_gqa=True, kernel_options=options)
    return out.transpose(1, 2)


flex_attention = kernel("paged_attention", **FLEX)(functools.partial(attend, tile=24))


@kernel("rms_norm", dtypes=DTYPES)
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


@kernel("qk_norm", dtypes=DTYPES)
def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, k_eps: float
) -> tuple[Tensor, Tensor]:
    """`rms_norm` over the last of three axes."""
    return rms_norm(q, q_weight, eps), rms_norm(k, k_weight, k_eps)


def plain_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS) * weight).to(x.dtype)


def compiled_qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """`torch.compile` of the plain formula, for any number of tokens."""
    dynamic(0, q, k)
    return compiled(plain_norm)(q, q_weight), compiled(plain_norm)(k, k_weight)


if HAS_GPU:
    compiled_qk_norm = kernel(
        "qk_norm", dtypes=["bfloat16"], head_sizes=[128], heads=[(32, 8)], eps=EPS
    )(compiled_qk_norm)

    # With one query to a tile, Inductor takes another kernel, which splits the context. In
    # torch 2.11 it fails to compile for a big pool, which takes seconds for every case.
    DECODING = FLEX | {"assumes": [*FLEX["assumes"], "small_pool"]}
    flex_decoding = kernel("paged_attention", **DECODING)(functools.partial(attend, tile=1))

    # FlashAttention 2, which takes heads that are multiples of 8. If no sequence has two queries,
    # it takes each to have one, and raises otherwise.
    @kernel(
        "paged_attention",
        supports=lambda head_size: head_size % 8 == 0,
        assumes=["no_empty_sequences"],
    )
    def varlen_attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        query_start: Tensor,
        key_start: Tensor,
        max_query_len: int,
        max_seq_len: int,
        scale: float,
        causal: bool,
        window: int | None,
    ) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        asks = "enable_gqa" in inspect.signature(varlen_attn).parameters  # 2.11 does not
        groups: dict[str, Any] = {"enable_gqa": True} if asks else {}
        sides = -1 if window is None else window - 1, 0 if causal else -1
        lengths = query_start, key_start, max_query_len, max_seq_len
        return varlen_attn(q, k, v, *lengths, scale=scale, window_size=sides, **groups)
