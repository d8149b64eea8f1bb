"""Kernels for the ops around attention with one fault each, most of them narrow."""

import math

import torch

import oracle
from tests.ops import around_right as right
from tests.ops.around_right import dealt, held, merged, store, turned, unit_rms


@oracle.kernel("merge_states", device="cpu")
def merge_in_another_base(out_a, lse_a, out_b, lse_b):
    out, lse = merged(out_a, lse_a * math.log(2), out_b, lse_b * math.log(2))
    return out, lse / math.log(2)


@oracle.kernel("merge_states", device="cpu")
def merge_of_two_empty_sides(out_a, lse_a, out_b, lse_b):
    out, lse = merged(out_a, lse_a, out_b, lse_b)
    return out.masked_fill(lse.isinf()[..., None], math.nan)


@oracle.kernel("merge_states", device="cpu", assumes=["no_empty_sequences"])
def merge_without_a_maximum(out_a, lse_a, out_b, lse_b):
    a, b = lse_a.exp()[..., None], lse_b.exp()[..., None]
    return (a / (a + b) * out_a + b / (a + b) * out_b).to(out_a.dtype)


@oracle.kernel("merge_states", device="cpu")
def merge_that_drops_a_light_side(out_a, lse_a, out_b, lse_b):
    a, b = (x.masked_fill(y - x > 10, -math.inf) for x, y in ((lse_a, lse_b), (lse_b, lse_a)))
    return merged(out_a, a, out_b, b)


@oracle.kernel("merge_states", device="cpu")
def merge_of_a_dense_lse(out_a, lse_a, out_b, lse_b):
    return merged(out_a, lse_a, out_b, lse_b.as_strided(lse_b.shape, (lse_b.shape[1], 1)))


@oracle.kernel("rms_norm", device="cpu")
def norm_with_a_fixed_eps(x, weight, eps):
    return unit_rms(x, 1e-6).to(x.dtype) * weight


@oracle.kernel("rms_norm", device="cpu")
def norm_of_undeclared_gemma(x, weight):
    return (unit_rms(x, 1e-6) * (1 + weight.float())).to(x.dtype)


@oracle.kernel("rms_norm", device="cpu")
def norm_of_8192_lanes(x, weight, eps):
    squares = x[:, :8192].float().square().sum(-1, keepdim=True)
    return (x * (squares / x.shape[1] + eps).rsqrt()).to(x.dtype) * weight


@oracle.kernel("rope", device="cpu")
def rope_in_one_style(q, k, positions, cos_sin, interleaved):
    right.rope_in_float32(q, k, positions, cos_sin, False)


@oracle.kernel("rope", device="cpu")
def rope_at_short_positions(q, k, positions, cos_sin):
    right.rope_in_float32(q, k, positions % 2**15, cos_sin, False)


@oracle.kernel("rope", device="cpu")
def rope_of_one_run(q, k, positions, cos_sin):
    run = (positions[:1] + torch.arange(len(q), device=q.device)).clamp(max=len(cos_sin) - 1)
    right.rope_in_float32(q, k, run, cos_sin, False)


@oracle.kernel("rope_write", device="cpu")
def write_before_rope(q, k, value, k_cache, v_cache, slots, positions, cos_sin):
    store(k, k_cache, slots)
    store(value, v_cache, slots)
    right.rope_in_float32(q, k, positions, cos_sin, False)


@oracle.kernel("rope_write", device="cpu")
def rope_write_that_skips_padding(q, k, value, k_cache, v_cache, slots, positions, cos_sin):
    for x in (q, k):
        x[slots >= 0] = turned(x, positions, cos_sin).to(x.dtype)[slots >= 0]
    store(k, k_cache, slots)
    store(value, v_cache, slots)


@oracle.kernel("copy_pages", device="cpu", assumes=["small_pool"])
def copy_backwards(source, target, pairs):
    source[pairs[:, 0]] = target[pairs[:, 1]]


@oracle.kernel("copy_pages", device="cpu")
def copy_by_a_dict(source, target, pairs):
    for i, j in dict(pairs.tolist()).items():
        target[j] = source[i]


@oracle.kernel("copy_pages", device="cpu")
def copy_with_short_offsets(source, target, pairs):
    pages = 2**31 // math.prod(source.shape[1:]) + 1
    target[pairs[:, 1]] = source[pairs[:, 0] % pages]


@oracle.kernel("cp_split", device="cpu")
def split_in_undeclared_zigzag(x, rank, ranks):
    blocks = x.tensor_split(2 * ranks)
    return torch.cat([blocks[rank], blocks[-1 - rank]])


@oracle.kernel("cp_split", device="cpu")
def split_without_the_remainder(x, rank, ranks):
    return x[rank::ranks][: max(len(x) // ranks, 1)]


@oracle.kernel("cp_gather", device="cpu")
def gather_in_rank_order(shards):
    return torch.cat(shards)


@oracle.kernel("cp_query_lens", device="cpu")
def query_lens_that_restart(query_lens, rank, ranks):
    return held((query_lens.long() + ranks - 1 - rank) // ranks)


@oracle.kernel("cp_query_lens", device="cpu")
def query_lens_of_one_block(query_lens, rank, ranks):
    return held(torch.cat([dealt(block, rank, ranks) for block in query_lens.split(256)]))


@oracle.kernel("tpu_page_size", device="cpu")
def page_size_from_8192(max_model_len):
    return 16 if max_model_len >= 8192 else right.page_size(max_model_len)


@oracle.kernel("tpu_min_page_size", device="cpu")
def min_page_size_of_the_whole_table(max_model_len, max_seqs):
    return right.power_of_2(math.ceil(max_model_len * max_seqs / 131072))


@oracle.kernel("tpu_max_seqs", device="cpu")
def max_seqs_of_whole_pages(max_model_len, page_size):
    return 131072 // max(max_model_len // page_size, 1)


@oracle.kernel("tpu_page_bytes", device="cpu")
def page_bytes_without_packing(page_size, kv_heads, head_size, bits):
    return page_size * 2 * kv_heads * math.ceil(head_size / 128) * 128 * bits // 8
