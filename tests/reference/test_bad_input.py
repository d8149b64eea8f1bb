"""Bad input is refused with a ValueError that begins with the argument's name."""

import math

import pytest
import torch

from oracle import reference as ref
from properties.reference.drawing import int32
from tests.reference.calls import CALLS

CP = ref.CpBatch(2, "zigzag")
TPU_BATCH = CALLS["tpu_slices"]["batch"]
METADATA = CALLS["from_openvino_metadata"]["metadata"]
PARTITIONS = CALLS["reduce_partitions"]["partitions"]

# function: {argument: its axes that the other arguments fix}
SHAPES = {
    "attention": {"q": [], "k": [2], "v": [0, 1], "sinks": [0], "alibi_slopes": [0]},
    "cache_write": {
        "slots": [],
        "k_cache": [],
        "v_cache": [0, 1, 2],
        "key": [0, 1, 2],
        "value": [0, 2],
    },
    "copy_pages": {"target": [1, 2, 3]},
    "decode_partitions": {
        "q": [0, 2],
        "block_table": [0],
        "alibi_slopes": [0],
        "kv_head_mapping": [0],
    },
    "inverse_permutation": {"permutation": []},
    "merge_states": {"out_b": [0, 1, 2], "lse_a": [0, 1], "lse_b": [0, 1]},
    "mla_attention": {"kv_cache": [2]},
    "new_token_slots": {"block_table": [0], "query_start": [0]},
    "paged_attention": {"q": [], "k_cache": [3], "v_cache": [0, 1, 2], "block_table": [0]},
    "qk_norm": {"k_weight": [0]},
    "rms_norm": {"weight": [0]},
    "rope": {"positions": [], "x": [0], "cos_sin": []},
    "rounded_qk_norm": {"k_weight": [0]},
    "rounded_rms_norm": {"weight": [0]},
    "running_sum": {"lens": []},
    "sparse_attention": {"topk_indices": [0], "block_table": [0]},
    "tgi_decode": {"v_cache": []},
    "to_csr_table": {"block_table": [0]},
    "to_layout": {"k": [], "v": [0, 1, 2]},
    "to_openvino_metadata": {"query_start": [0]},
    "topk_slots": {"slot_table": [], "topk_indices": [0]},
    "tpu_cache_update": {"new_kv": [1, 2]},
    "tpu_cache_write": {"key": [], "value": [0, 1, 2], "kv_cache": [2, 3]},
    "tpu_ragged_attention": {"kv_cache": []},
    "vision_cu_seqlens": {"grid": [1]},
}

# function: ({argument: the least that it may be}, its other arguments)
LEAST = {
    "cp_rows": ({"tokens": 0, "rank": 0, "ranks": 1}, {}),
    "cp_zigzag": ({"tokens": 0, "rank": 0, "ranks": 1}, {}),
    "decode_partitions": ({"partition_size": 1}, CALLS["decode_partitions"]),
    "mla_attention": ({"value_size": 1}, CALLS["mla_attention"]),
    "openvino_page_bytes": (
        {"page_size": 0, "kv_heads": 0, "head_size": 0, "layers": 0},
        {"dtype": torch.uint8},
    ),
    "paged_attention": ({"window": 1}, CALLS["paged_attention"]),
    "reduce_partitions": (
        {"partition_size": 1},
        {"partitions": PARTITIONS, "seq_lens": int32([2, 0])},
    ),
    "rms_norm": ({"eps": 0}, CALLS["rms_norm"]),
    "rope_table": ({"num_positions": 0, "rotary_size": 0, "base": 1}, {}),
    "tgi_v2_buffers": (
        {"seqs": 0, "q_heads": 0, "head_size": 0, "page_size": 1, "max_seq_len": 0},
        {},
    ),
    "topk_lens": ({"k": 0}, CALLS["topk_lens"]),
    "tpu_max_seqs": ({"max_model_len": 1, "page_size": 1}, {}),
    "tpu_max_slices": ({"tokens": 0, "max_seqs": 0, "page_size": 1}, {}),
    "tpu_min_page_size": ({"max_model_len": 1, "max_seqs": 1}, {}),
    "tpu_page_bytes": ({"page_size": 0, "kv_heads": 0, "head_size": 0, "bits": 1}, {}),
    "tpu_page_size": ({"max_model_len": 0}, {}),
    "tpu_slices_per_block": ({"page_bytes": 1}, {}),
    "vision_position_ids": ({"height": 0, "width": 0, "merge_size": 1}, {}),
}


def slices(*columns):
    return {"slices": ref.TpuSlices(int32(columns).T, len(columns))}


def metadata(**fields):
    return {"metadata": METADATA._replace(**fields)}


def partitions(**fields):
    return {"partitions": PARTITIONS._replace(**fields)}


# (function, arguments that replace those of its valid call, how the message must read)
VALUES = [
    ("attention", {"kv_head_mapping": int32([0, 1, 2, 0])}, r"kv_head_mapping .*\[0, 2\); got 2"),
    ("attention", {"kv_head_mapping": int32([0, -1, 0, 0])}, "kv_head_mapping .* got -1"),
    ("attention", {"kv_head_mapping": int32([0, 1])}, r"kv_head_mapping .* \[4\]; got \[2\]"),
    ("cache_write", {"slots": int32([0, 15, 1])}, r"slots must lie in \[0, 15\)"),
    ("cache_write", {"slots": int32([4, 1, 4])}, "slots must be distinct; got 4"),
    ("cache_write", {"k_scale": 0.0}, "k_scale must be finite and not 0"),
    ("cache_write", {"v_scale": torch.tensor([1, math.nan])}, "v_scale"),
    ("copy_pages", {"pairs": int32([0, 1])}, "pairs must each be"),
    ("copy_pages", {"pairs": [(0, 1, 2)]}, "pairs must each be"),
    ("openvino_attention", {"k_cache": torch.zeros(5, 48)}, "k_cache must have the shape"),
    ("openvino_attention", {"v_cache": torch.zeros(5, 48)}, "v_cache must have the shape"),
    ("cache_write", {"v_scale": torch.ones(3)}, r"scale must have the shape \[2\]"),
    ("copy_pages", {"pairs": [(5, 0)]}, "pairs must lie between 0 and 4; got 5"),
    ("copy_pages", {"pairs": [(0, 4)]}, "pairs must lie between 0 and 3; got 4"),
    ("copy_pages", {"pairs": [(-1, 0)]}, "pairs"),
    ("copy_pages", {"pairs": [(0, -1)]}, "pairs"),
    ("copy_pages", {"target": torch.zeros(4, 3, 2, 8).half()}, "target must have the source's"),
    ("cp_active", {"batch": CP._replace(ranks=0)}, "ranks"),
    ("cp_active", {"batch": CP._replace(mode="ring")}, "mode"),
    ("cp_chunk_overlaps", {"chunk_lens": [1, -1], "seq_lens": []}, "chunk_lens"),
    ("cp_chunk_overlaps", {"chunk_lens": [], "seq_lens": [-1]}, "seq_lens"),
    ("cp_gather", {"shards": []}, "shards"),
    ("cp_gather", {"shards": [int32([1]), int32([2, 3])]}, r"shards .* lengths \[2, 1\]"),
    ("cp_gather", {"even": True}, "shards must be equally long"),
    ("cp_pad_lens", {"dp_tokens": []}, "dp_tokens"),
    ("cp_pad_lens", {"dp_tokens": [3, -1]}, "dp_tokens"),
    ("cp_pad_lens", {"dp_rank": 2}, "dp_rank"),
    ("cp_pad_lens", {"dp_rank": -1}, "dp_rank"),
    ("cp_query_lens", {"rank": 2}, "rank must lie between 0 and 1"),
    ("cp_query_lens", {"query_lens": int32([3, -1])}, "query_lens must not be negative; got -1"),
    ("cp_split", {"mode": "ring"}, "mode"),
    ("from_csr_table", {"indptr": int32([1, 2, 3])}, "indptr"),
    ("from_csr_table", {"indptr": int32([0, 1, 2])}, "indptr"),
    ("from_csr_table", {"indptr": int32([0, 4, 3])}, "indptr"),
    ("from_layout", {"layout": "nchw"}, "layout must be one of nhd, hnd, "),
    ("from_layout", {"layout": "hnd"}, "tensors must have the shapes"),
    ("from_mla_fp8", {"rows": torch.zeros(656)}, "rows"),
    ("from_mla_fp8", {"rows": torch.zeros(655).byte()}, "rows .* got 655"),
    ("from_openvino_metadata", metadata(past_lens=int32([-1, 0])), "past_lens"),
    ("from_openvino_metadata", metadata(subsequence_begins=int32([0])), "subsequence_begins"),
    ("from_openvino_metadata", metadata(block_indices_begins=int32([0])), "block_indices_begins"),
    ("from_openvino_u8", {"rows": torch.zeros(9)}, "rows"),
    ("from_openvino_u8", {"rows": torch.zeros(8).byte()}, "rows"),
    ("inverse_permutation", {"permutation": int32([1, 1, 0])}, "permutation must be distinct"),
    ("mla_attention", {"value_size": 9}, "value_size"),
    ("new_token_slots", {"seq_lens": int32([1, 2])}, "seq_lens must cover the new tokens"),
    ("openvino_attention", {"key": torch.zeros(3, 12)}, "key must hold whole heads .* got 12"),
    ("paged_attention", {"block_table": int32([[4, 5], [2, 0]])}, "block_table"),
    ("paged_attention", {"block_table": int32([[4, -1], [2, 0]])}, "block_table"),
    ("paged_attention", {"seq_lens": int32([7, 2])}, "seq_lens .* the 2 pages"),
    ("paged_attention", {"seq_lens": int32([-1, 2])}, "seq_lens"),
    ("paged_attention", {"query_start": int32([0, 2, 1])}, "query_start must rise"),
    ("paged_attention", {"query_start": int32([0, 2, 4])}, "query_start must rise"),
    ("paged_attention", {"query_start": int32([-1, 2, 3])}, "query_start must rise"),
    ("paged_attention", {"q": torch.zeros(3, 3, 8)}, r"kv_heads \(2\) must divide q_heads"),
    ("paged_attention", {"softcap": 0}, "softcap"),
    ("paged_attention", {"softcap": math.nan}, "softcap"),
    ("paged_attention", {"k_scale": torch.ones(5, 2)}, r"scale .* \[5, 3, 2\]"),
    ("paged_attention", {"q": torch.zeros(3, 32)}, "q must have the shape"),
    ("paged_attention", {"sinks": torch.zeros(2)}, "sinks must have the shape"),
    ("qk_norm", {"q": torch.zeros(2, 2, 12)}, "q must hold whole heads of 8 lanes; got 12"),
    ("rope_table", {"num_positions": 1, "rotary_size": -2}, "rotary_size must be at least 0"),
    ("quantise", {"scale": 1e-60}, "scale"),
    ("quantise", {"scale": torch.tensor(1e-60, dtype=torch.float64)}, "scale"),
    ("quantise", {"scale": math.inf}, "scale"),
    ("reduce_partitions", {"seq_lens": int32([7, 2])}, "seq_lens"),
    ("reduce_partitions", {"seq_lens": int32([5])}, r"tmp_output .* \[1, any, any, any\]"),
    ("reduce_partitions", partitions(exp_sums=torch.ones(2, 4, 1)), "exp_sums"),
    ("reduce_partitions", partitions(max_logits=torch.ones(2, 4, 1)), "max_logits"),
    ("rope", {"positions": int32([0, 7, 0])}, "positions"),
    ("rope", {"cos_sin": torch.zeros(7, 3)}, "cos_sin .* at most 8"),
    ("rope", {"cos_sin": torch.zeros(7, 10)}, "cos_sin"),
    ("rope_table", {"num_positions": 1, "rotary_size": 3}, "rotary_size must be even"),
    ("rounded_rms_norm", {"variant": "llama"}, "variant"),
    ("running_sum", {"lens": int32([2**31 - 1, 1])}, "lens must sum to less"),
    ("running_sum", {"lens": int32([-1])}, "lens must not be negative"),
    ("sparse_attention", {"topk_indices": int32([[0], [1], [2]])}, r"topk_indices .*\[0, 2\)"),
    ("sparse_attention", {"topk_indices": int32([[0, 0]] * 3)}, "topk_indices must not name"),
    ("to_csr_table", {"seq_lens": int32([7, 2])}, "seq_lens must fit"),
    ("to_csr_table", {"seq_lens": int32([-1, 2])}, "seq_lens"),
    ("to_csr_table", {"page_size": 0}, "page_size"),
    ("cache_shapes", {"layout": "x_packed", "shape": ref.CacheShape(1, 1, 1, 12, 2)}, "head_size"),
    ("to_mla_fp8", {"x": torch.zeros(512)}, "x must have 576 lanes; got 512"),
    ("to_openvino_metadata", {"query_start": int32([0, 2, 1])}, "query_start"),
    ("to_openvino_metadata", {"query_start": int32([0, 0, 3])}, "query_start"),
    ("topk_lens", {"lens": int32([-1])}, "lens"),
    ("topk_slots", {"topk_indices": int32([[0], [2]])}, "topk_indices"),
    ("tpu_attention_layer", {"head_size": 0}, "head_size"),
    ("tpu_cache_dtype", {"name": "float16"}, "name must be one of auto, half, "),
    ("tpu_cache_update", slices([0, 0, 4]), "slices must be at most a page long"),
    ("tpu_cache_update", slices([-1, 0, 1]), "slices must not be negative"),
    ("tpu_cache_update", slices([0, 2, 2]), r"slices must lie in \[0, 3\)"),
    ("tpu_cache_update", slices([0, 0, 2], [1, 2, 1]), "slots must be distinct"),
    ("tpu_cache_update", slices([0, 0]), r"slices must have the shape \[3, any\]"),
    ("tpu_cache_update", {"slices": ref.TpuSlices(int32([[0]] * 3), 2)}, "num_slices"),
    ("tpu_cache_update", {"slices": ref.TpuSlices(int32([[0]] * 3), -1)}, "num_slices"),
    ("tpu_slices", {"batch": TPU_BATCH._replace(num_seqs=3)}, "num_seqs"),
    ("tpu_slices", {"batch": TPU_BATCH._replace(num_seqs=-1)}, "num_seqs"),
    (
        "tpu_slices",
        {"batch": TPU_BATCH._replace(query_start=int32([1, 2, 3]))},
        "query_start .* got 1",
    ),
    ("tpu_slices_per_block", {"page_bytes": 2**24 + 1}, "page_bytes"),
    ("unpaged_attention", {"key_start": int32([0, 2, 4])}, "key_start"),
    ("unpaged_attention", {"key_start": int32([-1, 2, 3])}, "key_start"),
    ("vision_cu_seqlens", {"grid": int32([[1, -2, -2]])}, "grid"),
    ("vision_cu_seqlens", {"grid": int32([[2, 2**15, 2**15]])}, "grid must hold fewer"),
    ("vision_position_ids", {"height": 4, "width": 3, "merge_size": 2}, "merge_size"),
    ("map_weight_name", {"name": "w", "rules": ref.NameRules(suffixes={"": "x"})}, "suffixes"),
    ("window_from", {"convention": "right", "value": 1}, "convention must be one of size, left"),
]


@pytest.mark.parametrize("name", SHAPES)
def test_a_tensor_of_the_wrong_shape_is_named(name):
    for argument, axes in SHAPES[name].items():
        x = CALLS[name][argument]
        for wrong in [x[..., None], *(torch.cat([x, x], axis) for axis in axes)]:
            with pytest.raises(ValueError, match=f"^{argument} must have the shape"):
                getattr(ref, name)(**CALLS[name] | {argument: wrong})


@pytest.mark.parametrize("name", LEAST)
def test_a_number_is_accepted_at_its_least_and_named_below_it(name):
    least, others = LEAST[name]
    getattr(ref, name)(**others | least)
    for argument, value in least.items():
        with pytest.raises(ValueError, match=f"^{argument} must .*got {value - 1}"):
            getattr(ref, name)(**others | least | {argument: value - 1})


@pytest.mark.parametrize(("name", "wrong", "message"), VALUES, ids=[each[0] for each in VALUES])
def test_a_bad_value_is_named(name, wrong, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        getattr(ref, name)(**CALLS.get(name, {}) | wrong)
