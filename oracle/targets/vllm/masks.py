"""vLLM's `unified_attention` with spans, in chunks, with an fp8 output, and with a narrow V."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oracle.runtimes.stand_ins.vllm import FP8
from oracle.targets.vllm.attention import ACCEPTS, TABLE, plain_q, split_buffers
from oracle.targets.vllm.common import HALVES, PAGES, WINDOWS, homes, kernel, launcher

unified = functools.partial(kernel, "paged_attention", dtypes=HALVES, page_sizes=PAGES)


def causal(q: Tensor) -> Callable[..., None]:
    """`attend` with nothing quantised, and no ALiBi."""
    one = torch.ones(1, device=q.device)
    unscaled = functools.partial(plain_q, k_scale_tensor=one, v_scale_tensor=one)
    return functools.partial(unscaled, q, causal=True, alibi_slopes=None)


def fit_the_window(
    spans: Sequence[Sequence[tuple[int, int]]] | None, window: int | None, window_cuts_spans: bool
) -> bool:
    """The kernel zeroes V left of the window, so the engine drops longer images unless it cuts."""
    longest = max((last - first + 1 for row in spans or () for first, last in row), default=0)
    return window_cuts_spans or longest <= (window or longest)


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if "mm_prefix_clamp_sliding_window" in ACCEPTS:

    @unified(assumes=TABLE, supports=fit_the_window, head_sizes=[128, 256, 512], **WINDOWS)
    def span_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        query_start: Tensor, out: Tensor, scratch: Callable[..., Tensor], max_seq_len: int,
        max_query_len: int, scale: float, window: int | None, softcap: float | None,
        spans: Tensor | None, window_cuts_spans: bool,
    ) -> None:
        """The images of Gemma 3, and of Gemma 4, whose window cuts them."""
        if spans is not None:  # the scheduler never ends a step inside an image
            spans = spans.minimum(seq_lens[:, None, None] - 1)
        masks = {"mm_prefix_range": spans, "mm_prefix_clamp_sliding_window": window_cuts_spans}
        causal(q)(
            k_cache, v_cache, block_table, seq_lens, query_start, out, scratch, max_seq_len,
            max_query_len, scale, window=window, softcap=softcap, sinks=None, masks=masks,
        )


if "chunk_lookback" in ACCEPTS:

    @unified(assumes=["finite_outside_window", *TABLE], head_sizes=[128])
    def chunk_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        query_start: Tensor, out: Tensor, scratch: Callable[..., Tensor], max_seq_len: int,
        max_query_len: int, scale: float, chunk_size: int | None, lookback: int,
    ) -> None:
        """The launcher finds the chunk's size from a window that covers the lookback too."""
        causal(q)(
            k_cache, v_cache, block_table, seq_lens, query_start, out, scratch, max_seq_len,
            max_query_len, scale, window=chunk_size and chunk_size * (lookback + 1), softcap=None,
            sinks=None, masks={"chunk_lookback": lookback},
        )


if "output_scale" in ACCEPTS and "kv_quant_mode" in ACCEPTS:

    @unified(
        assumes=TABLE, cache_dtypes=["auto", FP8], head_sizes=[64, 128], weight_dtypes=["auto"],
        ignored_scales=["k_scale", "v_scale"], **WINDOWS,
    )
    def fp8_output_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        query_start: Tensor, out: Tensor, scratch: Callable[..., Tensor], max_seq_len: int,
        max_query_len: int, scale: float, window: int | None, sinks: Tensor | None,
        k_scale_tensor: Tensor, v_scale_tensor: Tensor, output_scale: float | None,
    ) -> None:
        """With the quantisation for the next projection fused in."""
        fused = {"output_scale": k_scale_tensor.new_full((), output_scale)} if output_scale else {}
        plain_q(
            q, k_cache, v_cache, block_table, seq_lens, query_start, out, scratch, max_seq_len,
            max_query_len, scale, True, window, None, None, sinks, k_scale_tensor, v_scale_tensor,
            masks=fused,
        )


if diffkv := launcher("unified_attention_diffkv", *homes("triton_unified_attention_diffkv")):

    @unified(layout="nhd_fused", head_sizes=[192], value_sizes=[128], assumes=TABLE, **WINDOWS)
    def narrow_attention(
        q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, query_start: Tensor,
        out: Tensor, scratch: Callable[..., Tensor], max_query_len: int, scale: float,
        window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> None:
        """`unified_attention_diffkv`, for MiMo-V2. A row of the cache is K and then V."""
        k_cache, v_cache = kv_cache.tensor_split([q.shape[2]], 3)
        diffkv(
            q, k_cache, v_cache, out, query_start, seq_lens, scale, True,
            (window - 1, 0) if window else (-1, -1), block_table, softcap or 0, max_query_len,
            sinks=sinks, **split_buffers(out, k_cache.shape[2], max_query_len, scratch),
        )
