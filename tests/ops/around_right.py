"""Right kernels for the ops around attention, which compute and round in different ways."""

import math

import torch

import oracle

FLOATS = ["bfloat16", "float16", "float32"]
CACHES = ["auto", "float8_e4m3fn", "float8_e5m2", "int8"]


def cleared(out, lse):
    return torch.where(lse[..., None] == -math.inf, 0, out)


def merged(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a, lse_b)
    a, b = ((each - lse).exp().nan_to_num(0)[..., None] for each in (lse_a, lse_b))
    return (a * cleared(out_a, lse_a) + b * cleared(out_b, lse_b)).to(out_a.dtype), lse


@oracle.kernel("merge_states", dtypes=FLOATS)
def merge(out_a, lse_a, out_b, lse_b):
    return merged(out_a, lse_a, out_b, lse_b)


@oracle.kernel("merge_states", dtypes=FLOATS, lse_base=2)
def merge_in_base_2(out_a, lse_a, out_b, lse_b, out, lse):
    natural = merged(out_a, lse_a * math.log(2), out_b, lse_b * math.log(2))
    out[:], lse[:] = natural[0], natural[1] * math.log2(math.e)


@oracle.kernel("merge_states", dtypes=FLOATS)
def merge_by_sigmoid(out_a, lse_a, out_b, lse_b):
    share = torch.sigmoid(lse_a - lse_b).nan_to_num(0)[..., None].to(out_a.dtype)
    return share * cleared(out_a, lse_a) + (1 - share) * cleared(out_b, lse_b)


@oracle.kernel("merge_states", dtypes=FLOATS, assumes=["no_empty_sequences"])
def merge_as_a_ring_does(out_a, lse_a, out_b, lse_b):
    out = out_a.float() - torch.sigmoid(lse_b - lse_a)[..., None] * (out_a.float() - out_b)
    return out.to(out_a.dtype), lse_a - torch.nn.functional.logsigmoid(lse_a - lse_b)


def unit_rms(x, eps):
    return x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


@oracle.kernel("rms_norm", dtypes=FLOATS)
def norm_cast_before(x, weight, eps):
    return unit_rms(x, eps).to(x.dtype) * weight


@oracle.kernel("rms_norm", dtypes=FLOATS, eps=1e-5, weight_offset=1)
def norm_of_gemma(x, weight, out):
    out[:] = unit_rms(x, 1e-5) * (1 + weight.float())


def turned(x, positions, cos_sin, interleaved=False, dtype=torch.float32):
    half = cos_sin.shape[1] // 2
    cos, sin = cos_sin[positions, None].to(dtype).split(half, -1)
    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    a, b, y = x[..., first].to(dtype), x[..., second].to(dtype), x.to(dtype, copy=True)
    y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
    return y


@oracle.kernel("rope", dtypes=FLOATS, numerics={"operands": "float32"})
def rope_in_float32(q, k, positions, cos_sin, interleaved):
    for x in (q, k):
        x[:] = turned(x, positions, cos_sin, interleaved)


@oracle.kernel("rope", dtypes=FLOATS)
def rope_in_the_dtype(q, k, positions, cos_sin, interleaved):
    return [turned(x, positions, cos_sin, interleaved, x.dtype) for x in (q, k)]


def store(x, cache, slots, scale=1.0):
    if cache.itemsize == 1:
        info = torch.finfo if cache.is_floating_point() else torch.iinfo
        x = (x.float() / scale).clamp(info(cache.dtype).min, info(cache.dtype).max)
        x = x if cache.is_floating_point() else x.round()
    real, page = slots >= 0, cache.shape[1]
    raw = torch.int8 if cache.itemsize == 1 else cache.dtype
    rows = x[real].to(cache.dtype).view(raw)
    cache.view(raw)[slots[real] // page, slots[real] % page] = rows


@oracle.kernel("rope_write", dtypes=FLOATS, cache_dtypes=CACHES)
def rope_write(
    q, k, value, k_cache, v_cache, slots, positions, cos_sin, interleaved, k_scale, v_scale
):
    """It quantises k before rounding it to the dtype."""
    key = turned(k, positions, cos_sin, interleaved)
    q[:], k[:] = turned(q, positions, cos_sin, interleaved), key
    store(key, k_cache, slots, k_scale)
    store(value, v_cache, slots, v_scale)


@oracle.kernel("rope_write", layout="hnd")
def rope_write_by_table(
    q, k, value, k_cache, v_cache, block_table, batch_indices, positions, cos_sin, page_size
):
    q[:], k[:] = (turned(x, positions, cos_sin, dtype=x.dtype) for x in (q, k))
    slots = block_table[batch_indices, positions // page_size].long() * page_size
    for x, cache in ((k, k_cache), (value, v_cache)):
        store(x, cache.transpose(1, 2), slots + positions % page_size)


def raw(cache):
    return cache.view(torch.int8) if cache.itemsize == 1 else cache


@oracle.kernel("copy_pages", dtypes=FLOATS, cache_dtypes=CACHES, layout="x_packed")
def copy(source, target, pairs):
    raw(target)[pairs[:, 1]] = raw(source)[pairs[:, 0]]


@oracle.kernel("copy_pages", layout="nhd_stacked")
def copy_stacked(source, target, pairs):
    target[:, pairs[:, 1]] = source[:, pairs[:, 0]]
    return target


@oracle.kernel("cp_split", dtypes=FLOATS)
def split(x, rank, ranks):
    return x[rank::ranks]


@oracle.kernel("cp_split", cp_mode="zigzag", assumes=["even_shards"])
def split_evenly_in_zigzag(x, rank, ranks):
    size = len(x) // (2 * ranks)
    return torch.cat([x[i * size : (i + 1) * size] for i in (rank, 2 * ranks - 1 - rank)])


@oracle.kernel("cp_gather")
def gather(shards, out):
    for rank, shard in enumerate(shards):
        out[rank :: len(shards)] = shard


@oracle.kernel("cp_gather", cp_mode="zigzag")
def gather_zigzag(shards):
    size, longer = divmod(sum(map(len, shards)), 2 * len(shards))
    cuts = [size + (rank < longer) for rank in range(len(shards))]
    pieces = [shard.tensor_split([cut]) for shard, cut in zip(shards, cuts, strict=True)]
    return torch.cat([first for first, _ in pieces] + [last for _, last in reversed(pieces)])


def dealt(query_lens, rank, ranks):
    starts = query_lens.cumsum(0) - query_lens
    return (query_lens + ranks - 1 - (rank - starts) % ranks) // ranks


def held(counts):
    return counts[counts > 0], counts.nonzero()[:, 0]


@oracle.kernel("cp_query_lens")
def query_lens_in_int64(query_lens, rank, ranks):
    return held(dealt(query_lens, rank, ranks))


@oracle.kernel("cp_query_lens")
def query_lens_in_int32(query_lens, rank, ranks):
    return [each.int() for each in held(dealt(query_lens, rank, ranks))]


def power_of_2(n):
    return 2 ** math.ceil(math.log2(n))


@oracle.kernel("tpu_page_size")
def page_size(max_model_len):
    return 16 if max_model_len > 8192 else sorted([16, power_of_2(max_model_len) // 16, 256])[1]


@oracle.kernel("tpu_min_page_size")
def min_page_size(max_model_len, max_seqs):
    return power_of_2(math.ceil(max_model_len / (131072 // max_seqs)))


@oracle.kernel("tpu_max_seqs", page_sizes=[16, 48])
def max_seqs(max_model_len, page_size):
    return 131072 // math.ceil(max_model_len / page_size)


@oracle.kernel("tpu_page_bytes")
def page_bytes(page_size, kv_heads, head_size, bits):
    return page_size * math.ceil(2 * kv_heads * bits / 32) * 4 * math.ceil(head_size / 128) * 128
