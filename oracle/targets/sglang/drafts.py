"""SGLang's kernels that verify a chain of drafts, and its attention without a cache."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from oracle.declare import Unsupported
from oracle.runtimes.forms import token_slots
from oracle.targets.sglang.common import OPS, kernel, release

split_kv = release.entry("verify_splitkv_fwd", f"{OPS}.attention.verify_splitkv")
shared_kv = release.entry("verify_shared_kv_fwd", f"{OPS}.attention.verify_mla")
context_attention = release.entry("context_attention_fwd", f"{OPS}.attention.prefill_attention")

CHAINS: dict[str, Any] = {
    "layout": "flat",
    "page_sizes": [1, 64],
    "head_sizes": [64, 128, 256],
    "query_lens": [3, 4],
    "assumes": ["no_empty_sequences"],
}


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
def verify(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
    past_lens: Tensor, query_start: Tensor, page_size: int, out: Tensor, max_query_len: int,
    scale: float, sinks: Tensor | None, launcher: Callable[..., bool],
) -> None:
    """Both launchers take the arguments of `extend_attention_fwd`, and may decline a call."""
    if not past_lens.all():
        raise Unsupported("drafts follow a prompt, so each sequence has cached keys")
    _, new = token_slots(block_table, page_size, seq_lens, past_lens)
    if not launcher(
        q, k_cache[new], v_cache[new], out, k_cache, v_cache, query_start,
        *token_slots(block_table, page_size, past_lens), None, True, None, max_query_len,
        1.0, 1.0, scale, sinks=sinks,
    ):
        raise Unsupported("the backend leaves this call to the extend kernel")


split_verify = kernel("paged_attention", **CHAINS, heads=[(32, 8), (7, 1)])(
    functools.partial(verify, launcher=split_kv)
)
grouped_verify = kernel("paged_attention", **CHAINS, heads=[(16, 2), (6, 1)])(
    functools.partial(verify, launcher=shared_kv, sinks=None)
)


@kernel(
    "paged_attention", heads=[(16, 16)], head_sizes=[64, 72, 80, 128], assumes=["no_prefix"]
)
def vision_attention(
    q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, max_query_len: int, scale: float,
    causal: bool, out: Tensor,
) -> None:
    """The image encoders' attention."""
    context_attention(
        q, k, v, out, query_start[:-1], query_start.diff(), max_query_len, causal, scale
    )
