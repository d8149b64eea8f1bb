"""Integer arithmetic of pages: their size, their bytes, and how many a TPU can index."""

from __future__ import annotations

import re

import torch

from oracle.reference._checks import at_least, between

TPU_TABLE_ENTRIES: int = 2**17
"""The int32 entries in half of a TPU's 1 MiB of scalar memory, which holds the block table."""

TPU_LANES: int = 128
"""A TPU pads each head to a multiple of this many lanes."""


def ceil_div(n: int, step: int) -> int:
    return -(-n // step)


def round_up(n: int, step: int) -> int:
    return ceil_div(n, step) * step


def next_power_of_2(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def tpu_page_size(max_model_len: int) -> int:
    """16 above 8192 tokens; otherwise next_power_of_2(max_model_len) / 16, and at least 16.

    It is at most 256. It is not monotone, and may be less than `tpu_min_page_size`: vLLM then
    serves fewer sequences.
    """
    at_least(0, max_model_len=max_model_len)
    if max_model_len > 8192:
        return 16
    return min(max(next_power_of_2(max_model_len) // 16, 16), 256)


def tpu_min_page_size(max_model_len: int, max_seqs: int) -> int:
    """next_power_of_2(ceil(max_model_len / (2^17 // max_seqs))): the least whose table fits."""
    at_least(1, max_model_len=max_model_len)
    between(1, TPU_TABLE_ENTRIES, max_seqs=max_seqs)
    return next_power_of_2(ceil_div(max_model_len, TPU_TABLE_ENTRIES // max_seqs))


def tpu_max_seqs(max_model_len: int, page_size: int) -> int:
    """2^17 // ceil(max_model_len / page_size): the table rows that fit. It may be 0."""
    at_least(1, max_model_len=max_model_len, page_size=page_size)
    return TPU_TABLE_ENTRIES // ceil_div(max_model_len, page_size)


def dtype_bits(dtype: torch.dtype) -> int:
    """n for the sub-byte intN and uintN; the storage width for every other dtype."""
    sub_byte = re.fullmatch(r"torch\.u?int([1-7])", str(dtype))
    return int(sub_byte[1]) if sub_byte else 8 * dtype.itemsize


def tpu_packing(bits: int) -> int:
    """32 / bits: the elements in one of a TPU's words."""
    if bits < 1 or 32 % bits:
        raise ValueError(f"bits must divide 32; got {bits}")
    return 32 // bits


def tpu_page_bytes(page_size: int, kv_heads: int, head_size: int, bits: int) -> int:
    """page_size x up(2 kv_heads, 32 / bits) x up(head_size, 128) x bits / 8, for K and V.

    The heads are padded to whole words, which the cache's shape does not show.
    """
    at_least(0, page_size=page_size, kv_heads=kv_heads, head_size=head_size)
    heads = round_up(2 * kv_heads, tpu_packing(bits))
    return page_size * heads * round_up(head_size, TPU_LANES) * bits // 8


def tpu_max_slices(tokens: int, max_seqs: int, page_size: int) -> int:
    """min(2 max_seqs + tokens // page_size, tokens): no batch needs more of `tpu_slices`."""
    at_least(0, tokens=tokens, max_seqs=max_seqs)
    at_least(1, page_size=page_size)
    return min(2 * max_seqs + tokens // page_size, tokens)


def tpu_slices_per_block(page_bytes: int) -> int:
    """The most pages that fit 16 MiB of vector memory, as a power of two, and at most 64."""
    between(1, 2**24, page_bytes=page_bytes)
    return min(1 << ((2**24 // page_bytes).bit_length() - 1), 64)


def openvino_page_bytes(
    page_size: int, kv_heads: int, head_size: int, dtype: torch.dtype, *, layers: int = 1
) -> int:
    """2 x layers x page_size x kv_heads x the bytes of a head.

    In a uint8 cache a head has 8 more: its float32 scale and zero point.
    """
    at_least(0, page_size=page_size, kv_heads=kv_heads, head_size=head_size, layers=layers)
    head_bytes = head_size + 8 if dtype == torch.uint8 else head_size * dtype.itemsize
    return 2 * layers * page_size * kv_heads * head_bytes
