"""vLLM's attention kernels."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from oracle.declare import Unsupported
from oracle.runtimes.stand_ins import gpu
from oracle.runtimes.stand_ins.vllm import FP8
from oracle.targets.vllm import cache
from oracle.targets.vllm.common import (
    ATTENTION,
    CONTRACT,
    DTYPES,
    HALVES,
    HEAD_SIZES,
    PAGE_IS_TILE,
    PAGES,
    TF32,
    WINDOWS,
    homes,
    kernel,
    kind,
    launcher,
    lazy,
    release,
)

DECODE, PREFILL = homes("triton_decode_attention"), homes("triton_prefill_attention")
CHUNKED = homes("chunked_prefill_paged_decode")
unified_attention = release.entry("unified_attention", *ATTENTION)
ACCEPTS = inspect.signature(unified_attention).parameters
NON_CAUSAL = release.mentions("USE_CAUSAL", *ATTENTION)
SCALES_Q = not release.mentions("Q scales not supported", *ATTENTION)
ALIGNS_TABLE = release.mentions("get_block_table_width", "vllm.v1.kv_cache_interface")
TABLE = ["padded_table"] if ALIGNS_TABLE else []
FP8_CONTRACT: dict[str, Any] = {**CONTRACT, "dtypes": HALVES, "cache_dtypes": [FP8]}
FP8_CONTRACT["numerics"] = {"weights": FP8}
if PAGE_IS_TILE:  # the launcher demands it: an fp8 dot needs 32 keys
    FP8_CONTRACT["page_sizes"] = [32, 64, 128]


def is_served(
    dtype: str, q_heads: int, kv_heads: int, head_size: int, causal: bool, window: int | None
) -> bool:
    """Without `causal`, vLLM's window also hides later keys: that is another op than ours."""
    fits = dtype != "float32" or q_heads <= 64 * kv_heads or head_size <= 128  # in shared memory
    return fits and head_size >= 32 and (causal or (NON_CAUSAL and window is None))


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    query_start: Tensor, out: Tensor, scratch: Callable[..., Tensor] | None, max_seq_len: int,
    max_query_len: int, scale: float, causal: bool, window: int | None, softcap: float | None,
    alibi_slopes: Tensor | None, sinks: Tensor | None, k_scale_tensor: Tensor,
    v_scale_tensor: Tensor, q_scale: float, q_scale_tensor: Tensor | None,
    masks: Mapping[str, object],
) -> None:
    """`unified_attention`. With a workspace, it splits the context of a small decode batch."""
    kv_heads = k_cache.shape[2]
    if not SCALES_Q:  # the same logits, from a model whose q_scale is 1
        scale, q_scale_tensor = scale * q_scale, None
    extras = dict(masks)
    if scratch and "seq_threshold_3D" in ACCEPTS:
        extras |= split_buffers(q, kv_heads, max_query_len, scratch)
    if "kv_quant_mode" in ACCEPTS:
        modes = type(ACCEPTS["kv_quant_mode"].default)
        extras["kv_quant_mode"] = modes["FP8_PER_TENSOR" if k_cache.dtype == FP8 else "NONE"]
    unified_attention(
        q, k_cache, v_cache, out, query_start, max_query_len, seq_lens, max_seq_len, scale, causal,
        (window - 1, 0) if window else (-1, -1), block_table, softcap or 0, q_scale_tensor,
        k_scale_tensor.expand(len(seq_lens), kv_heads),
        v_scale_tensor.expand(len(seq_lens), kv_heads),
        alibi_slopes=alibi_slopes, sinks=sinks, **extras,
    )


def split_buffers(
    q: Tensor, kv_heads: int, max_query_len: int, scratch: Callable[..., Tensor]
) -> dict[str, object]:
    """The workspace: 16 segments, for up to 128 / kv_heads sequences of up to 8 queries each."""
    (tokens, q_heads, head_size), threshold, segments = q.shape, 128 // kv_heads, 16
    if max_query_len > 8 or tokens > threshold * max_query_len:
        return {}
    shape = tokens, q_heads, segments
    shapes = {"output": (*shape, triton.next_power_of_2(head_size)), "max": shape, "expsum": shape}
    buffers = {f"softmax_segm_{name}": size for name, size in shapes.items()}
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": segments,
        **{name: scratch(name, size, torch.float32) for name, size in buffers.items()},
    }


unified = functools.partial(kernel, "paged_attention", supports=is_served, assumes=TABLE, **WINDOWS)
plain_q = functools.partial(attend, q_scale=1.0, q_scale_tensor=None, masks={})
paged_attention = unified(**CONTRACT, numerics=TF32)(plain_q)
fp8_attention = unified(**FP8_CONTRACT)(functools.partial(attend, masks={}))
if not release.predates("seq_threshold_3D", *ATTENTION):
    unsplit = functools.partial(plain_q, scratch=None)
    unsplit_attention = unified(**CONTRACT, numerics=TF32)(unsplit)


if chunked_prefill := launcher("chunked_prefill_paged_decode", *CHUNKED, since="use_interleaved"):
    MASK = -10_000

    def lowest_own_logit(q: Tensor, key: Tensor, scale: float) -> float:
        """A query sees its own key, so its largest logit is at least this."""
        logits = (q.float().unflatten(1, (key.shape[1], -1)) * key[:, :, None]).sum(3) * scale
        return min(logits.nan_to_num().flatten().tolist(), default=0)

    @kernel(
        "write_attention", cache_dtypes=["auto", FP8], layout="x_packed",
        head_sizes=[*HEAD_SIZES, 80], page_sizes=[16, 32, 48, 544],
        assumes=["same_kv_strides", "packed_heads", "finite_outside_window", *TABLE],
        supports=lambda alibi_slopes, sinks: not (alibi_slopes and sinks), **WINDOWS,
    )
    def prefix_prefill(
        q: Tensor, key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
        block_table: Tensor, seq_lens: Tensor, query_start: Tensor, out: Tensor, max_seq_len: int,
        max_query_len: int, scale: float, window: int | None, alibi_slopes: Tensor | None,
        sinks: Tensor | None, k_scale_tensor: Tensor, v_scale_tensor: Tensor,
    ) -> None:
        """The `ROCM_ATTN` backend's Triton path: a write, a prefill and a decode kernel."""
        if window and lowest_own_logit(q, key, scale) < MASK / 2:
            raise Unsupported("it masks with -10,000, so logits must lie well above that")
        cache.cache_write(key, value, k_cache, v_cache, slots, k_scale_tensor, v_scale_tensor)
        chunked_prefill(
            q, key, value, out, kind(k_cache), k_cache, v_cache, block_table, query_start, seq_lens,
            max_seq_len, max_query_len, k_scale_tensor, v_scale_tensor, alibi_slopes, window, scale,
            sinks=sinks,
        )


if context_attention := launcher("context_attention_fwd", *PREFILL, since="sinks_bias_key0"):

    @kernel(
        "paged_attention", dtypes=DTYPES, assumes=["no_prefix"], numerics=TF32,
        supports=lambda window: window != 1, **WINDOWS,
    )
    def prefill(
        q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, seq_lens: Tensor, out: Tensor,
        max_query_len: int, scale: float, causal: bool, window: int | None, sinks: Tensor | None,
    ) -> None:
        """`context_attention_fwd`, which takes no cache."""
        left = window - 1 if window else None
        context_attention(
            q, k, v, out, query_start, seq_lens, max_query_len, causal, scale, left, sinks=sinks
        )


if decode_attention := launcher("decode_attention_fwd", *DECODE, since="sliding_window"):

    def split_decode(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        out: Tensor, lse: Tensor, scratch: Callable[..., Tensor], max_seq_len: int, scale: float,
        window: int | None, softcap: float | None, k_scale_tensor: Tensor, v_scale_tensor: Tensor,
        is_mla: bool,
    ) -> None:
        """`decode_attention_fwd`, with the splits that the `TRITON_MLA` backend chooses."""
        splits = min(triton.next_power_of_2(max(max_seq_len // 512, 1)), 2 * gpu().multiprocessors)
        parts = scratch("parts", (*q.shape[:2], splits, v_cache.shape[3] + 1), torch.float32)
        decode_attention(
            q, k_cache, v_cache, out, lse, block_table, seq_lens, parts, splits, scale,
            k_cache.shape[1], softcap or 0.0, k_scale_tensor, v_scale_tensor, is_mla, window,
        )

    # The launcher has one kernel for groups of query heads, and another for single ones.
    GROUPS = [(2, 1), (8, 2), (16, 1), (28, 4), (32, 8), (40, 2), (64, 2), (71, 1)]
    DECODES: dict[str, Any] = {"cache_dtypes": ["auto", FP8], "page_sizes": [1, *PAGES], **WINDOWS}
    paged_decode = functools.partial(split_decode, is_mla=False)
    decode = kernel("paged_attention", **DECODES, heads=GROUPS)(paged_decode)
    mha_decode = kernel("paged_attention", **DECODES, heads=[(1, 1), (3, 3), (8, 8)])(paged_decode)

    @kernel("mla_attention", **DECODES, heads=GROUPS, head_sizes=[288, 320, 576])
    def mla_decode(
        q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor,
        lse: Tensor, scratch: Callable[..., Tensor], max_seq_len: int, scale: float,
        window: int | None, k_scale_tensor: Tensor,
    ) -> None:
        keys = kv_cache[:, :, None]
        split_decode(
            q, keys, keys[..., : out.shape[2]], block_table, seq_lens, out, lse, scratch,
            max_seq_len, scale, window, None, k_scale_tensor, k_scale_tensor, is_mla=True,
        )


if verify := launcher("decode_attention_fwd_verify", *DECODE):
    verify_splits = lazy("verify_num_kv_splits", *DECODE)

    @kernel(
        "mla_attention", dtypes=["bfloat16"], cache_dtypes=["auto", FP8], head_sizes=[576],
        heads=[(12, 1), (16, 1)], page_sizes=[16, 64], query_lens=[2, 3, 8],
    )
    def mla_drafts(
        q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor,
        lse: Tensor, scratch: Callable[..., Tensor], max_seq_len: int, max_query_len: int,
        scale: float, k_scale_tensor: Tensor,
    ) -> None:
        keys, heads, lanes = kv_cache[:, :, None], q.shape[1], out.shape[2]
        splits = verify_splits(
            max_seq_len, len(seq_lens), max_query_len, heads, gpu().multiprocessors
        )
        parts = scratch("parts", (len(q), heads, splits, lanes + 1), torch.float32)
        verify(
            q, keys, keys[..., :lanes], out, lse, block_table, seq_lens, None, max_query_len, parts,
            splits, scale, keys.shape[1], k_scale_tensor,
        )


FLASH = "vllm.vllm_flash_attn.flash_attn_interface"
ON_HOPPER = torch.cuda.is_available() and gpu().capability[0] == 9
if ON_HOPPER and (flash := launcher("flash_attn_varlen_func", FLASH, since="dynamic_causal")):

    def flash_takes(q_heads: int, sinks: tuple[float, ...] | None) -> bool:
        exact = all(torch.tensor(each).bfloat16().item() == each for each in sinks or ())
        return not sinks or (exact and q_heads <= 64)

    @kernel(
        "paged_attention", page_sizes=PAGES, supports=flash_takes,
        assumes=["finite_unused_slots", "finite_outside_window"],
    )
    def flash_attention(
        q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        query_start: Tensor, out: Tensor, max_seq_len: int, max_query_len: int, scale: float,
        causal: bool, window: int | None, softcap: float | None, sinks: Tensor | None,
    ) -> Callable[[], object]:
        """FlashAttention 3, for Hopper. Its LSE is [heads, tokens], and is not used with sinks."""
        load_flash()
        run = functools.partial(
            flash, q, k_cache, v_cache, max_query_len, query_start, max_seq_len, seqused_k=seq_lens,
            softmax_scale=scale, causal=causal, window_size=(window - 1, 0) if window else None,
            softcap=softcap or 0.0, block_table=block_table, return_softmax_lse=True, out=out,
            fa_version=3, s_aux=None if sinks is None else sinks.bfloat16(),
        )
        return lambda: (out, run()[1].T) if sinks is None else run()[0]

    @functools.cache
    def load_flash() -> None:
        torch.ops.load_library(release.library("vllm_flash_attn/_vllm_fa3_C.abi3.so"))
