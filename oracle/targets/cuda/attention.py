"""Paged attention on NHD caches, latent attention, and TGI's V1 and V2 on x-packed caches."""

from __future__ import annotations

from torch import Tensor

from oracle.declare import UsageError, dtype_name, kernel
from oracle.targets.cuda import hopper
from oracle.targets.cuda.batch import Call, Formula
from oracle.targets.cuda.common import CACHE_DTYPES, PROMISES, expect, expect_dense
from oracle.targets.cuda.decode import Partitions, decode, decode_in

TGI_EPS = 1e-6
_PAGED = (*PROMISES, "page_invariant")


@kernel("paged_attention", cache_dtypes=CACHE_DTYPES, promises=_PAGED)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    lse: Tensor | None = None,
    max_seq_len: int,
    query_start: Tensor | None = None,
    max_query_len: int | None = None,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out` and `lse`. The two maxima only choose the plan: any lengths get their answer."""
    formula = Formula(alibi_slopes, sinks, scale * k_scale, softcap or 0, v_scale, 0)
    call = Call(
        q, k_cache, v_cache, block_table, seq_lens, formula, out, lse, query_start=query_start,
        window=window, max_seq_len=max_seq_len, max_query_len=max_query_len,
    )  # fmt: skip
    if call.queries > 1 and (build := hopper.prefill(call)):
        hopper.launch(build, call)
    else:
        decode(call)


@kernel(
    "mla_attention",
    head_sizes=[576],
    value_sizes=[512],
    page_sizes=[16, 32, 48, 64, 128, 256],
    promises=_PAGED,
)
def mla_attention(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    lse: Tensor | None = None,
    max_seq_len: int,
    query_start: Tensor | None = None,
    max_query_len: int | None = None,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> None:
    """A row of the cache is a key, and its first `out.shape[2]` lanes are the value."""
    expect("kv_cache", kv_cache, (None, None, None), [dtype_name(q.dtype)])
    if not 0 < out.shape[-1] <= kv_cache.shape[2]:
        raise UsageError(f"out must have 1 to {kv_cache.shape[2]} lanes, not {out.shape[-1]}")
    cache, formula = kv_cache[:, :, None], Formula(None, sinks, scale, 0, 1, 0)
    call = Call(
        q, cache, cache, block_table, seq_lens, formula, out, lse, query_start=query_start,
        window=window, value_size=out.shape[-1], max_seq_len=max_seq_len,
        max_query_len=max_query_len,
    )  # fmt: skip
    if build := hopper.latent(call):
        hopper.launch(build, call)
    else:  # the whole row is taken as the value, and the lanes past it are dropped
        call.out = q.new_empty(q.shape)
        decode(call)
        out.copy_(call.out[..., : out.shape[2]])


_TGI = {
    "layout": "x_packed",
    "cache_dtypes": CACHE_DTYPES,
    "promises": (*_PAGED, "batch_invariant"),
}


@kernel("paged_attention", **_TGI)
def paged_attention_v1(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    scale: float,
    alibi_slopes: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out`, with one block for each sequence and KV head. The context may have any length."""
    formula = Formula(alibi_slopes, None, scale * k_scale, 0, v_scale, TGI_EPS)
    call = Call(q, k_cache, v_cache, block_table, seq_lens, formula, out, x_packed=True)
    decode_in(Partitions(), call)


@kernel("partitioned_decode", **_TGI)
def paged_attention_v2(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    out: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_output: Tensor,
    scale: float,
    partition_size: int = 512,
    alibi_slopes: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Fill `out`, and the entries of the three buffers for each partition that has keys:

    max_logits = m = max z;  exp_sums = e = sum exp(z - m);
    tmp_output = sum exp(z - m) v / (e + 1e-6)
    """
    formula = Formula(alibi_slopes, None, scale * k_scale, 0, v_scale, TGI_EPS)
    call = Call(q, k_cache, v_cache, block_table, seq_lens, formula, out, x_packed=True)
    page_size = v_cache.shape[3]
    if partition_size < 1 or partition_size % page_size:
        raise UsageError(f"partition_size must be whole pages of {page_size}, not {partition_size}")
    expect("exp_sums", exp_sums, (*q.shape[:2], None), ["float32"])
    expect_dense("exp_sums", exp_sums, exp_sums.shape, "float32")
    expect_dense("max_logits", max_logits, exp_sums.shape, "float32")
    expect_dense("tmp_output", tmp_output, (*exp_sums.shape, q.shape[2]), dtype_name(q.dtype))
    count = exp_sums.shape[2]  # 0 if no sequence has a key
    partitions = Partitions(exp_sums, max_logits, tmp_output, count, partition_size)
    decode_in(partitions if count else Partitions(), call)
