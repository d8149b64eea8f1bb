"""FlashInfer's paged and latent attention, which plan before they run."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.flashinfer.common import GPU, HEAD_SIZES, WORKSPACE, api, needs_hopper, refusals

Run = Callable[[], object]
ATTENTION = GPU | {"head_sizes": HEAD_SIZES[:3], "lse_base": 2}
FP8 = ["auto", "float8_e4m3fn", "float8_e5m2"]


@functools.cache
def is_built(backend: str, dtype: str, cache_dtype: str, size: int, *features: bool) -> bool:
    q, kv = getattr(torch, dtype), getattr(torch, cache_dtype)
    config = (q, kv, q, torch.int32, size, size, 0, *features)
    if backend == "cuda cores":
        name = api("get_batch_decode_uri", "jit")(*config)
    else:
        name = api("get_batch_prefill_uri", "jit")(backend, *config, False)
    built = api("get_aot_artifacts", "jit.env")
    return bool(built(name) or built(f"{name}_kv_stride_equal"))


def takes(backend: str) -> Callable[..., bool]:
    def supports(
        q_heads: int,
        kv_heads: int,
        dtype: str,
        cache_dtype: str,
        head_size: int,
        window: int | None,
        softcap: float | None,
    ) -> bool:
        if backend == "cuda cores" and q_heads // kv_heads not in (1, 2, 3, 4, 6, 8, 16):
            return False  # DISPATCH_GQA_GROUP_SIZE
        config = (str(dtype), str(cache_dtype), head_size, bool(window), bool(softcap))
        return not os.environ.get("FLASHINFER_DISABLE_JIT") or is_built(backend, *config)

    return supports


def workspace_for(scratch: Callable[..., Tensor], backend: str = "") -> Tensor:
    if backend == "fa3":
        needs_hopper("the fa3 backend")
    return scratch("workspace", WORKSPACE, torch.uint8, zeroed=True)


@refusals()
def planned(
    wrapper: Any,
    table: tuple[Tensor, ...],
    plan: dict[str, Any],
    q: Tensor,
    *cache: Tensor,
    **run: object,
) -> Run:
    """`window_left` counts the keys before the query's own."""
    _, page_size, kv_heads, head_size = cache[0].shape
    plan |= {"window_left": (plan.pop("window") or 0) - 1, "kv_data_type": cache[0].dtype}
    wrapper.plan(*table, q.shape[1], kv_heads, head_size, page_size, q_data_type=q.dtype, **plan)
    return refusals()(functools.partial(wrapper.run, q, cache, return_lse=True, **run))


def attend_one(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    scratch: Callable[..., Tensor],
    options: dict[str, Any],
) -> Run:
    workspace = workspace_for(scratch)
    wrapper = api("BatchDecodeWithPagedKVCacheWrapper", "decode")(workspace, **options)
    plan = {"sm_scale": scale, "window": window, "logits_soft_cap": softcap}
    run = {"k_scale": k_scale, "v_scale": v_scale, "sinks": sinks, "out": out, "lse": lse}
    return planned(
        wrapper, (kv_indptr, kv_indices, last_page_len), plan, q, k_cache, v_cache, **run
    )


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    query_start: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    last_page_len: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    k_scale: float,
    v_scale: float,
    out: Tensor,
    lse: Tensor,
    scratch: Callable[..., Tensor],
    backend: str,
) -> Run:
    workspace = workspace_for(scratch, backend)
    wrapper = api("BatchPrefillWithPagedKVCacheWrapper", "prefill")(workspace, backend=backend)
    table = (query_start, kv_indptr, kv_indices, last_page_len)
    plan = {"sm_scale": scale, "causal": causal, "window": window, "logits_soft_cap": softcap}
    run = {"k_scale": k_scale, "v_scale": v_scale, "out": out, "lse": lse}
    return planned(wrapper, table, plan, q, k_cache, v_cache, **run)


@refusals()
def attend_latent(
    q: Tensor,
    kv_cache: Tensor,
    query_start: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    seq_lens: Tensor,
    value_size: int,
    scale: float,
    causal: bool,
    out: Tensor,
    lse: Tensor,
    scratch: Callable[..., Tensor],
    backend: str,
) -> Run:
    workspace = workspace_for(scratch, backend)
    wrapper = api("BatchMLAPagedAttentionWrapper", "mla")(workspace, backend=backend)
    wrapper.plan(
        metadata=api("MLAPlanMetadata", "mla").csr(query_start, kv_indptr, kv_indices, seq_lens),
        num_heads=q.shape[1],
        head_dim_ckv=value_size,
        head_dim_kpe=q.shape[2] - value_size,
        page_size=kv_cache.shape[1],
        causal=causal,
        sm_scale=scale,
        q_data_type=q.dtype,
        kv_data_type=kv_cache.dtype,
        lse_mode="base2",
    )
    return lambda: wrapper.run(query=q, kv_cache=kv_cache, out=out, lse=lse, return_lse=True)


# On tensor cores, `run` raises NotImplementedError for sinks.
decode = kernel("paged_attention", **ATTENTION, cache_dtypes=FP8, supports=takes("fa2"))(
    functools.partial(attend_one, sinks=None, options={"use_tensor_cores": True, "backend": "fa2"})
)
prefill = kernel("paged_attention", **ATTENTION, cache_dtypes=FP8, supports=takes("fa2"))(
    functools.partial(attend, backend="fa2")
)

# These two check that K and V have the same strides. They load keys left of the window and give
# them the weight 0, and 0 x NaN is NaN.
STRICT = ATTENTION | {"assumes": ["same_kv_strides", "finite_outside_window"]}
decode_cuda_cores = kernel(
    "paged_attention", **STRICT, cache_dtypes=FP8, supports=takes("cuda cores")
)(functools.partial(attend_one, options={}))
prefill_hopper = kernel("paged_attention", **STRICT, supports=takes("fa3"))(
    functools.partial(attend, k_scale=1.0, v_scale=1.0, backend="fa3")
)

# DeepSeek's sizes are the only ones that its docs name. Its offsets wrap at 2^32, which only a view
# with gaps reaches: the planner declines a dense batch of that size.
MLA = GPU | {
    "head_sizes": [576],
    "supports": lambda value_size: value_size == 512,
    "lse_base": 2,
    "assumes": ["small_tensors"],
}
mla = kernel("mla_attention", **MLA)(functools.partial(attend_latent, backend="fa2"))
mla_hopper = kernel("mla_attention", **MLA)(functools.partial(attend_latent, backend="fa3"))
