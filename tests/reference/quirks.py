"""The right answer wherever upstream's recorded one is wrong, worked out without the references.

Each function takes the recorded result (None if upstream raised) and the case's arguments.
"""

import math
from itertools import accumulate

import numpy as np
import torch

from tests.reference import scalar

REFUSED = object()
STORAGE_BITS = {
    **dict.fromkeys(["bits8", "bits1x8", "bits2x4", "bits4x2", "quint4x2", "quint2x4"], 8),
    "bits16": 16,
}


def no_empty_overlaps(recorded, **_):
    return [[[s, start, stop] for s, start, stop in chunk if start < stop] for chunk in recorded]


def answers_for_any_length(_, seq_len, cp_size, use_nsa, enabled, mode, forward_mode):
    assert mode == "round-robin-split"
    return use_nsa and enabled and forward_mode in ("EXTEND", "MIXED") and seq_len >= cp_size > 1


def zigzag_of_any_shape(_, x, mode, cp_size, cp_rank):
    blocks = np.array_split(x.numpy(), 2 * cp_size)
    return torch.tensor(np.concatenate([blocks[cp_rank], blocks[2 * cp_size - 1 - cp_rank]]))


def empty_states_stay_empty(recorded, **_):
    return {
        "out": recorded["out"].nan_to_num(0),
        "lse": recorded["lse"].nan_to_num(-math.inf),
    }


def pads_to_its_own_shard(_, cache_seqlens, extend_seq_lens, cp_size, **args):
    return cache_seqlens + [0] * (math.ceil(sum(extend_seq_lens) / cp_size) - len(cache_seqlens))


def empty_requests_have_no_slice(_, num_computed, num_scheduled, block_table, block_size):
    slices = []
    for first, count, pages in zip(num_computed, num_scheduled, block_table, strict=True):
        for j in range(first, first + count):
            if j == first or j % block_size == 0:
                row = sum(length for _, _, length in slices)
                slices.append([pages[j // block_size] * block_size + j % block_size, row, 0])
            slices[-1][2] += 1
    return slices


def rounds_to_int8(_, key, value, kv_cache, slices, num_slices, k_scale, v_scale, **args):
    written = kv_cache.clone()
    for slot, row, length in slices.T[:num_slices].tolist():
        for i, h, d in np.ndindex(length, *key.shape[1:]):
            for kv, (x, scale) in enumerate([(key, k_scale), (value, v_scale)]):
                code = scalar.quantise(x[row + i, h, d].item(), "int8", scale)
                written.flatten(0, 1)[slot + i, 2 * h + kv, d] = code
    return written


def unquantised_ignores_scales(recorded, query, head_size, **args):
    cache = recorded["kv_cache_first_lanes"].double().numpy()
    out, _ = scalar.paged_attention(
        query.double().numpy().reshape(len(query), -1, head_size),
        cache[:, :, 0::2],
        cache[:, :, 1::2],
        *(args[name].tolist() for name in ("block_tables", "context_lens", "query_start_loc")),
        scale=args["scale"],
        window=args["sliding_window"],
        softcap=args["soft_cap"],
    )
    return recorded | {"output": torch.tensor(out).flatten(1)}


def window_and_alibi_always_apply(_, query, past_lens, subsequence_begins, **args):
    past, new = list(accumulate(past_lens, initial=0)), subsequence_begins
    seq_lens = np.add(past_lens, np.diff(new))
    table = [
        [*range(past[s], past[s + 1]), *range(past[-1] + new[s], past[-1] + new[s + 1])]
        for s in range(len(past_lens))
    ]
    q = query.double().numpy().reshape(len(query), -1, 16)
    k, v = (
        torch.cat([args[f"past_{name}"].flatten(1), args[name]]).unflatten(1, (1, -1, 16)).double()
        for name in ("key", "value")
    )
    options = {"alibi_slopes": args["alibi_slopes"]} if args["alibi_slopes"] else {}
    options |= {"scale": args["scale"], "window": args["sliding_window"]}
    out, _ = scalar.paged_attention(q, k.numpy(), v.numpy(), table, seq_lens, new, **options)
    return torch.tensor(out).flatten(1)


RIGHT_ANSWERS = {
    "calculate_cp_seq_idx": no_empty_overlaps,
    "can_cp_split": answers_for_any_length,
    "compute_cu_seqlens_from_grid": lambda _, **args: REFUSED,
    "cp_round_robin_split_data": lambda _, x, cp_size, cp_rank: x[cp_rank::cp_size],
    "cp_split_data": zigzag_of_any_shape,
    "cp_split_position": lambda _, x, mode, cp_size, cp_rank: x[..., cp_rank::cp_size],
    "dtype_bits": lambda _, dtype: STORAGE_BITS[dtype],
    "get_dtype_packing": lambda _, dtype: 32 // STORAGE_BITS[dtype],
    "merge_attn_states": empty_states_stay_empty,
    "openvino_paged_attention": window_and_alibi_always_apply,
    "pad_nsa_cache_seqlens": pads_to_its_own_shard,
    "tpu_forward": unquantised_ignores_scales,
    "tpu_get_min_page_size": lambda _, **args: REFUSED,
    "tpu_slot_slices": empty_requests_have_no_slice,
    "tpu_write_to_kv_cache": rounds_to_int8,
}
