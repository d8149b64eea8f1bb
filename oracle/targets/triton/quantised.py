"""Writes and attention on caches with more than one scale.

Attention first expands the batch's pages into scratch memory, as engines do before a prefill.
That is simple and right, and slower than reading the codes inside the attention kernel.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oracle.declare import UsageError, kernel
from oracle.targets.triton import attention
from oracle.targets.triton.blocks import Part, expand, quantise
from oracle.targets.triton.common import DTYPES, ROW_PROMISES, require_shapes

E4M3 = torch.float8_e4m3fn
FIXED = [E4M3, "int8", "nvfp4"]
BY_TOKEN = [E4M3, "int8", "int4"]
Scratch = Callable[..., Tensor]


def fixed_part(
    cache: Tensor, head_scales: Tensor, block_scales: Tensor | None, scale: float
) -> Part:
    """A cache whose scales were calibrated: one for each head or, in NVFP4, the outer one."""
    require_shapes(cache=(cache, (-1, -1, -1, -1)), head_scales=(head_scales, cache.shape[2:3]))
    if block_scales is None:
        return Part(cache, head_scales[:, None].expand(*cache.shape[:3], 1))
    require_shapes(block_scales=(block_scales, (*cache.shape[:3], cache.shape[3] // 8)))
    return Part(cache, block_scales, "nvfp4", scale)


def token_part(cache: Tensor, scales: Tensor, signs: Tensor | None) -> Part:
    require_shapes(cache=(cache, (-1, -1, -1, -1)), scale_cache=(scales, cache.shape[:3]))
    part = Part(cache, scales[..., None], "int4" if cache.dtype == torch.uint8 else "amax")
    require_shapes(rotation_signs=(signs, (part.lanes,)))
    return part._replace(signs=signs)


def row_parts(cache: Tensor) -> list[Part]:
    """The coded lanes of DeepSeek's rows, and then any rotary ones. The width tells which rows."""
    require_shapes(kv_cache=(cache, (-1, -1, -1)))
    rows, page_size = cache[:, :, None], cache.shape[1]
    if cache.shape[2] == 656:
        codes, scales, rotary = rows.split([512, 16, 128], 3)
        coded = Part(codes.view(E4M3), scales.view(torch.float32), "amax")
    elif cache.shape[2] == 584:
        regions = cache.view(len(cache), -1).split([576 * page_size, 8 * page_size], 1)
        rows, scales = (each.unflatten(1, (page_size, 1, -1)) for each in regions)
        coded, rotary = Part(rows[..., :448].view(E4M3), scales[..., :7], "power"), rows[..., 448:]
    elif cache.shape[2] == 528:
        return [Part(rows[..., :512].view(E4M3), rows[..., 512:], "power")]
    else:
        raise UsageError(f"a row must have 656, 584 or 528 bytes, not {cache.shape[2]}")
    return [coded, Part(rotary.view(torch.bfloat16))]


def write(x: Tensor, slots: Tensor, *parts: Part) -> None:
    widths = [part.lanes for part in parts]
    require_shapes(x=(x, (-1, parts[0].codes.shape[2], sum(widths))), slots=(slots, x.shape[:1]))
    for part, lanes in zip(parts, x.split(widths, 2), strict=True):
        part.launch(quantise, lanes, slots)


def attend(
    q: Tensor, sides: Sequence[Sequence[Part]], kv_indptr: Tensor, kv_indices: Tensor,
    seq_lens: Tensor, query_start: Tensor, out: Tensor, lse: Tensor, scratch: Scratch,
    max_seq_len: int, max_query_len: int, scale: float, window: int | None,
) -> None:  # fmt: skip
    """`sides` has K's parts and, unless the cache is latent, V's."""
    _, page_size, heads, _ = sides[0][0].codes.shape
    rows, caches = len(kv_indices) * page_size, []
    for name, parts in zip("kv", sides, strict=False):
        widths = [part.lanes for part in parts]
        caches.append(scratch(name, (rows, 1, heads, sum(widths)), q.dtype))  # in pages of 1
        for part, lanes in zip(parts, caches[-1][:, 0].split(widths, 2), strict=True):
            part.launch(expand, lanes, kv_indices)
    columns = torch.arange(max_seq_len, dtype=torch.int32, device=q.device)
    table = (kv_indptr[:-1, None] * page_size + columns).clamp(max=rows - 1)
    attention.launch(
        q, caches[0], caches[1] if caches[1:] else None, table, seq_lens, query_start, None, out,
        lse, scale, 1.0, True, window, None, None, None, scratch, max_seq_len, max_query_len,
    )  # fmt: skip


writing = functools.partial(kernel, "cache_write", dtypes=DTYPES, promises=ROW_PROMISES)
# Attention takes any sizes. Only a few are declared, since each is compiled anew.
attending = functools.partial(
    kernel, "paged_attention", head_sizes=[96, 128], heads=[(4, 2)], promises=attention.PAGED
)


# fmt: off
@writing(cache_dtypes=FIXED)
def scaled_write(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    k_head_scales: Tensor, v_head_scales: Tensor,
    k_block_scales: Tensor | None, v_block_scales: Tensor | None, k_scale: float, v_scale: float,
) -> None:
    """8 bits with a scale for each head, or NVFP4."""
    write(key, slots, fixed_part(k_cache, k_head_scales, k_block_scales, k_scale))
    write(value, slots, fixed_part(v_cache, v_head_scales, v_block_scales, v_scale))


@attending(cache_dtypes=FIXED)
def scaled_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k_head_scales: Tensor, v_head_scales: Tensor,
    k_block_scales: Tensor | None, v_block_scales: Tensor | None, k_scale: float, v_scale: float,
    kv_indptr: Tensor, kv_indices: Tensor, seq_lens: Tensor, query_start: Tensor,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    scale: float, window: int | None,
) -> None:
    k = fixed_part(k_cache, k_head_scales, k_block_scales, k_scale)
    v = fixed_part(v_cache, v_head_scales, v_block_scales, v_scale)
    attend(
        q, [[k], [v]], kv_indptr, kv_indices, seq_lens, query_start, out, lse, scratch,
        max_seq_len, max_query_len, scale, window,
    )


@writing(cache_dtypes=BY_TOKEN)
def token_scaled_write(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    k_scale_cache: Tensor, v_scale_cache: Tensor, rotation_signs: Tensor | None,
) -> None:
    """8 bits or int4, with a scale for each token and head."""
    write(key, slots, token_part(k_cache, k_scale_cache, rotation_signs))
    write(value, slots, token_part(v_cache, v_scale_cache, rotation_signs))


@attending(cache_dtypes=BY_TOKEN)
def token_scaled_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale_cache: Tensor, v_scale_cache: Tensor,
    rotation_signs: Tensor | None,
    kv_indptr: Tensor, kv_indices: Tensor, seq_lens: Tensor, query_start: Tensor,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int,
    scale: float, window: int | None,
) -> None:
    k = token_part(k_cache, k_scale_cache, rotation_signs)
    v = token_part(v_cache, v_scale_cache, rotation_signs)
    attend(
        q, [[k], [v]], kv_indptr, kv_indices, seq_lens, query_start, out, lse, scratch,
        max_seq_len, max_query_len, scale, window,
    )


def write_rows(key: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    write(key, slots, *row_parts(kv_cache))


@kernel(
    "mla_attention", layout="ds_656", dtypes=["bfloat16"], heads=[(4, 1)], page_sizes=[2, 64],
    promises=attention.PAGED,
)
def ds_656_attention(
    q: Tensor, kv_cache: Tensor,
    kv_indptr: Tensor, kv_indices: Tensor, seq_lens: Tensor, query_start: Tensor,
    out: Tensor, lse: Tensor, scratch: Scratch, max_seq_len: int, max_query_len: int, scale: float,
) -> None:
    attend(
        q, [row_parts(kv_cache)], kv_indptr, kv_indices, seq_lens, query_start, out, lse, scratch,
        max_seq_len, max_query_len, scale, None,
    )
# fmt: on


ds_656_write = writing(layout="ds_656")(write_rows)
ds_584_write = writing(layout="ds_584")(write_rows)
ds_528_write = writing(layout="ds_528")(write_rows)
