"""SGLang's Triton kernels and its context parallelism, called as its backends call them.

docs/engines/sglang.md gives the reason for each declaration.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.runtimes import releases
from oracle.runtimes.forms import token_rows, token_slots
from oracle.runtimes.stand_ins.sglang import STUBS, as_rank

release = releases.load("sglang", STUBS)
VERSION = release.version

OPS, CP = "sglang.kernels.ops", "sglang.srt.layers.cp"
decode_attention = release.entry("decode_attention_fwd", f"{OPS}.attention.decode_attention")
extend_attention = release.entry("extend_attention_fwd", f"{OPS}.attention.extend_attention")
extend_unified = release.entry("extend_attention_fwd_unified", f"{OPS}.attention.extend_attention")
merge_state = release.entry("merge_state_triton", f"{OPS}.attention.merge_state")
mrope = release.entry("triton_mrope_fused", f"{OPS}.attention.rotary_triton")
rope_and_cache = release.entry(
    "fused_qk_rope_reshape_and_cache", f"{OPS}.attention.fused_qk_rope_reshape_and_cache"
)
reshape_and_cache = release.entry("launch_reshape_and_cache_flash", f"{OPS}.kvcache.cache_ops")
copy_within = release.entry("copy_pages", f"{OPS}.kvcache.copy_pages")
norm = release.entry("fused_rmsnorm", f"{OPS}.layernorm.fused_rmsnorm")
gemma_qk_norm = release.entry("fused_qk_gemma_rmsnorm", "sglang.srt.layers.qk_norm")
interleave = release.entry("InterleaveCPStrategy", f"{CP}.interleave")
to_sequence_order = release.entry("cp_interleave_to_sequence_order", f"{CP}.interleave")
zigzag = release.entry("ZigzagCPStrategy", f"{CP}.zigzag")

FP8 = torch.float8_e4m3fn
DTYPES = ["bfloat16", "float16", "float32"]
CACHES = ["auto", FP8, torch.float8_e5m2]
ATTENTION: dict[str, Any] = {"dtypes": DTYPES, "layout": "flat", "numerics": {"operands": "tf32"}}
EXTEND = ATTENTION | {"assumes": ["finite_outside_window"]}
SPLITS = 8  # the default of --triton-attention-num-kv-splits
Call = Callable[[], None]


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
def plan_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    page_size: int, out: Tensor, scratch: Callable[..., Tensor], scale: float,
    softcap: float | None, sinks: Tensor | None, k_scale: float, v_scale: float, has_mla: bool,
) -> Call:
    """`decode_attention_fwd`, which takes one index a token."""
    parts = scratch("parts", (*q.shape[:2], SPLITS, v_cache.shape[2]), torch.float32)
    lses = scratch("lses", parts.shape[:3], torch.float32)
    return functools.partial(
        decode_attention, q, k_cache, v_cache, out, *token_slots(block_table, page_size, seq_lens),
        parts, lses, torch.full_like(seq_lens, SPLITS), SPLITS, scale, k_scale, v_scale,
        softcap or 0.0, sinks, has_mla=has_mla, page_size=page_size,
    )


scaled_decode = functools.partial(plan_decode, has_mla=False)
plain_decode = functools.partial(scaled_decode, k_scale=1.0, v_scale=1.0)
decode = kernel("paged_attention", **ATTENTION)(plain_decode)
fp8_decode = kernel(
    "paged_attention", layout="flat", cache_dtypes=[FP8], numerics={"operands": FP8, "weights": FP8}
)(scaled_decode)


@kernel("mla_attention", head_sizes=[288, 576], assumes=["dense_inputs"])
def mla_decode(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, page_size: int, out: Tensor,
    scratch: Callable[..., Tensor], scale: float, softcap: float | None,
) -> Call:
    keys = kv_cache.view(-1, 1, q.shape[2])
    return plan_decode(
        q, keys, keys[..., : out.shape[2]], block_table, seq_lens, page_size, out, scratch, scale,
        softcap, None, 1.0, 1.0, has_mla=True,
    )


@kernel("paged_attention", **EXTEND)
def extend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    past_lens: Tensor, query_start: Tensor, page_size: int, out: Tensor, lse: Tensor,
    max_query_len: int, scale: float, causal: bool, window: int | None, softcap: float | None,
    sinks: Tensor | None,
) -> Call:
    """`extend_attention_fwd`, which takes the new tokens' keys and values beside the cache."""
    _, new = token_slots(block_table, page_size, seq_lens, past_lens)
    return functools.partial(
        extend_attention, q, k_cache[new], v_cache[new], out, k_cache, v_cache, query_start,
        *token_slots(block_table, page_size, past_lens), None, causal, None, max_query_len,
        1.0, 1.0, scale, softcap or 0.0, sliding_window_size=(window or 0) - 1, sinks=sinks,
        lse_extend=lse, page_size=page_size,
    )


@kernel("paged_attention", **EXTEND, promises=["batch_invariant"])
def unified_extend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    past_lens: Tensor, query_start: Tensor, page_size: int, out: Tensor, max_query_len: int,
    scale: float, causal: bool, window: int | None, softcap: float | None, sinks: Tensor | None,
) -> Call:
    """The extend kernel of deterministic inference, which reads all keys from the cache."""
    return functools.partial(
        extend_unified, q, out, k_cache, v_cache, 1.0, 1.0, query_start,
        *token_slots(block_table, page_size, seq_lens), past_lens, max_query_len, None, None, scale,
        softcap or 0.0, causal, (window or 0) - 1, sinks, page_size=page_size,
    )


@kernel("merge_states", dtypes=DTYPES, assumes=["dense_inputs", "finite_unused_slots"])
def merge_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, ...]:
    return merge_state(out_a, lse_a, out_b, lse_b)


@kernel("cache_write", dtypes=DTYPES, cache_dtypes=CACHES, assumes=["packed_heads"])
def cache_write(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    k_scale_tensor: Tensor, v_scale_tensor: Tensor,
) -> None:
    scales = (k_scale_tensor, v_scale_tensor) if k_cache.itemsize == 1 else ()
    reshape_and_cache(key, value, k_cache, v_cache, slots, None, *scales)


@kernel(
    "rope_write", dtypes=DTYPES, cache_dtypes=CACHES, head_sizes=[32, 64, 128, 256],
    page_sizes=[1, 16, 64, 256], assumes=["no_padding_slots", "packed_heads"],
    supports=lambda head_size, rotary_size: rotary_size == head_size,
)
def rope_write(
    q: Tensor, k: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    positions: Tensor, cos_sin: Tensor, interleaved: bool, k_scale_tensor: Tensor,
    v_scale_tensor: Tensor,
) -> None:
    rope_and_cache(
        q, k, value, k_cache, v_cache, slots, positions, cos_sin, k_scale_tensor, v_scale_tensor,
        not interleaved, True, k_cache.itemsize == 1, q_out=q, k_out=k, output_zeros=False,
    )


@kernel("rope", dtypes=DTYPES, assumes=["packed_heads"])
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    """Multimodal RoPE on text, whose three positions are the same."""
    pairs = cos_sin.shape[1] // 2
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    mrope(
        token_rows(q), token_rows(k), cos_sin, positions.expand(3, -1), sections, q.shape[2],
        2 * pairs, True, False, not interleaved, None,
    )


@kernel("qk_norm", dtypes=DTYPES, weight_offset=1)
def qk_norm(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> list[Tensor]:
    q_out, k_out = gemma_qk_norm(q, k, q_weight, k_weight, eps, q.shape[2])
    return [q_out.view(q.shape), k_out.view(k.shape)]


@kernel("rms_norm", dtypes=DTYPES, assumes=["dense_inputs"])
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(x, weight, eps)


@kernel("copy_pages", dtypes=DTYPES, cache_dtypes=CACHES, assumes=["dense_inputs"])
def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    if source is not target:
        raise Unsupported("SGLang's copy is within one pool")
    pool = target.view(-1).view(torch.uint8)
    copy_within(pool, pairs[:, 1], pairs[:, 0], len(target), target[0].nbytes)


def shard(strategy: Callable[[int], Any], x: Tensor, rank: int, ranks: int) -> Tensor:
    with as_rank(rank, ranks):
        plan = strategy(ranks)
        batch = SimpleNamespace(attn_cp_metadata=plan.build_metadata(len(x), None))
        return plan.shard_hidden_states(x, batch)


cp_split = kernel("cp_split")(functools.partial(shard, interleave))
zigzag_split = kernel("cp_split", cp_mode="zigzag")(functools.partial(shard, zigzag))


@kernel("cp_gather")
def cp_gather(shards: list[Tensor], ranks: int) -> Tensor:
    """What follows the all-gather, which has joined the shards, padded to one length."""
    if shards[0].dim() < 2:
        raise Unsupported("SGLang gathers hidden states, which have at least two axes")
    gathered = torch.nn.utils.rnn.pad_sequence(shards, batch_first=True).flatten(0, 1)
    metadata = interleave(ranks).build_metadata(sum(map(len, shards)), None)
    mode = SimpleNamespace(is_context_parallel_extend=lambda: True)
    batch = SimpleNamespace(attn_cp_metadata=metadata, forward_mode=mode)
    with as_rank(0, ranks):
        return to_sequence_order(gathered, batch)


@kernel("cp_query_lens")
def cp_query_lens(query_lens: Tensor, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    with as_rank(rank, ranks):
        _, counts, _, indices = interleave(ranks).shard_per_request(query_lens.tolist(), query_lens)
    return counts, indices
