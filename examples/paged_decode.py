"""A short, correct decode kernel over a paged cache, and its adapter.

Check it with: oracle check --target examples/paged_decode.py
"""

import torch
import triton
import triton.language as tl

import oracle


@triton.jit
def decode_kernel(
    out, q, k_cache, v_cache, block_table, seq_lens, scale,
    out_strides, q_strides, k_strides, v_strides, table_stride,
    GROUP: tl.constexpr, ROWS: tl.constexpr, PAGE: tl.constexpr, HEAD: tl.constexpr,
):  # fmt: skip
    """One program serves the query heads of one sequence that share one KV head."""
    seq, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    member, row = tl.arange(0, ROWS)[:, None], tl.arange(0, PAGE)
    head, lane = kv_head * GROUP + member, tl.arange(0, HEAD)[None, :]
    query = tl.load(q + seq * q_strides[0] + head * q_strides[1] + lane, member < GROUP, other=0.0)
    k_rows = k_cache + row[:, None].to(tl.int64) * k_strides[1] + kv_head * k_strides[2] + lane
    v_rows = v_cache + row[:, None].to(tl.int64) * v_strides[1] + kv_head * v_strides[2] + lane

    seq_len = tl.load(seq_lens + seq)
    pages = tl.cdiv(seq_len, PAGE)
    last_page_len = seq_len - (pages - 1) * PAGE

    peak = tl.full([ROWS, 1], float("-inf"), tl.float32)
    mass = tl.zeros([ROWS, 1], tl.float32)
    total = tl.zeros([ROWS, HEAD], tl.float32)
    for index in range(pages):
        page = tl.load(block_table + seq * table_stride + index).to(tl.int64)
        used = (index < pages - 1) | (row < last_page_len)
        k = tl.load(k_rows + page * k_strides[0], used[:, None], other=0.0)
        v = tl.load(v_rows + page * v_strides[0], used[:, None], other=0.0)
        logits = tl.where(used[None, :], tl.dot(query, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        weights, decay = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1, keep_dims=True)
        total = total * decay + tl.dot(weights.to(v.dtype), v)
    out_rows = out + seq * out_strides[0] + head * out_strides[1] + lane
    tl.store(out_rows, total / mass, member < GROUP)


def paged_decode(q, k_cache, v_cache, block_table, seq_lens, scale):
    (seqs, q_heads, head_size), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    group, out = q_heads // kv_heads, torch.empty_like(q)
    decode_kernel[seqs, kv_heads](
        out, q, k_cache, v_cache, block_table, seq_lens, scale,
        out.stride(), q.stride(), k_cache.stride(), v_cache.stride(), block_table.stride(0),
        GROUP=group, ROWS=max(16, triton.next_power_of_2(group)), PAGE=page_size, HEAD=head_size,
    )  # fmt: skip
    return out


@oracle.kernel("paged_attention", head_sizes=[64, 128], page_sizes=[16, 32])
def attend(q, k_cache, v_cache, block_table, seq_lens, scale):
    return paged_decode(q, k_cache, v_cache, block_table, seq_lens, scale)
