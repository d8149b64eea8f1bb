"""Each file of golden vectors as a call of our references, in upstream's names and shapes."""

from functools import partial

import torch

from oracle import reference as ref

MODES = {"round-robin-split": "round_robin", "in-seq-split": "zigzag"}
OPENVINO_DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "u8": torch.uint8,
}
ints = partial(torch.tensor, dtype=torch.int64)


def bits(dtype):
    return ref.dtype_bits(getattr(torch, dtype))


def padded_table(page_lists):
    return ref.from_csr_table(
        ref.running_sum(ints([len(pages) for pages in page_lists])),
        ints([page for pages in page_lists for page in pages]),
    )


def cache_shape(layout, num_blocks, block_size, num_kv_heads, head_size):
    shape = ref.CacheShape(num_blocks, block_size, num_kv_heads, head_size, itemsize=2)
    return ref.cache_shapes(layout, shape)[0]


def write(writer, key, value, key_cache, value_cache, slot_mapping):
    k, v = writer(key, value, key_cache, value_cache, slot_mapping)
    return {"key_cache": k, "value_cache": v}


def nhd_attention(query, key_cache, value_cache, query_lens, kv_lens, block_tables, **options):
    options["window"] = options.pop("sliding_window")
    options["softcap"] = options.pop("soft_cap") or None
    batch = block_tables, ints(kv_lens), ref.running_sum(ints(query_lens))
    return ref.paged_attention(query, key_cache, value_cache, *batch, **options).out


def x_packed_decode(query, key_cache, value_cache, block_tables, seq_lens, **options):
    return ref.tgi_decode(query, key_cache, value_cache, block_tables, seq_lens, **options).out


def merge(out_a, lse_a, out_b, lse_b):
    out, lse = ref.merge_states(out_a, lse_a.T, out_b, lse_b.T)
    return {"out": out, "lse": lse.T}


def qk_norm(q, k, q_weight, k_weight, q_eps, k_eps, head_dim, variant):
    assert len(q_weight) == len(k_weight) == head_dim
    q, k = ref.rounded_qk_norm(q, k, q_weight, k_weight, eps=q_eps, k_eps=k_eps, variant=variant)
    return {"q": q, "k": k}


def rope(positions, q, k, head_size, rotary_dim, base, is_neox):
    rows = max(positions, default=0) + 1
    table = ref.rope_table(rows, rotary_dim, base=base, precision=torch.float32)
    turn = partial(ref.rope, positions=ints(positions), cos_sin=table, interleaved=not is_neox)
    return {
        name: turn(x.unflatten(1, (-1, head_size))).flatten(1) for name, x in (("q", q), ("k", k))
    }


def tpu_slices(num_computed, num_scheduled, block_table, block_size):
    lens = ints(num_computed) + ints(num_scheduled)
    batch = ref.TpuBatch(ints(block_table), lens, ref.running_sum(ints(num_scheduled)), len(lens))
    slices, count = ref.tpu_slices(batch, block_size)
    return slices.T[:count]


def tpu_update(new_kv, slices, kv_cache, num_slices, page_size, num_slices_per_block):
    pages = kv_cache.unflatten(0, (-1, page_size))
    return ref.tpu_cache_update(new_kv, pages, ref.TpuSlices(slices, num_slices)).flatten(0, 1)


def tpu_write(key, value, kv_cache, slices, num_slices, quantized_dtype, k_scale, v_scale):
    scales = (k_scale, v_scale) if quantized_dtype else None
    slices = ref.TpuSlices(slices, num_slices)
    return ref.tpu_cache_write(key, value, kv_cache, slices, scales=scales)


def tpu_ragged(queries, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs, **args):
    attended = ref.tpu_ragged_attention(
        queries,
        kv_pages,
        ref.TpuBatch(page_indices, kv_lens, cu_q_lens, int(num_seqs)),
        scales=tuple(1.0 if args[name] is None else args[name] for name in ("k_scale", "v_scale")),
        scale=args["sm_scale"],
        window=args["sliding_window"],
        softcap=args["soft_cap"],
    )
    return attended.out[: cu_q_lens[int(num_seqs)]]


def tpu_forward(query, key, value, head_size, slices, context_lens, **args):
    quantised = ref.tpu_cache_dtype(args["kv_cache_dtype"])
    out, cache = ref.tpu_attention_layer(
        query,
        key,
        value,
        torch.zeros(args["kv_cache_shape"], dtype=quantised or query.dtype),
        ref.TpuBatch(
            args["block_tables"], context_lens, args["query_start_loc"], len(context_lens)
        ),
        ref.TpuSlices(slices, slices.shape[1]),
        head_size=head_size,
        scales=(args["k_scale"], args["v_scale"]) if quantised else None,
        scale=args["scale"],
        window=args["sliding_window"],
        softcap=args["soft_cap"],
    )
    assert not cache[..., head_size:].float().any()
    return {"output": out, "kv_cache_first_lanes": cache[..., :head_size]}


def tgi_dispatch(num_seqs, num_heads, head_size, block_size, max_s):
    v2 = ref.tgi_v2_buffers(num_seqs, num_heads, head_size, block_size, max_s)
    if v2 is None:
        return {"kernel": "v1"}
    return {"kernel": "v2", "exp_sums_shape": v2.exp_sums, "tmp_output_shape": v2.tmp_output}


def tgi_flash_decoding(input_lengths):
    q, k = ref.tgi_flash_decoding_starts(ints(input_lengths))
    return {"cu_seqlens_q": q, "cu_seqlens_k": k}


def openvino_bytes(block_size, num_kv_heads, head_size, num_layers, cache_dtype):
    dtype = OPENVINO_DTYPES[cache_dtype]
    return ref.openvino_page_bytes(block_size, num_kv_heads, head_size, dtype, layers=num_layers)


def openvino_copy(key_caches, value_caches, src_to_dst):
    layers = ref.copy_layer_pages(list(zip(key_caches, value_caches, strict=True)), src_to_dst)
    return {"key_caches": [k for k, _ in layers], "value_caches": [v for _, v in layers]}


def openvino_metadata(past_lens, query_lens, block_tables, block_size):
    lens, starts = ints(past_lens) + ints(query_lens), ref.running_sum(ints(query_lens))
    return ref.to_openvino_metadata(padded_table(block_tables), lens, starts, block_size)._asdict()


def openvino_attention(query, key, value, past_key, past_value, num_blocks, **args):
    fields = (ints(args.get(name, 0)) for name in ref.OpenVinoMetadata._fields)
    metadata = ref.OpenVinoMetadata(*fields)
    table, lens = ref.from_openvino_metadata(metadata)[0], metadata.past_lens
    past = ref.running_sum(lens)
    slots = ref.new_token_slots(table, lens, past, page_size=32, tokens=len(past_key))
    empty = past_key.new_zeros((num_blocks, 32, *past_key.shape[1:]))
    return ref.openvino_attention(
        query,
        key,
        value,
        *ref.to_layout("hnd", *ref.cache_write(past_key, past_value, empty, empty, slots)),
        metadata,
        scale=args["scale"],
        window=ref.window_from("size", args["sliding_window"]),
        alibi_slopes=torch.tensor(args["alibi_slopes"]) if args["alibi_slopes"] else None,
    )[0]


def cp_batch(cp_size, enabled, mode, forward_mode, extend_seq_lens=()):
    return ref.CpBatch(cp_size, MODES[mode] if enabled else None, forward_mode, extend_seq_lens)


def cp_predicates(has_metadata, **settings):
    batch = cp_batch(**settings)
    return {
        "in_seq": batch.mode == "zigzag",
        "round_robin": batch.mode == "round_robin",
        "can_round_robin": ref.cp_can_round_robin(batch),
        "use_prefill_cp": ref.cp_active(batch, has_metadata=has_metadata),
    }


def cp_padding(pad, global_num_tokens, dp_rank, is_extend_in_batch, **settings):
    return pad(cp_batch(**settings), global_num_tokens, dp_rank, any_extends=is_extend_in_batch)


def cp_split(x, mode, cp_size, cp_rank, axis):
    even = MODES[mode] == "round_robin"
    return ref.cp_split(x, cp_rank, cp_size, mode=MODES[mode], axis=axis, even=even)


def cp_gather(shards, mode, total_len):
    whole = ref.cp_gather(shards, mode=MODES[mode], even=MODES[mode] == "round_robin")
    assert len(whole) == total_len
    return whole


def cp_query_lens(extend_seq_lens, cp_size, cp_rank):
    lens, indices = ref.cp_query_lens(ints(extend_seq_lens), cp_rank, cp_size)
    return {"q_lens": lens, "seq_indices": indices}


def cp_zigzag(kv_len, cp_rank, cp_size):
    zigzag = ref.cp_zigzag(kv_len, cp_rank, cp_size)
    return {
        "split_list": zigzag.block_lens,
        "max_rank_len": [zigzag.padded_shard_len] * cp_size,
        "zigzag_index": zigzag.blocks,
        "per_rank_actual_token": zigzag.shard_lens,
        "reverse_split_len": zigzag.gathered_lens,
        "cp_reverse_index": zigzag.gathered_place,
        "kv_len_prev": zigzag.key_lens[0],
        "kv_len_next": zigzag.key_lens[1],
        "actual_seq_q_prev": zigzag.query_lens[0],
        "actual_seq_q_next": zigzag.query_lens[1],
        "total_seq_lens": sum(zigzag.block_lens),
    }


def map_names(substr, prefix, suffix, names, chained):
    rules = ref.NameRules(dict(substr), dict(prefix), dict(suffix), chained)
    return [ref.map_weight_name(name, rules) for name in names]


UPSTREAM = {
    "apply_qk_norm": qk_norm,
    "cal_padded_tokens": partial(cp_padding, ref.cp_padded_tokens),
    "calculate_cp_seq_idx": lambda cp_chunks_len, seqs_len: ref.cp_chunk_overlaps(
        cp_chunks_len, seqs_len
    ),
    "can_cp_split": lambda seq_len, use_nsa, **settings: ref.cp_can_split(
        cp_batch(**settings), seq_len, sparse_model=use_nsa
    ),
    "compute_cu_seqlens_from_grid": lambda grid_thw: ref.vision_cu_seqlens(
        ints(grid_thw).reshape(len(grid_thw), 3)
    ),
    "compute_nsa_seqlens": lambda seq_lens, topk: ref.topk_lens(ints(seq_lens), topk),
    "cp_all_gather_rerange": cp_gather,
    "cp_predicates": cp_predicates,
    "cp_round_robin_split_data": lambda x, cp_size, cp_rank: ref.cp_split(x, cp_rank, cp_size),
    "cp_round_robin_split_q_seqs": cp_query_lens,
    "cp_split_data": partial(cp_split, axis=0),
    "cp_split_position": partial(cp_split, axis=-1),
    "cp_zigzag_metadata": cp_zigzag,
    "dtype_bits": bits,
    "enable_fused_set_kv_buffer": lambda is_cuda, pool_dtype, is_swa_pool: ref.can_fuse_rope_write(
        cuda=is_cuda,
        pool_dtype=pool_dtype and getattr(torch, pool_dtype),
        sliding_window_pool=is_swa_pool,
    ),
    "fp8_quantize": lambda x, dtype, scale: ref.quantise(x, getattr(torch, dtype), scale),
    "get_dtype_packing": lambda dtype: ref.tpu_packing(bits(dtype)),
    "merge_attn_states": merge,
    "next_power_of_2": ref.next_power_of_2,
    "openvino_cache_block_bytes": openvino_bytes,
    "openvino_copy_blocks": openvino_copy,
    "openvino_get_kv_cache_shape": partial(cache_shape, "hnd_stacked"),
    "openvino_metadata": openvino_metadata,
    "openvino_paged_attention": openvino_attention,
    "openvino_swap_blocks": lambda src, dst, src_to_dst: ref.copy_pages(src, dst, src_to_dst),
    "pad_nsa_cache_seqlens": lambda cache_seqlens, **args: cp_padding(
        partial(ref.cp_pad_lens, ints(cache_seqlens)), **args
    ),
    "paged_attention_decode_xpacked": x_packed_decode,
    "paged_attention_nhd": nhd_attention,
    "paged_attention_sinks_alibi": nhd_attention,
    "permute_inv": lambda perm: ref.inverse_permutation(ints(perm)),
    "ragged_paged_attention": tpu_ragged,
    "reshape_and_cache": partial(write, ref.tgi_cache_write),
    "reshape_and_cache_flash": partial(write, ref.cache_write),
    "rope": rope,
    "rot_pos_ids": lambda h, w, spatial_merge_size: ref.vision_position_ids(
        h, w, spatial_merge_size
    ),
    "tgi_attention_dispatch": tgi_dispatch,
    "tgi_flash_decoding_cu_seqlens": tgi_flash_decoding,
    "topk_to_slots": lambda page_table, topk_indices: ref.topk_slots(
        ints(page_table), ints(topk_indices)
    ),
    "tpu_forward": tpu_forward,
    "tpu_get_kv_cache_shape": partial(cache_shape, "tpu"),
    "tpu_get_max_num_seqs": lambda model_len, page_size: ref.tpu_max_seqs(model_len, page_size),
    "tpu_get_min_page_size": lambda max_model_len, max_num_seqs: ref.tpu_min_page_size(
        max_model_len, max_num_seqs
    ),
    "tpu_get_page_size": ref.tpu_page_size,
    "tpu_get_page_size_bytes": lambda block_size, num_kv_heads, head_size, kv_cache_dtype: (
        ref.tpu_page_bytes(block_size, num_kv_heads, head_size, bits(kv_cache_dtype))
    ),
    "tpu_kv_cache_update": tpu_update,
    "tpu_num_slices_per_block": lambda page_size_bytes: ref.tpu_slices_per_block(page_size_bytes),
    "tpu_padded_num_slices": lambda num_tokens, max_num_reqs, page_size: ref.tpu_max_slices(
        num_tokens, max_num_reqs, page_size
    ),
    "tpu_slot_slices": tpu_slices,
    "tpu_write_to_kv_cache": tpu_write,
    "weights_mapper": partial(map_names, chained=False),
    "weights_mapper_vllm": partial(map_names, chained=True),
}
