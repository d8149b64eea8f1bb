"""A second statement of the maths, one element at a time, sharing no code with the references."""

import functools
import math

import ml_dtypes
import numpy as np
from scipy.special import logsumexp, softmax


def attend_one(q, keys, values, position, *, scale, slope=0.0, sink=-math.inf, **mask_and_cap):
    """(out, lse) of one head of one query. `keys` and `values` map positions to vectors."""
    window, softcap = mask_and_cap.get("window"), mask_and_cap.get("softcap")
    logits, seen = [], []
    for j, key in keys.items():
        if j > position and mask_and_cap.get("causal", True):
            continue
        if window is not None and position - j >= window:
            continue
        z = scale * math.fsum(a * b for a, b in zip(q, key, strict=True))
        if softcap is not None:
            z = softcap * math.tanh(z / softcap)
        logits.append(z + slope * (j - position))
        seen.append(values[j])
    if not logits:
        return 0.0, sink
    return softmax([*logits, sink])[:-1] @ np.array(seen), logsumexp([*logits, sink])


def paged_attention(q, k_cache, v_cache, block_table, seq_lens, query_start, **options):
    """Takes NumPy arrays of real values, and the options of the reference."""
    tokens, q_heads, head_size = q.shape
    _, page_size, kv_heads, value_size = v_cache.shape
    out, lse = np.zeros((tokens, q_heads, value_size)), np.full((tokens, q_heads), -math.inf)
    slopes = options.pop("alibi_slopes", [0.0] * q_heads)
    sinks = options.pop("sinks", [-math.inf] * q_heads)
    mapping = options.pop("kv_head_mapping", [h * kv_heads // q_heads for h in range(q_heads)])
    topk = options.pop("topk_indices", None)
    options.setdefault("scale", 1 / math.sqrt(head_size))
    for s, seq_len in enumerate(seq_lens):
        for t in range(query_start[s], query_start[s + 1]):
            chosen = [j for j in range(seq_len) if topk is None or j in topk[t]]
            where = {j: (block_table[s][j // page_size], j % page_size) for j in chosen}
            for h in range(q_heads):
                out[t, h], lse[t, h] = attend_one(
                    q[t, h],
                    {j: k_cache[page, row, mapping[h]] for j, (page, row) in where.items()},
                    {j: v_cache[page, row, mapping[h]] for j, (page, row) in where.items()},
                    seq_len - (query_start[s + 1] - t),
                    slope=float(slopes[h]),
                    sink=float(sinks[h]),
                    **options,
                )
    return out, lse


@functools.cache
def fp8_codes(dtype):
    """(value, code) of every finite code."""
    values = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype)).astype(float)
    return [(value, code) for code, value in enumerate(values.tolist()) if math.isfinite(value)]


def quantise(x, dtype, scale):
    """The stored value of one finite number, found by search among all that can be stored."""
    y = float(np.float32(x) / np.float32(scale))
    if dtype == "int8":
        return min(range(-128, 128), key=lambda code: (abs(code - y), -abs(code)))
    return min(fp8_codes(dtype), key=lambda each: (abs(each[0] - y), each[1] % 2))[0]


def cache_write(rows, cache, slots, store=lambda x: x):
    written = cache.copy()
    page_size = cache.shape[1]
    for t, h, d in np.ndindex(rows.shape):
        if slots[t] >= 0:
            written[slots[t] // page_size, slots[t] % page_size, h, d] = store(rows[t, h, d])
    return written


def rms_norm(x, weight, eps):
    out = np.empty(x.shape)
    for row in np.ndindex(x.shape[:-1]):
        rms = math.sqrt(math.fsum(lane**2 for lane in x[row]) / len(weight) + eps)
        out[row] = [lane / rms * w for lane, w in zip(x[row], weight, strict=True)]
    return out


def element(layout, tensors, shape, kv, b, o, h, d):
    """Lane d of head h at offset o of page b: of K if `kv` is 0, of V if it is 1."""
    x, packing, own = 16 // shape.itemsize, 4 // shape.itemsize, tensors[kv % len(tensors)]
    index = {
        "nhd": (b, o, h, d),
        "hnd": (b, h, o, d),
        "x_packed": (b, h, d, o) if kv else (b, h, d // x, o, d % x),
        "flat": (b * shape.page_size + o, h, d),
        "openvino_gpu": (b, h, o, d) if kv else (b, h, d, o),
        "head_major": (h, b, o, d),
        "tpu": (b, o, 2 * h + kv, d),
        "tpu_packed": (b, o, *divmod(2 * h + kv, packing), d),
        "hnd_fused": (b, h, o, kv * shape.head_size + d),
        "nhd_fused": (b, o, h, kv * shape.head_size + d),
        "nhd_stacked": (kv, b, o, h, d),
        "hnd_stacked": (kv, b, h, o, d),
        "nhd_paired": (b, kv, o, h, d),
        "hnd_paired": (b, kv, h, o, d),
    }
    return own[index[layout]]
