"""SGLang's attention kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle.runtimes.forms import token_slots
from oracle.targets.sglang.common import DTYPES, FP8, OPS, kernel, release

decode_attention = release.entry("decode_attention_fwd", f"{OPS}.attention.decode_attention")
extend_attention = release.entry("extend_attention_fwd", f"{OPS}.attention.extend_attention")
extend_unified = release.entry("extend_attention_fwd_unified", f"{OPS}.attention.extend_attention")

ATTENTION: dict[str, Any] = {"dtypes": DTYPES, "layout": "flat", "numerics": {"operands": "tf32"}}
# The extend kernels take seconds to compile for each size, window and cap, so they get models'.
EXTEND = ATTENTION | {
    "dtypes": ["bfloat16", "float16"],
    "heads": [(32, 8), (7, 1), (8, 8)],
    "head_sizes": [64, 96, 128, 256],
    "page_sizes": [1, 64],
    "softcaps": [50],
    "assumes": ["finite_outside_window"],
}
WINDOWED = EXTEND | {"windows": [20, 128], "supports": lambda window: window != 1}
MASKED = EXTEND | {"dtypes": ["bfloat16"], "heads": [(32, 8)], "head_sizes": [128, 256]}
ON_FP8: dict[str, Any] = {
    "layout": "flat",
    "cache_dtypes": [FP8],
    "numerics": {"operands": FP8, "weights": FP8},
    "assumes": ["moderate_values"],
    "dtypes": ["bfloat16"],
    "heads": [(32, 8)],
    "head_sizes": [64, 128],
    "page_sizes": [1],
}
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
decode = kernel("paged_attention", **ATTENTION, softcaps=[50])(plain_decode)
fp8_decode = kernel("paged_attention", **ON_FP8 | {"heads": [(32, 8), (8, 8)]})(
    functools.partial(scaled_decode, softcap=None)
)
# The backend passes a checkpoint's scales on, also for a 16-bit cache, whose write ignores them.
calibrated_decode = kernel(
    "paged_attention", layout="flat", dtypes=["bfloat16"], heads=[(32, 8)], head_sizes=[128],
    page_sizes=[1], ignored_scales=["k_scale", "v_scale"],
)(functools.partial(scaled_decode, softcap=None, sinks=None))


@kernel("mla_attention", head_sizes=[288, 576], softcaps=[50], assumes=["dense_inputs"])
def mla_decode(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, page_size: int, out: Tensor,
    scratch: Callable[..., Tensor], scale: float, softcap: float | None,
) -> Call:
    keys = kv_cache.view(-1, 1, q.shape[2])
    return plan_decode(
        q, keys, keys[..., : out.shape[2]], block_table, seq_lens, page_size, out, scratch, scale,
        softcap, None, 1.0, 1.0, has_mla=True,
    )


@kernel("paged_attention", **WINDOWED)
def extend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    past_lens: Tensor, query_start: Tensor, page_size: int, out: Tensor,
    max_query_len: int, scale: float, causal: bool, window: int | None, softcap: float | None,
    sinks: Tensor | None,
) -> Call:
    """`extend_attention_fwd`, which takes the new tokens' keys and values beside the cache."""
    _, new = token_slots(block_table, page_size, seq_lens, past_lens)
    return functools.partial(
        extend_attention, q, k_cache[new], v_cache[new], out, k_cache, v_cache, query_start,
        *token_slots(block_table, page_size, past_lens), None, causal, None, max_query_len,
        1.0, 1.0, scale, softcap or 0.0, sliding_window_size=(window or 0) - 1, sinks=sinks,
        page_size=page_size,
    )


@kernel("paged_attention", **ON_FP8)
def fp8_extend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    past_lens: Tensor, query_start: Tensor, page_size: int, out: Tensor, max_query_len: int,
    scale: float, sinks: Tensor | None, k_scale: float, v_scale: float,
) -> Call:
    """The new tokens' keys and values are not quantised, so they come without the scales."""
    _, new = token_slots(block_table, page_size, seq_lens, past_lens)
    k, v = (k_cache[new].float() * k_scale, v_cache[new].float() * v_scale)
    return functools.partial(
        extend_attention, q, k.to(q.dtype), v.to(q.dtype), out, k_cache, v_cache, query_start,
        *token_slots(block_table, page_size, past_lens), None, True, None, max_query_len,
        k_scale, v_scale, scale, sinks=sinks, page_size=page_size,
    )


def masked_extend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    past_lens: Tensor, query_start: Tensor, page_size: int, out: Tensor, lse: Tensor,
    max_query_len: int, scale: float, softcap: float | None, mask: Tensor | None,
    mask_start: Tensor, drafts: bool,
) -> Call:
    """`extend` under a custom mask. For `drafts` it skips the cached keys' bits, and later keys."""
    _, new = token_slots(block_table, page_size, seq_lens, past_lens)
    return functools.partial(
        extend_attention, q, k_cache[new], v_cache[new], out, k_cache, v_cache, query_start,
        *token_slots(block_table, page_size, past_lens), mask, drafts or mask is None,
        mask_start.long(), max_query_len, 1.0, 1.0, scale, softcap or 0.0, drafts,
        lse_extend=lse, page_size=page_size,
    )


mask_extend = kernel("paged_attention", **MASKED)(functools.partial(masked_extend, drafts=False))
tree_extend = kernel("paged_attention", **MASKED | {"assumes": ["open_prefix", "causal_mask"]})(
    functools.partial(masked_extend, drafts=True)
)


@kernel("paged_attention", **WINDOWED, promises=["batch_invariant"])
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
