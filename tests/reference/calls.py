"""One valid call of each reference that takes tensors, with every argument by name."""

import torch

from oracle import reference as ref
from properties.reference.drawing import int32, normal


def valid_calls():
    """Two sequences of 5 and 2 keys, 3 queries, 4 heads on 2, 8 lanes, 5 pages of 3."""
    rng = torch.Generator()

    def floats(*shape):
        return normal(rng, *shape).float()

    q, key, value = floats(3, 4, 8), floats(3, 2, 8), floats(3, 2, 8)
    k_cache, v_cache = floats(5, 3, 2, 8), floats(5, 3, 2, 8)
    table, seq_lens, query_start = int32([[4, 1], [2, 0]]), int32([5, 2]), int32([0, 2, 3])
    slots, lse, weight = torch.tensor([3, 4, -1]), floats(3, 2), floats(8)

    new, flat = {"key": key, "value": value}, {"key": key.flatten(1), "value": value.flatten(1)}
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    x_packed = dict(zip(caches, ref.to_layout("x_packed", k_cache, v_cache), strict=True))
    hnd = dict(zip(caches, ref.to_layout("hnd", k_cache, v_cache), strict=True))
    lens = {"block_table": table, "seq_lens": seq_lens}
    batch = lens | {"query_start": query_start}
    by_head = {"alibi_slopes": floats(4), "kv_head_mapping": int32([1, 0, 0, 1])}
    turn = {"positions": int32([0, 6, 2]), "cos_sin": ref.rope_table(7, 4)}
    norm = {"q": q, "k": key, "q_weight": weight, "k_weight": -weight, "eps": 1e-6}
    delta = {"q": key, "k": -key, "v": value, "beta": lse.sigmoid(), "log_decay": -lse.abs()}
    tpu = {"kv_cache": ref.to_layout("tpu", k_cache, v_cache)[0]}
    tpu_batch = {"batch": ref.TpuBatch(**batch, num_seqs=2)}
    slices = {"slices": ref.tpu_slices(**tpu_batch, page_size=3)}
    metadata = {"metadata": ref.to_openvino_metadata(**batch, page_size=3)}
    decode = {"q": q[:2], **caches, **lens, "partition_size": 3}
    ranks = {"rank": 1, "ranks": 2}
    cp_batch = ref.CpBatch(2, "round_robin", "EXTEND", [9])

    return {
        "attention": {"q": q, "k": key, "v": value, "sinks": floats(4), **by_head},
        "cache_write": {**new, **caches, "slots": slots},
        "copy_layer_pages": {"layers": [(k_cache, v_cache)], "pairs": [(0, 1)]},
        "copy_pages": {"source": k_cache, "target": v_cache[:4], "pairs": int32([[4, 1]])},
        "cp_gather": {"shards": [q[:2], q[2:]]},
        "cp_pad_lens": {
            "lens": table,
            "batch": cp_batch,
            "dp_tokens": [2, 8],
            "dp_rank": 1,
            "any_extends": True,
        },
        "cp_query_lens": {"query_lens": seq_lens, **ranks},
        "cp_split": {"x": q[:2], **ranks},
        "decode_partitions": decode | by_head,
        "dequantise": {"stored": key.double(), "scale": 1.0},
        "from_csr_table": {"indptr": query_start, "indices": int32([4, 1, 2])},
        "from_layout": {
            "layout": "nhd",
            "tensors": [k_cache, v_cache],
            "shape": ref.CacheShape(5, 3, 2, 8, 4),
        },
        "from_mla_fp8": {"rows": ref.to_mla_fp8(floats(2, 576))},
        "from_openvino_metadata": metadata,
        "from_openvino_u8": {"rows": ref.to_openvino_u8(key)},
        "inverse_permutation": {"permutation": int32([2, 0, 1])},
        "indexer_logits": {
            "q": q,
            "weights": floats(3, 4),
            "k_cache": k_cache[:, :, 0],
            "k_scale_cache": floats(5, 3),
            **batch,
        },
        "key_slots": {"block_table": table, "kv_indptr": query_start, "page_size": 3},
        "slot_mapping": {
            "block_table": table,
            "query_start": query_start,
            "positions": int32([3, 4, 1, 9]),
            "page_size": 3,
        },
        "top_k": {"scores": lse.T, "lengths": int32([1, 2]), "k": 2, "row_starts": int32([2, 0])},
        "layer_norm": {"x": q, "weight": weight, "bias": weight, "eps": 0},
        "merge_many": {"outs": k_cache, "lses": floats(5, 3, 2)},
        "merge_states": {"out_a": key, "lse_a": lse, "out_b": value, "lse_b": -lse},
        "mla_attention": {"q": q, "kv_cache": k_cache[:, :, 0], **batch, "value_size": 8},
        "new_token_slots": batch | {"page_size": 3, "tokens": 3},
        "openvino_attention": {"q": q.flatten(1), **flat, **hnd, **metadata},
        "paged_attention": {"q": q, **caches, **batch},
        "norm_rope": norm | turn,
        "delta_gates": {"a_log": lse[0], "dt_bias": lse[1], "raw_decay": lse, "raw_beta": -lse},
        "delta_rule": delta | {"state": floats(2, 8, 8)},
        "over_pool": {"scan": ref.delta_rule, "rows": delta, "state": floats(4, 2, 8, 8)}
        | {"state_slots": int32([3, 1]), "query_start": query_start},
        "qk_norm": norm,
        "quantise": {"x": key, "dtype": torch.float8_e4m3fn, "scale": 0.3},
        "quantise_per_token": {"x": key, "dtype": torch.int8},
        "read_sequence": {"cache": k_cache, "pages": table[0], "seq_len": 5},
        "reduce_partitions": {
            "partitions": ref.decode_partitions(**decode),
            "seq_lens": seq_lens,
            "partition_size": 3,
        },
        "rms_norm": {"x": q, "weight": weight, "eps": 0},
        "rope": {"x": q.double(), **turn},
        "rope_write": {"q": q, "k": key, "value": value, **caches, "slots": slots, **turn},
        "rounded_qk_norm": norm | {"variant": "gemma"},
        "rounded_rms_norm": {"x": q, "weight": weight, "eps": 0, "variant": "cast_before"},
        "running_sum": {"lens": seq_lens},
        "slots_of": {"pages": table[0], "start": 1, "stop": 6, "page_size": 3},
        "sparse_attention": {"q": q, **caches, **batch, "topk_indices": int32([[0, -1]] * 3)},
        "tgi_cache_write": {**new, **x_packed, "slots": slots},
        "tgi_decode": {"q": q[:2], **x_packed, **lens},
        "tgi_flash_decoding_starts": {"seq_lens": seq_lens},
        "to_csr_table": lens | {"page_size": 3},
        "to_layout": {"layout": "nhd", "k": k_cache, "v": v_cache},
        "to_mla_fp8": {"x": floats(2, 576)},
        "to_openvino_metadata": batch | {"page_size": 3},
        "to_openvino_u8": {"x": key},
        "topk_lens": {"lens": seq_lens, "k": 0},
        "topk_slots": {"slot_table": table, "topk_indices": int32([[1, -1, 0]] * 2)},
        "tpu_attention_layer": {"q": q.flatten(1), **flat, **tpu, **tpu_batch, **slices}
        | {"head_size": 8},
        "tpu_cache_update": {"new_kv": floats(3, 4, 128), **tpu, **slices},
        "tpu_cache_write": new | tpu | slices,
        "tpu_ragged_attention": {"q": q, **tpu, **tpu_batch},
        "tpu_slices": tpu_batch | {"page_size": 3},
        "unpaged_attention": {"q": q[:2], "k": key, "v": value, "key_start": query_start},
        "vision_cu_seqlens": {"grid": int32([[2, 3, 4]])},
        "write_attention": {"q": q, **new, **caches, **batch},
        "write_rows": {"rows": key, "cache": k_cache, "slots": slots},
    }


CALLS = valid_calls()
