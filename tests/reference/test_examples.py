"""Worked examples: the edges of each rule, and inputs on which an engine is known to go wrong."""

import math
from itertools import product

import pytest
import torch

from oracle import reference as ref
from oracle.reference.dense import visible_keys
from properties.reference.drawing import assert_close, assert_same, int32
from tests.reference.calls import CALLS

INF, NAN = math.inf, math.nan


def column(*values):
    """One token for each value, with one head of one lane."""
    return torch.tensor(values, dtype=torch.float64).reshape(-1, 1, 1)


def test_a_window_and_alibi_act_together():
    zeros, one_hot = column(0, 0, 0), torch.eye(3)[:, None]
    out = ref.attention(zeros, zeros, one_hot, window=2, alibi_slopes=torch.ones(1)).out
    assert out[-1, 0].tolist() == pytest.approx([0, 1 / (1 + math.e), 1 / (1 + 1 / math.e)])


@pytest.mark.parametrize("queries", [1, 2])
def test_a_sinks_weight_under_alibi_does_not_depend_on_the_chunk(queries):
    ones, total = column(1, 1, 1), 1 + math.exp(-1) + math.exp(-2)
    options = {"alibi_slopes": torch.ones(1), "sinks": torch.zeros(1)}
    out = ref.attention(0 * ones[:queries], ones, ones, **options).out
    assert out[-1].item() == pytest.approx(total / (total + 1))


def test_extreme_logits_neither_overflow_the_cap_nor_underflow_the_softmax():
    assert ref.attention(column(1), column(1e4), column(1), softcap=1).lse.item() == 1
    low = ref.attention(column(1), column(*[-1e4] * 20), column(*[1] * 20), window=2)
    assert low.out.item() == pytest.approx(1)


def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it():
    out = ref.attention(column(0, 0, 0), column(0, 0, 0), column(1, NAN, 3), window=1).out
    assert out[0] == 1 and out[1].isnan() and out[2] == 3


def test_without_query_start_each_sequence_has_one_query():
    decode = CALLS["paged_attention"] | {"query_start": int32([0, 1, 2])}
    assert_same(
        ref.paged_attention(**decode | {"query_start": None}), ref.paged_attention(**decode)
    )


def test_a_batch_without_sequences_attends_to_nothing():
    call = CALLS["tpu_ragged_attention"]
    nobody = call["batch"]._replace(num_seqs=0)
    out, lse = ref.tpu_ragged_attention(**call | {"batch": nobody})
    assert not out.any() and lse.isneginf().all()
    assert ref.tpu_slices(nobody, 3).num_slices == 0
    table, lens = torch.zeros(0, 2).int(), int32([])
    metadata = ref.to_openvino_metadata(table, lens, int32([0]), 3)
    assert metadata.max_context_len == 0 and ref.from_openvino_metadata(metadata)[0].shape == (0, 0)
    empty = CALLS["tgi_decode"]["q"][:0], call["kv_cache"][..., :8], call["kv_cache"], table, lens
    assert ref.decode_partitions(*empty).tmp_output.shape == (0, 4, 0, 128)


def test_reading_gives_float64_at_a_scale_of_one_by_default():
    cache = torch.arange(6).reshape(3, 2, 1, 1).to(torch.float8_e4m3fn)
    assert_same(ref.dequantise(cache[1]), column(2, 3))
    assert_same(ref.read_sequence(cache, int32([2, 0]), 3), column(4, 5, 0))
    assert {x.dtype for x in ref.decode_partitions(**CALLS["decode_partitions"])} == {torch.float64}


def test_a_padding_row_has_the_slot_minus_one():
    assert ref.new_token_slots(**CALLS["new_token_slots"] | {"tokens": 4}).tolist() == [3, 4, 7, -1]


def test_keys_are_visible_causally_by_default():
    assert visible_keys(torch.tensor([[1, 0, -1]])).tolist() == [[True, True, False]]


def test_page_numbers_whose_slots_pass_int32_do_not_wrap():
    assert ref.slots_of(int32([2**30]), 1, 2, 16).tolist() == [2**34 + 1]
    assert ref.running_sum(int32([2**31 - 2, 1])).tolist() == [0, 2**31 - 2, 2**31 - 1]
    assert ref.vision_cu_seqlens(int32([[1, 1, 2**31 - 1]])).tolist() == [0, 2**31 - 1]


def test_partitions_hold_512_keys_and_the_kernels_eps_joins_each_denominator():
    ones, lens = torch.ones(1, 513, 1, 1), int32([513])
    partitions = ref.decode_partitions(column(0), ones, ones, int32([[0]]), lens, eps=1)
    assert partitions.exp_sums.flatten().tolist() == [512, 1]
    assert partitions.tmp_output.flatten().tolist() == [512 / 513, 1 / 2]
    reduced = ref.reduce_partitions(partitions, lens, eps=1)
    assert reduced.item() == pytest.approx((512 * 512 / 513 + 1 / 2) / 514)
    assert ref.reduce_partitions(partitions, int32([512]), eps=1).item() == 512 / 513


def test_quantising_saturates_and_keeps_nan_where_it_can():
    x = torch.tensor([465, 2e5, INF, -INF, NAN])
    e4m3, e5m2 = (ref.quantise(x, d).float() for d in (torch.float8_e4m3fn, torch.float8_e5m2))
    assert e4m3[:4].tolist() == [448, 448, 448, -448] and e4m3[4].isnan()
    assert e5m2[:4].tolist() == [448, 57344, 57344, -57344] and e5m2[4].isnan()
    assert ref.quantise(x, torch.int8).tolist() == [127, 127, 127, -128, 0]
    assert ref.quantise(x, torch.uint8).tolist() == [255, 255, 255, 0, 0]
    assert ref.quantise(x, torch.float16, 2)[:3].tolist() == [232.5, 65504, 65504]


def test_only_an_8_bit_or_scaled_write_saturates():
    def written(dtype, **scales):
        x, cache = column(INF).float(), torch.zeros(1, 1, 1, 1, dtype=dtype)
        return [each.item() for each in ref.cache_write(x, x, cache, cache, int32([0]), **scales)]

    assert written(torch.float16, v_scale=2.0) == [INF, 65504]
    assert written(torch.float8_e5m2) == [57344, 57344]


def test_a_write_into_a_strided_cache_is_not_lost():
    call = CALLS["write_rows"]
    strided = call["cache"].transpose(0, 1).contiguous().transpose(0, 1)
    assert_same(ref.write_rows(**call | {"cache": strided}), ref.write_rows(**call))


def test_pairs_chain_within_one_cache_but_not_between_two():
    pages, pairs = int32([10, 11, 12]), [(0, 1), (1, 2)]
    assert ref.copy_pages(pages, pages, pairs).tolist() == [10, 10, 10]
    assert ref.copy_pages(pages, pages.clone(), pairs).tolist() == [10, 10, 11]


def test_rows_of_zeros_get_usable_scales():
    codes, scale = ref.quantise_per_token(torch.zeros(2, 4), torch.int8)
    assert not codes.any()
    assert_same(scale, torch.full((2,), 1e-6))
    assert not ref.to_mla_fp8(torch.zeros(576)).any()


def test_an_openvino_row_is_scale_then_zero_point_then_codes_with_ties_to_even():
    row = ref.to_openvino_u8(torch.tensor([-4.0, 506, -3, -1, 1]))
    assert row[:8].view(torch.float32).tolist() == [2, 2]
    assert row[8:].tolist() == [0, 255, 0, 2, 2]
    constant = ref.to_openvino_u8(torch.tensor([3.0]))
    assert_close(constant[:8].view(torch.float32), torch.tensor([1e-4, -3e4]))
    assert ref.from_openvino_u8(constant).item() == pytest.approx(3)
    assert len(row) * 2 == ref.openvino_page_bytes(1, 1, 5, torch.uint8)


def test_openvino_codes_do_not_wrap_where_float32_is_too_coarse_for_the_zero_point():
    low = torch.arange(1e6, 1e6 + 999)
    codes = ref.to_openvino_u8(torch.stack([low, low + 0.125], 1))[:, 8:]
    assert (codes[:, 0] <= codes[:, 1]).all() and codes.max() == 255


def test_results_are_dense_whatever_the_layout_or_the_strides():
    shape = ref.CacheShape(2, 3, 4, 5, 4)
    assert all(x.is_contiguous() for x in ref.from_layout("hnd", torch.ones(2, 2, 4, 3, 5), shape))
    rows = CALLS["from_openvino_u8"]["rows"]
    assert_same(ref.from_openvino_u8(rows.mT.contiguous().mT), ref.from_openvino_u8(rows))


def test_round_robin_needs_a_new_token():
    batches = (ref.CpBatch(2, "round_robin", "MIXED", lens) for lens in ([], [0], [0, 1]))
    assert [ref.cp_can_round_robin(batch) for batch in batches] == [False, False, True]


def test_an_fp8_latent_row_is_codes_then_scales_then_rotary_lanes():
    row = ref.to_mla_fp8(448 * (1.0 + torch.arange(576) // 128))
    assert row[:512].view(torch.float8_e4m3fn).float().unique().tolist() == [448]
    assert row[512:528].view(torch.float32).tolist() == [1, 2, 3, 4]
    assert row[528:].view(torch.bfloat16).tolist() == [5 * 448] * 64


def test_the_cast_orders_of_the_norm_differ_in_bfloat16():
    x, weight = torch.tensor([[1, 5], [3, 3]]).bfloat16()
    for variant, expected in ("cast_after", 4.15625), ("cast_before", 4.1875):
        assert ref.rounded_rms_norm(x, weight, eps=1e-6, variant=variant)[1] == expected


def test_sglang_fuses_its_norm_only_when_every_condition_holds():
    good = {"cuda": True, "in_place": True, "equal_eps": True, "deterministic": False}
    cases = product(range(2049), [torch.float16, torch.bfloat16, torch.float32])
    fused = {case for case in cases if ref.can_fuse_qk_norm(*case, **good)}
    assert fused == set(product([64, 128, 256, 512, 1024], [torch.float16, torch.bfloat16]))
    for name, value in good.items():
        assert not ref.can_fuse_qk_norm(64, torch.float16, **good | {name: not value})


def test_a_rope_table_is_rounded_once_unless_float32_is_asked_for():
    position = 99_999
    exact = torch.tensor([f(position / base) for f in (math.cos, math.sin) for base in (1, 100)])
    assert_close(ref.rope_table(position + 1, 4)[-1], exact)
    assert not torch.allclose(ref.rope_table(position + 1, 4, precision=torch.float32)[-1], exact)


def test_tpu_cache_dtypes_are_named_as_in_vllm():
    names = "auto", " Half ", "float", "FP8", "int8"
    expected = [None, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8]
    assert [ref.tpu_cache_dtype(name) for name in names] == expected
    assert ref.dtype_bits(torch.bool) == 8


def test_the_tpu_layer_gives_ones_while_its_cache_is_empty():
    call = CALLS["tpu_attention_layer"] | {"kv_cache": torch.zeros(0)}
    assert_same(ref.tpu_attention_layer(**call), (torch.ones(3, 32).double(), torch.zeros(0)))


def test_the_tpu_page_size_falls_back_to_16_above_8192_tokens():
    assert [ref.tpu_page_size(n) for n in (256, 257, 8192, 8193)] == [16, 32, 256, 16]


@pytest.mark.parametrize(
    ("seqs", "max_seq_len", "v1"),
    [(1, 512, True), (512, 513, False), (513, 513, True), (513, 8192, True), (513, 8193, False)],
)
def test_tgi_takes_v1_for_one_partition_or_many_heads(seqs, max_seq_len, v1):
    assert (ref.tgi_v2_buffers(seqs, 1, 64, 16, max_seq_len) is None) == v1


@pytest.mark.parametrize(("mode", "least"), [("round_robin", 3), ("zigzag", 6)])
def test_a_split_needs_a_token_for_every_block(mode, least):
    batch = ref.CpBatch(3, mode)
    assert [ref.cp_can_split(batch, n, sparse_model=True) for n in (least - 1, least)] == [0, 1]


@pytest.mark.parametrize(
    ("dp_tokens", "any_extends", "rows"),
    [([1, 8], False, 8), ([1, 8], True, 1), ([0, 8], False, 0), ([1, 2, 9], False, 1)],
)
def test_all_ranks_pad_to_the_largest_only_when_that_wastes_under_half(
    dp_tokens, any_extends, rows
):
    batch = ref.CpBatch(1, None)
    assert ref.cp_padded_tokens(batch, dp_tokens, 0, any_extends=any_extends) == rows


def test_a_lone_data_parallel_count_serves_any_rank_and_padding_keeps_the_rows_shape():
    assert ref.cp_padded_tokens(ref.CpBatch(2, None), [3], 5, any_extends=True) == 4
    assert ref.cp_pad_lens(**CALLS["cp_pad_lens"]).tolist() == [[4, 1], [2, 0], [0, 0], [0, 0]]


def test_sglang_fires_the_longest_rule_and_vllm_chains_them_all():
    for name, rules, longest, chained in [
        ("q_proj.bias", ref.NameRules({"q_proj": "q", "bias": None}), "q.bias", None),
        ("a.b.w", ref.NameRules(prefixes={"a.": "x.", "a.b.": "y."}), "y.w", "x.b.w"),
        ("a.a.a", ref.NameRules({"a": "b"}, {"b": "c"}, {"a": "d"}), "c.a.d", "c.a.d"),
    ]:
        assert ref.map_weight_name(name, rules) == longest
        assert ref.map_weight_name(name, rules._replace(chained=True)) == chained


def test_a_stream_of_weights_is_lazy_and_the_last_of_two_colliding_names_wins():
    weights, rules = iter([("a", 1), ("b", 2), ("c", 3)]), ref.NameRules({"c": "b"})
    stream = ref.map_weights(weights, rules)
    assert next(stream) == ("a", 1) and weights.__length_hint__() == 2
    assert dict(stream) == {"b": 3}
