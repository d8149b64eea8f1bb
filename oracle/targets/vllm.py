"""vLLM's Triton kernels and its FlashAttention 3, called as its attention backends call them.

docs/engines/vllm.md gives the reason for each declaration.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from oracle.declare import kernel
from oracle.runtimes import releases
from oracle.runtimes.forms import token_rows
from oracle.runtimes.stand_ins import gpu
from oracle.runtimes.stand_ins.vllm import FP8, STUBS

release = releases.load("vllm", STUBS)
VERSION = release.version


def homes(file: str) -> list[str]:
    return [f"vllm.v1.attention.ops.{file}", f"vllm.attention.ops.{file}"]


def launcher(name: str, *modules: str, since: str = "") -> Any:
    """None in an old release that lacks the function, or lacks the argument `since`."""
    return None if release.predates(since or name, *modules) else release.entry(name, *modules)


ATTENTION, WRITE = homes("triton_unified_attention"), homes("triton_reshape_and_cache_flash")
DECODE, PREFILL = homes("triton_decode_attention"), homes("triton_prefill_attention")
CHUNKED, MERGE = homes("chunked_prefill_paged_decode"), homes("triton_merge_attn_states")
LAYERS = "vllm.model_executor.layers"
unified_attention = release.entry("unified_attention", *ATTENTION)
ACCEPTS = inspect.signature(unified_attention).parameters
NON_CAUSAL = release.mentions("USE_CAUSAL", *ATTENTION)
SCALES_Q = not release.mentions("Q scales not supported", *ATTENTION)
PAGE_IS_TILE = not release.mentions("TILE_SIZE", *ATTENTION)
ALIGNS_TABLE = release.mentions("get_block_table_width", "vllm.v1.kv_cache_interface")
TABLE = ["padded_table"] if ALIGNS_TABLE else []

HALVES = ["bfloat16", "float16"]
DTYPES = [*HALVES, "float32"]
PAGES = [16, 32, 48, 64, 128, 256]
HEAD_SIZES = [32, 64, 96, 128, 160, 192, 224, 256]
TF32 = {"operands": "tf32"}  # the default precision of Triton's dot
CONTRACT: dict[str, Any] = {"dtypes": DTYPES, "cache_dtypes": ["auto", FP8], "page_sizes": PAGES}
if PAGE_IS_TILE:
    CONTRACT |= {"dtypes": HALVES, "head_sizes": HEAD_SIZES, "page_sizes": [16, 32, 64, 128]}
FP8_CONTRACT = CONTRACT | {"dtypes": HALVES, "cache_dtypes": [FP8], "numerics": {"weights": FP8}}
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
) -> None:
    """`unified_attention`. With a workspace, it splits the context of a small decode batch."""
    kv_heads = k_cache.shape[2]
    if not SCALES_Q:  # the same logits, from a model whose q_scale is 1
        scale, q_scale_tensor = scale * q_scale, None
    extras: dict[str, object] = {}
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


unified = functools.partial(kernel, "paged_attention", supports=is_served, assumes=TABLE)
plain_q = functools.partial(attend, q_scale=1.0, q_scale_tensor=None)
paged_attention = unified(**CONTRACT, numerics=TF32)(plain_q)
fp8_attention = unified(**FP8_CONTRACT)(attend)
if not release.predates("seq_threshold_3D", *ATTENTION):
    unsplit = functools.partial(plain_q, scratch=None)
    unsplit_attention = unified(**CONTRACT, numerics=TF32)(unsplit)


if reshape_and_cache := launcher("triton_reshape_and_cache_flash", *WRITE):

    @kernel("cache_write", **CONTRACT, assumes=["same_kv_strides", "packed_heads"])
    def cache_write(
        key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
        k_scale_tensor: Tensor, v_scale_tensor: Tensor,
    ) -> None:
        reshape_and_cache(
            key, value, k_cache, v_cache, slots, kind(k_cache), k_scale_tensor, v_scale_tensor
        )


def kind(cache: Tensor) -> str:
    return "fp8" if cache.dtype == FP8 else "auto"


if chunked_prefill := launcher("chunked_prefill_paged_decode", *CHUNKED, since="use_interleaved"):

    @kernel(
        "write_attention", cache_dtypes=["auto", FP8], layout="x_packed",
        head_sizes=[*HEAD_SIZES, 80], page_sizes=[16, 32, 48, 544],
        assumes=["same_kv_strides", "packed_heads", "finite_outside_window", *TABLE],
        supports=lambda alibi_slopes, sinks: not (alibi_slopes and sinks),
    )
    def prefix_prefill(
        q: Tensor, key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
        block_table: Tensor, seq_lens: Tensor, query_start: Tensor, out: Tensor, max_seq_len: int,
        max_query_len: int, scale: float, window: int | None, alibi_slopes: Tensor | None,
        sinks: Tensor | None, k_scale_tensor: Tensor, v_scale_tensor: Tensor,
    ) -> None:
        """The `ROCM_ATTN` backend's Triton path: a write, a prefill and a decode kernel."""
        cache_write(key, value, k_cache, v_cache, slots, k_scale_tensor, v_scale_tensor)
        chunked_prefill(
            q, key, value, out, kind(k_cache), k_cache, v_cache, block_table, query_start, seq_lens,
            max_seq_len, max_query_len, k_scale_tensor, v_scale_tensor, alibi_slopes, window, scale,
            sinks=sinks,
        )


if context_attention := launcher("context_attention_fwd", *PREFILL, since="sinks_bias_key0"):

    @kernel("paged_attention", dtypes=DTYPES, assumes=["no_prefix"], numerics=TF32)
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
    DECODES: dict[str, Any] = {"cache_dtypes": ["auto", FP8], "page_sizes": [1, *PAGES]}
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
    ) -> Callable[[], tuple[Tensor, Tensor]]:
        """FlashAttention 3, which only Hopper GPUs run. Its LSE is [heads, tokens]."""
        load_flash()
        run = functools.partial(
            flash, q, k_cache, v_cache, max_query_len, query_start, max_seq_len, seqused_k=seq_lens,
            softmax_scale=scale, causal=causal, window_size=(window - 1, 0) if window else None,
            softcap=softcap or 0.0, block_table=block_table, return_softmax_lse=True, out=out,
            fa_version=3, s_aux=None if sinks is None else sinks.bfloat16(),
        )
        return lambda: (out, run()[1].T)

    @functools.cache
    def load_flash() -> None:
        torch.ops.load_library(release.library("vllm_flash_attn/_vllm_fa3_C.abi3.so"))


if merge_attn_states := launcher("merge_attn_states", *MERGE):
    DENSE_LSE = not release.mentions("prefix_lse_head_stride", *MERGE)

    @kernel("merge_states", dtypes=DTYPES, assumes=["dense_inputs", "finite_unused_slots"])
    def merge_states(
        out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The Triton `merge_attn_states`, whose LSEs are [heads, tokens]."""
        lse_a, lse_b = (x.T.contiguous() if DENSE_LSE else x.T for x in (lse_a, lse_b))
        lse = torch.empty_like(lse_a)
        merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)
        return out, lse.T


if norm_rope := launcher("fused_qk_rmsnorm_rope_gate", f"{LAYERS}.fused_qk_norm_rope"):

    @kernel("qk_norm", assumes=["packed_heads"])
    def qk_norm(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
    ) -> list[Tensor]:
        """The fused norm and RoPE. It turns each pair by a right angle, which is undone exactly."""
        (tokens, q_heads, head_size), pairs = q.shape, q.shape[2] // 8
        cos_sin = torch.eye(2, device=q.device).repeat_interleave(pairs, 1)
        positions = torch.ones(tokens, dtype=torch.int64, device=q.device)
        q_out, k_out, _ = norm_rope(
            torch.cat([q, -q], 2).flatten(1), token_rows(k), q_weight, k_weight, cos_sin, positions,
            eps, q_heads, k.shape[1], head_size, 2 * pairs,
        )
        turned = q_out.view(q.shape), k_out.view(k.shape)
        parts = (x.tensor_split([pairs, 2 * pairs], 2) for x in turned)
        return [torch.cat([second, -first, rest], 2) for first, second, rest in parts]


if mrope := launcher("triton_mrope", f"{LAYERS}.rotary_embedding.mrope", since="q_token_stride"):

    @kernel("rope", dtypes=DTYPES, assumes=["packed_heads"])
    def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
        """Multimodal RoPE on text, whose three positions are the same."""
        cos, sin = cos_sin.to(q.dtype)[positions.expand(3, -1)].chunk(2, -1)
        pairs = cos.shape[2]
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        rows = token_rows(q), token_rows(k)
        mrope(*rows, cos, sin, sections, q.shape[2], 2 * pairs, True, not interleaved)


if norm := launcher("rms_norm_batch_invariant", "vllm.model_executor.determinism.batch_invariant"):

    @kernel("rms_norm", dtypes=DTYPES, promises=["batch_invariant"])
    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm(x, weight, eps)


if swap_blocks := launcher("_swap_blocks_kernel", "vllm.v1.kv_offload.cpu.swap_blocks_triton"):

    @kernel("copy_pages", **CONTRACT, assumes=["dense_inputs"])
    def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
        """The kernel of KV offloading, which is given each page's address."""
        sources, targets = (
            pool.data_ptr() + ids * pool.stride(0) * pool.itemsize
            for pool, ids in zip((source, target), pairs.T, strict=True)
        )
        sizes = torch.full_like(sources, source[0].nbytes)
        swap_blocks[(min(len(pairs), 12),)](sources, targets, sizes, len(pairs), 8192)
