# mypy: ignore-errors
"""The zoo's Triton kernels. All their tensors are dense."""

import triton
import triton.language as tl


@triton.jit
def add_squares(sums, x, width, PART: tl.constexpr):
    row, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    values = tl.load(x + row * width + lane, lane < width, other=0.0)
    tl.atomic_add(sums + row, tl.sum(values * values))


@triton.jit
def scale(out, sums, x, weight, width, eps, PART: tl.constexpr):
    row, lane = tl.program_id(0).to(tl.int64), tl.program_id(1) * PART + tl.arange(0, PART)
    gains = tl.load(weight + lane, lane < width)
    normed = tl.load(x + row * width + lane, lane < width) * tl.rsqrt(
        tl.load(sums + row) / width + eps
    )
    tl.store(out + row * width + lane, normed * gains, lane < width)


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=1) for block in (64, 128, 256)],
    key=["size"],
    restore_value=["x"],
)
@triton.jit
def norm_in_place(x, weight, size, eps, BLOCK: tl.constexpr):
    lane = tl.arange(0, BLOCK)
    head = x + tl.program_id(0).to(tl.int64) * size + lane
    values = tl.load(head, lane < size, other=0.0)
    normed = values * tl.rsqrt(tl.sum(values * values) / size + eps)
    tl.store(head, normed * tl.load(weight + lane, lane < size), lane < size)


@triton.jit
def decode(
    out, q, k_cache, v_cache, block_table, seq_lens, table_width, softmax_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, HEAD: tl.constexpr,
):  # fmt: skip
    seq, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member, row, lane = tl.arange(0, 16)[:, None], tl.arange(0, PAGE), tl.arange(0, HEAD)[None, :]
    own = ((seq * KV_HEADS + kv_head) * GROUP + member) * HEAD + lane
    query, seq_len = tl.load(q + own, member < GROUP, other=0.0), tl.load(seq_lens + seq)
    peak = tl.full([16, 1], float("-inf"), tl.float32)
    mass, total = tl.zeros([16, 1], tl.float32), tl.zeros([16, HEAD], tl.float32)
    for index in range(tl.cdiv(seq_len, PAGE)):
        page = tl.load(block_table + seq * table_width + index).to(tl.int64)
        slots = ((page * PAGE + row[:, None]) * KV_HEADS + kv_head) * HEAD + lane
        used = index * PAGE + row < seq_len
        k = tl.load(k_cache + slots, used[:, None], other=0.0)
        v = tl.load(v_cache + slots, used[:, None], other=0.0)
        logits = tl.dot(query, tl.trans(k), input_precision="ieee") * softmax_scale
        logits = tl.where(used[None, :], logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        weights, decay = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1, keep_dims=True)
        total = total * decay + tl.dot(weights, v, input_precision="ieee")
    tl.store(out + own, tl.where(mass > 0, total / mass, 0.0), member < GROUP)
