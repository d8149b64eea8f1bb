"""FlashInfer's kernels, which it builds for each configuration on first use.

With FLASHINFER_DISABLE_JIT set, the attention kernels take only those that are already built.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.runtimes import releases

os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")  # it would fetch compiled kernels
release = releases.load("flashinfer")
VERSION = release.version

Run = Callable[[], object]
WORKSPACE = 2**29  # bytes, which "must be initialized to 0 for its first use"
HEAD_SIZES = [64, 128, 256, 512]  # DISPATCH_HEAD_DIM
GPU: dict[str, Any] = {"device": "cuda"}
ATTENTION = GPU | {"head_sizes": HEAD_SIZES[:3], "lse_base": 2}
FP8 = ["auto", "float8_e4m3fn", "float8_e5m2"]


@functools.cache
def api(name: str, module: str) -> Any:
    """Importing FlashInfer takes seconds, so that waits for the first call."""
    return release.entry(name, f"flashinfer.{module}")


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """The errors by which it declines a call."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # MLA's planner looks for batches whose causal tiles would lose a key, among others.
        if type(error).__name__ == "_BackendPlanUnsupportedError":
            raise Unsupported(f"its planner says: {str(error).partition(':')[0]}") from error
        if type(error).__name__ == "MissingJITCacheError":
            raise Unsupported("it is not built, and FLASHINFER_DISABLE_JIT is set") from error
        if "Buffer overflow when allocating" in str(error):
            raise Unsupported(f"it asks for a workspace of over {WORKSPACE >> 20} MiB") from error
        raise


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


def need_hopper() -> None:
    if torch.cuda.get_device_capability()[0] != 9:
        raise Unsupported("the fa3 backend needs compute capability 9.0")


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
    workspace = scratch("workspace", WORKSPACE, torch.uint8, zeroed=True)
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
    if backend == "fa3":
        need_hopper()
    workspace = scratch("workspace", WORKSPACE, torch.uint8, zeroed=True)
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
    if backend == "fa3":
        need_hopper()
    workspace = scratch("workspace", WORKSPACE, torch.uint8, zeroed=True)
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

# DeepSeek's sizes are the only ones that its docs name.
MLA = GPU | {"head_sizes": [576], "supports": lambda value_size: value_size == 512, "lse_base": 2}
mla = kernel("mla_attention", **MLA)(functools.partial(attend_latent, backend="fa2"))
mla_hopper = kernel("mla_attention", **MLA)(functools.partial(attend_latent, backend="fa3"))


# It checks that "k/v strides must be identical", and launches a grid of 0 for no tokens.
@kernel(
    "cache_write", **GPU, head_sizes=HEAD_SIZES, assumes=["same_kv_strides", "no_empty_sequences"]
)
@refusals()
def append(
    key: Tensor,
    value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    last_page_len: Tensor,
) -> None:
    tokens, table = (key, value, batch_indices, positions), (kv_indices, kv_indptr, last_page_len)
    api("append_paged_kv_cache", "page")(*tokens, (k_cache, v_cache), *table)


# It checks that its inputs are contiguous, and multiplies an empty side's output by 0.
@kernel(
    "merge_states",
    **GPU,
    head_sizes=HEAD_SIZES,
    lse_base=2,
    supports=lambda tokens: tokens > 0,
    assumes=["dense_inputs", "finite_unused_slots"],
)
@refusals()
def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    return api("merge_state", "cascade")(out_a, lse_a, out_b, lse_b)


@refusals()
def normalise(x: Tensor, weight: Tensor, eps: float, out: Tensor, name: str = "rmsnorm") -> None:
    api(name, "norm")(x, weight, eps, out)


# These launch a grid of 0 for no tokens.
ROWS = GPU | {"assumes": ["no_empty_sequences"]}
rms_norm = kernel("rms_norm", **ROWS)(functools.partial(normalise, name="rmsnorm"))
gemma_rms_norm = kernel("rms_norm", **ROWS, weight_offset=1)(
    functools.partial(normalise, name="gemma_rmsnorm")
)


@kernel("qk_norm", **ROWS)
def qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, k_eps: float
) -> None:
    normalise(q, q_weight, eps, out=q)
    normalise(k, k_weight, k_eps, out=k)


# Its q and k are [tokens, heads x head], which cannot express a gap between heads.
@kernel("rope", **GPU, assumes=["no_empty_sequences", "packed_heads"])
@refusals()
def rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    rotate = api("apply_rope_with_cos_sin_cache_inplace", "rope")
    rotate(positions, q.view(len(q), -1), k.view(len(k), -1), q.shape[2], cos_sin, not interleaved)


# A lone part is copied, even an empty one.
@kernel(
    "merge_many",
    **GPU,
    head_sizes=HEAD_SIZES,
    lse_base=2,
    supports=lambda tokens, parts: tokens > 0 and parts > 1,
    assumes=["dense_inputs", "finite_unused_slots", "empty_is_minus_inf"],
)
@refusals()
def merge_many(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """It takes contiguous tensors that have tokens before parts."""
    return api("merge_states", "cascade")(*(x.transpose(0, 1).contiguous() for x in (outs, lses)))


@refusals()
def add_and_normalise(x: Tensor, residual: Tensor, weight: Tensor, eps: float, name: str) -> None:
    api(name, "norm")(x, residual, weight, eps)


add_rms_norm = kernel("rms_norm", **ROWS)(
    functools.partial(add_and_normalise, name="fused_add_rmsnorm")
)
gemma_add_rms_norm = kernel("rms_norm", **ROWS, weight_offset=1)(
    functools.partial(add_and_normalise, name="gemma_fused_add_rmsnorm")
)


@refusals()
def select(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor, tie_break: int) -> Tensor:
    transform = api("top_k_ragged_transform", "topk")
    offsets = torch.zeros_like(lengths)
    return transform(scores, offsets, lengths, k, tie_break=tie_break, row_starts=row_starts)


SCORES = GPU | {"assumes": ["dense_inputs"]}
top_k = kernel("top_k", **SCORES)(functools.partial(select, tie_break=0))
top_k_first = kernel("top_k", **SCORES, ties="first")(functools.partial(select, tie_break=1))


# It is built for each dtype and size, so these are Nemotron-H's. It checks that heads are packed.
@kernel(
    "ssm",
    **GPU,
    dtypes=["bfloat16"],
    state_dtypes=["float32"],
    head_sizes=[64],
    state_sizes=[128],
    padding_slot=-1,
    assumes=["packed_heads"],
)
@refusals()
def ssm_decode(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
    skip: Tensor | None, gate: Tensor | None, state: Tensor, state_slots: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """It takes a value for each lane, always a skip, and dt in the dtype of that skip."""
    if len(state) < len(x):
        raise Unsupported("it checks that the pool has as many slots as the batch has rows")
    skip = torch.zeros_like(a) if skip is None else skip
    skip, dt_bias = (y if y is None else y[:, None].expand(x.shape[1:]) for y in (skip, dt_bias))
    dt, a = dt.float()[..., None].expand(x.shape), a[:, None, None].expand(state.shape[1:])
    update = api("selective_state_update", "mamba")
    update(state, x, dt, a, b, c, skip, gate, dt_bias, True, state_slots, out=out)
