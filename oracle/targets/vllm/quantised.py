"""vLLM's kernels for caches with more than one scale."""

import functools

import torch
from torch import Tensor

from oracle.runtimes.stand_ins.vllm import FP8, QuantMode
from oracle.targets.vllm.attention import ACCEPTS, TABLE, unified_attention
from oracle.targets.vllm.cache import WRITE
from oracle.targets.vllm.common import (
    DTYPES,
    HEAD_SIZES,
    LAYERS,
    PAGES,
    WINDOWS,
    homes,
    kernel,
    launcher,
)

INT4 = homes("int4_per_token_head")
ROTATION = {"operands": "bfloat16"}  # on a GPU, int4's rotation passes through it in any dtype
MODES = {torch.int8: "INT8", FP8: "FP8", torch.uint8: "INT4"}
NVFP4 = f"{LAYERS}.quantization.utils.nvfp4_emulation_utils"
DEEPSEEK = "vllm.models.deepseek_v41.common.ops.cache_utils"
reading = functools.partial(
    kernel,
    "paged_attention",
    head_sizes=HEAD_SIZES,
    page_sizes=PAGES,
    assumes=[*TABLE, "finite_outside_window"],
)


def mode_of(cache: Tensor) -> QuantMode:
    return type(ACCEPTS["kv_quant_mode"].default)[f"{MODES[cache.dtype]}_PER_TOKEN_HEAD"]


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    query_start: Tensor, out: Tensor, max_seq_len: int, max_query_len: int, scale: float,
    window: int | None, softcap: float | None, **scales: object,
) -> None:
    unified_attention(
        q, k_cache, v_cache, out, query_start, max_query_len, seq_lens, max_seq_len, scale, True,
        (window - 1, 0) if window else (-1, -1), block_table, softcap or 0, None, None, None,
        **scales,
    )


if write := launcher("triton_reshape_and_cache_flash_per_token_head_quant", *WRITE):

    @kernel("cache_write", dtypes=DTYPES, cache_dtypes=[FP8, "int8"], page_sizes=PAGES)
    def token_scaled_write(
        key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
        k_scale_cache: Tensor, v_scale_cache: Tensor,
    ) -> None:
        write(key, value, k_cache, v_cache, k_scale_cache, v_scale_cache, slots, mode_of(k_cache))

    @reading(cache_dtypes=[FP8, "int8"], **WINDOWS)
    def token_scaled_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale_cache: Tensor, v_scale_cache: Tensor,
        block_table: Tensor, seq_lens: Tensor, query_start: Tensor, out: Tensor, max_seq_len: int,
        max_query_len: int, scale: float, window: int | None, softcap: float | None,
    ) -> None:
        attend(
            q, k_cache, v_cache, block_table, seq_lens, query_start, out, max_seq_len,
            max_query_len, scale, window, softcap, kv_quant_mode=mode_of(k_cache),
            k_scale_cache=k_scale_cache, v_scale_cache=v_scale_cache,
        )

    @reading(dtypes=["bfloat16"], cache_dtypes=[FP8, "int8"])
    def head_scaled_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, k_head_scales: Tensor, v_head_scales: Tensor,
        block_table: Tensor, seq_lens: Tensor, query_start: Tensor, out: Tensor, max_seq_len: int,
        max_query_len: int, scale: float,
    ) -> None:
        """The same kernel, with every token given its head's scale."""
        k_scales, v_scales = (x.expand(k_cache.shape[:3]) for x in (k_head_scales, v_head_scales))
        token_scaled_attention(
            q, k_cache, v_cache, k_scales, v_scales, block_table, seq_lens, query_start, out,
            max_seq_len, max_query_len, scale, None, None,
        )


if own_signs := launcher("_get_rht_signs", *INT4):

    def flips(signs: Tensor, dtype: torch.dtype) -> Tensor:
        """vLLM has signs of its own. With these before them, it rotates by the given ones."""
        block = len(signs) & -len(signs)
        return (signs * own_signs(block, 0, signs.device).repeat(len(signs) // block)).to(dtype)

    @kernel(
        "cache_write", cache_dtypes=["int4"], head_sizes=HEAD_SIZES, page_sizes=PAGES,
        dtypes=["bfloat16"] if torch.cuda.is_available() else None,
    )
    def int4_write(
        key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
        k_scale_cache: Tensor, v_scale_cache: Tensor, rotation_signs: Tensor,
    ) -> None:
        key, value = (x * flips(rotation_signs, x.dtype) for x in (key, value))
        token_scaled_write(key, value, k_cache, v_cache, slots, k_scale_cache, v_scale_cache)

    @reading(cache_dtypes=["int4"], numerics=ROTATION, **WINDOWS)
    def int4_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale_cache: Tensor, v_scale_cache: Tensor,
        block_table: Tensor, seq_lens: Tensor, query_start: Tensor, out: Tensor, max_seq_len: int,
        max_query_len: int, scale: float, window: int | None, softcap: float | None,
        rotation_signs: Tensor,
    ) -> None:
        signs = flips(rotation_signs, q.dtype)
        token_scaled_attention(
            q * signs, k_cache, v_cache, k_scale_cache, v_scale_cache, block_table, seq_lens,
            query_start, out, max_seq_len, max_query_len, scale, window, softcap,
        )
        out *= signs


if dequantise := launcher("_triton_dequantize_nvfp4", NVFP4):

    @reading(cache_dtypes=["nvfp4"], page_sizes=[16])
    def nvfp4_emulation(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, k_block_scales: Tensor, v_block_scales: Tensor,
        k_scale_tensor: Tensor, v_scale_tensor: Tensor, block_table: Tensor, seq_lens: Tensor,
        query_start: Tensor, out: Tensor, max_seq_len: int, max_query_len: int, scale: float,
    ) -> None:
        """vLLM's decoder of NVFP4 weights, on the table's pages. Its NVFP4 attention is CUDA."""
        pages, table = block_table.unique(return_inverse=True)

        def expanded(codes: Tensor, scales: Tensor, outer: Tensor) -> Tensor:
            codes, scales = (x.view(torch.uint8)[pages.long()] for x in (codes, scales))
            values = dequantise(codes.flatten(1), scales.flatten(1), outer, q.dtype)
            return values.view(*codes.shape[:3], -1)

        attend(
            q, expanded(k_cache, k_block_scales, k_scale_tensor),
            expanded(v_cache, v_block_scales, v_scale_tensor), table.int(), seq_lens, query_start,
            out, max_seq_len, max_query_len, scale, None, None,
        )


if insert := launcher("quantize_and_insert_k_cache", DEEPSEEK):

    def write_rows(key: Tensor, kv_cache: Tensor, slots: Tensor, page_size: int) -> None:
        rows = key[:, 0].contiguous()
        insert(rows, kv_cache, slots, page_size, bytes_per_token=kv_cache.shape[2])

    writing = functools.partial(kernel, "cache_write", dtypes=["bfloat16"], page_sizes=[2, 64, 256])
    ds_584_write = writing(layout="ds_584")(write_rows)
    ds_528_write = writing(layout="ds_528")(write_rows)
