"""Each engine's form of attention is the common one."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from oracle import reference as ref
from properties.reference.drawing import (
    FP8,
    Sequence,
    assert_close,
    assert_same,
    before_the_write,
    dense,
    int32,
    new_tokens,
    normal,
    page_sizes,
    paged,
    problems,
    rngs,
    sequence_lists,
)

SCALES = {"q_scale": 0.5, "k_scale": 2.0, "v_scale": 4.0}


def stored(sequences):
    """What, times SCALES, gives these sequences."""
    return [Sequence(q * 2, k / 2, v / 4) for q, k, v in sequences]


def in_float32(sequences):
    return [Sequence(*(x.float() for x in each)) for each in sequences]


@given(problems(), page_sizes, rngs)
def test_write_then_attend_is_attention_over_the_written_cache(problem, page_size, rng):
    sequences, options = in_float32(problem[0]), problem[1]
    before, after = before_the_write(stored(sequences), page_size, rng)
    new = new_tokens(sequences)
    attended, *caches = ref.write_attention(before.q, *new, *before[1:], **SCALES, **options)
    assert_same(caches, after[1:3])
    assert_close(attended, dense(sequences, **options))


@given(problems(), page_sizes, rngs, st.integers(1, 3))
def test_padding_rows_are_not_written_and_attend_to_nothing(problem, page_size, rng, rows):
    sequences, options = problem
    before, after = before_the_write(sequences, page_size, rng)
    padded = [pad(x, (0, 0, 0, 0, 0, rows), value=1) for x in (before.q, *new_tokens(sequences))]
    (out, lse), *caches = ref.write_attention(*padded, *before[1:], **options)
    assert_same(caches, after[1:3])
    assert_close(out[:-rows], dense(sequences, **options).out)
    assert not out[-rows:].any() and lse[-rows:].isneginf().all()


@given(problems(), st.booleans())
def test_unpaged_attention_is_dense_attention_of_each_sequence(problem, scaled):
    sequences, options = problem
    parts = list(zip(*(stored(sequences) if scaled else sequences), strict=True))
    query_start, key_start = (ref.running_sum(int32(map(len, part))) for part in parts[:2])
    scales = SCALES if scaled else {}
    ours = ref.unpaged_attention(
        *map(torch.cat, parts), key_start, query_start, **scales, **options
    )
    assert_close(ours, dense(sequences, **options))


@given(problems(without=["kv_head_mapping"]), page_sizes, rngs, st.booleans(), st.data())
def test_latent_attention_takes_v_from_the_first_lanes_of_k(problem, page_size, rng, scaled, data):
    sequences, options = problem
    lanes = data.draw(st.integers(1, sequences[0].k.shape[2]))
    latent = [Sequence(q, k[:, :1], k[:, :1, :lanes]) for q, k, _ in sequences]
    q, k_cache, _, *batch = paged(stored(latent) if scaled else latent, page_size, rng)
    scales = {"q_scale": 0.5, "kv_scale": 2.0} if scaled else {}
    ours = ref.mla_attention(q, k_cache[:, :, 0], *batch, value_size=lanes, **scales, **options)
    assert_close(ours, dense(latent, **options))


def every_key_in_any_order(sequences, rng):
    lens = [len(each.k) for each in sequences for _ in each.q]
    indices = normal(rng, len(lens), 12).argsort(1)
    return indices.masked_fill(indices >= int32(lens)[:, None], -1)


@given(problems(), page_sizes, rngs)
def test_selecting_every_key_is_dense_attention(problem, page_size, rng):
    sequences, options = problem
    batch, indices = (
        paged(stored(sequences), page_size, rng),
        every_key_in_any_order(sequences, rng),
    )
    ours = ref.sparse_attention(*batch, topk_indices=indices, **SCALES, **options)
    assert_close(ours, dense(sequences, **options))


@given(problems(), page_sizes, rngs, st.integers(1, 8))
def test_the_order_of_selected_keys_does_not_matter(problem, page_size, rng, k):
    sequences, options = problem
    batch, indices = paged(sequences, page_size, rng), every_key_in_any_order(sequences, rng)[:, :k]
    in_order = ref.sparse_attention(*batch, topk_indices=indices.sort().values, **options)
    assert_close(ref.sparse_attention(*batch, topk_indices=indices, **options), in_order)


@given(problems(), page_sizes, rngs, st.sampled_from([*FP8, torch.int8]), st.booleans())
def test_scales_by_token_or_by_head_multiply_what_is_stored(
    problem, page_size, rng, dtype, by_head
):
    sequences, options = problem
    batch = paged(sequences, page_size, rng, padding=0)
    codes, scales = zip(*(ref.quantise_per_token(x, dtype) for x in batch[:3]), strict=True)
    scales = [1 + normal(rng, x.shape[-1]).abs() for x in scales] if by_head else scales
    real = [code.double() * scale[..., None] for code, scale in zip(codes, scales, strict=True)]
    ours = ref.paged_attention(
        *codes, *batch[3:], **dict(zip(SCALES, scales, strict=True)), **options
    )
    assert_close(ours, ref.paged_attention(*real, *batch[3:], **options))


@given(problems(decode=True, head_size=8), page_sizes, rngs)
def test_tgi_decodes_from_x_packed_caches(problem, page_size, rng):
    sequences, options = in_float32(problem[0]), problem[1]
    q, k, v, table, seq_lens, _ = paged(sequences, page_size, rng)
    ours = ref.tgi_decode(q, *ref.to_layout("x_packed", k, v), table, seq_lens, **options)
    assert_close(ours, dense(sequences, **options))


@given(problems(head_size=3), page_sizes, rngs, st.booleans(), st.booleans())
def test_the_tpu_layer_writes_unless_shared_then_attends(problem, page_size, rng, shared, scaled):
    sequences, options = in_float32(problem[0]), problem[1]
    held = stored(sequences) if scaled else sequences
    before, after = before_the_write(held, page_size, rng)
    padded = pad(after.block_table, (0, 0, 0, 1)), *(pad(x, (0, 1), value=1) for x in after[4:])
    batch = ref.TpuBatch(*padded, num_seqs=len(sequences))
    out, cache = ref.tpu_attention_layer(
        torch.cat([each.q for each in sequences]).flatten(1),
        *(x.flatten(1) for x in new_tokens(sequences)),
        *ref.to_layout("tpu", *(after if shared else before)[1:3]),
        batch,
        None if shared else ref.tpu_slices(batch, page_size),
        head_size=3,
        scales=(SCALES["k_scale"], SCALES["v_scale"]) if scaled else None,
        **options,
    )
    assert_same([cache], ref.to_layout("tpu", *after[1:3]))
    assert_close(out, dense(sequences, **options).out.flatten(1))


@given(problems(head_size=3), page_sizes, rngs)
def test_openvino_writes_then_attends_over_hnd_caches(problem, page_size, rng):
    sequences, options = problem
    before, after = before_the_write(sequences, page_size, rng)
    out, *caches = ref.openvino_attention(
        *(x.flatten(1) for x in (before.q, *new_tokens(sequences))),
        *ref.to_layout("hnd", *before[1:3]),
        ref.to_openvino_metadata(*before[3:], page_size),
        **options,
    )
    assert_same(caches, ref.to_layout("hnd", *after[1:3]))
    assert_close(out, dense(sequences, **options).out.flatten(1))


@given(sequence_lists(), page_sizes, rngs)
def test_openvino_metadata_and_a_block_table_convert_without_loss(sequences, page_size, rng):
    batch = paged(sequences, page_size, rng)
    metadata = ref.to_openvino_metadata(*batch[3:], page_size)
    table, seq_lens, query_start = ref.from_openvino_metadata(metadata)
    assert {field.dtype for field in metadata} == {torch.int32}
    assert_same((seq_lens, query_start), batch[4:])
    assert_same(ref.to_openvino_metadata(table, seq_lens, query_start, page_size), metadata)
    assert_close(ref.paged_attention(*batch._replace(block_table=table)), dense(sequences))
