"""Writing, quantising and copying, in every layout."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import (
    FP8,
    Sequence,
    assert_close,
    assert_same,
    at_most,
    dense,
    normal,
    page_sizes,
    paged,
    problems,
    rngs,
    sequence_lists,
    writes,
)

FLOAT32_ROUNDING = 2.0**-22
layouts = st.sampled_from(sorted(ref.LAYOUTS))
scales = st.floats(2**-10, 2**10)
floats = st.lists(st.floats(width=32, allow_nan=False), min_size=1).map(torch.tensor)
quantised = st.sampled_from([*FP8, torch.int8])


def shape_of(cache):
    return ref.CacheShape(*cache.shape, cache.itemsize)


def relative_rounding(dtype):
    """2^-4 for e4m3 and 2^-3 for e5m2, and float32's rounding of the scale and the quotient."""
    return torch.finfo(dtype).eps / 2 + FLOAT32_ROUNDING


@given(layouts, writes(head_size=16))
def test_a_round_trip_through_any_layout_keeps_every_bit(layout, write):
    tensors = ref.to_layout(layout, write.k_cache, write.v_cache)
    back = ref.from_layout(layout, tensors, shape_of(write.k_cache))
    assert_same(back, (write.k_cache, write.v_cache))
    assert_same(ref.to_layout(layout, *back), tensors)


@given(layouts, writes(dtypes=[torch.float32], head_size=8))
def test_conversion_commutes_with_writing(layout, write):
    tensors, shape = ref.to_layout(layout, write.k_cache, write.v_cache), shape_of(write.k_cache)
    for view, rows in zip(ref.LAYOUTS[layout].views(shape, *tensors), write[:2], strict=True):
        for slot, row in zip(write.slots.tolist(), rows, strict=True):
            if slot >= 0:
                view[divmod(slot, shape.page_size)] = row.reshape(view.shape[2:])
    assert_same(tensors, ref.to_layout(layout, *ref.cache_write(*write)))


@given(layouts, writes(head_size=16), st.data())
def test_conversion_commutes_with_page_copies(layout, write, data):
    caches, page = write[2:4], st.integers(0, len(write.k_cache) - 1)
    pairs = data.draw(st.lists(st.tuples(page, page), max_size=4))
    axis = 1 if layout in ("head_major", "nhd_stacked", "hnd_stacked") else 0
    tensors = ref.to_layout(layout, *caches)
    for tensor in tensors:
        pages = tensor.movedim(axis, 0).unflatten(0, (len(write.k_cache), -1))
        pages[:] = ref.copy_pages(pages, pages, pairs)
    assert_same(tensors, ref.to_layout(layout, *ref.copy_layer_pages([caches], pairs)[0]))


@given(layouts, problems(head_size=4), page_sizes, rngs)
def test_conversion_commutes_with_attention(layout, problem, page_size, rng):
    sequences, options = [Sequence(*(x.float() for x in each)) for each in problem[0]], problem[1]
    q, k, v, *batch = paged(sequences, page_size, rng)
    views = ref.LAYOUTS[layout].views(shape_of(k), *ref.to_layout(layout, k, v))
    ours = ref.paged_attention(q, *(view.flatten(3) for view in views), *batch, **options)
    assert_close(ours, dense(sequences, **options))


@given(writes(), scales, scales)
def test_read_after_write_returns_the_quantised_input(write, k_scale, v_scale):
    caches, kept = ref.cache_write(*write, k_scale=k_scale, v_scale=v_scale), write.slots >= 0
    for cache, rows, scale in zip(caches, write[:2], (k_scale, v_scale), strict=True):
        expected = ref.quantise(rows[kept], cache.dtype, scale)
        assert_same(cache.flatten(0, 1)[write.slots[kept]], expected)


@given(writes())
def test_untouched_slots_keep_their_bits(write):
    for after, before in zip(ref.cache_write(*write), write[2:4], strict=True):
        others = ~torch.isin(torch.arange(before.shape[:2].numel()), write.slots)
        assert_same(after.flatten(0, 1)[others], before.flatten(0, 1)[others])


@given(writes())
def test_writing_is_idempotent(write):
    once = ref.cache_write(*write)
    assert_same(ref.cache_write(write.key, write.value, *once, write.slots), once)


@given(writes(), rngs, st.integers(1, 6))
def test_tokens_may_be_written_in_any_order_and_any_batches(write, rng, batch_size):
    caches = write[2:4]
    for rows in torch.randperm(len(write.slots), generator=rng).split(batch_size):
        caches = ref.cache_write(write.key[rows], write.value[rows], *caches, write.slots[rows])
    assert_same(caches, ref.cache_write(*write))


@given(sequence_lists(), page_sizes, rngs)
def test_slices_expand_to_the_new_tokens_slots_and_never_cross_a_page(sequences, page_size, rng):
    batch = paged(sequences, page_size, rng)
    slices, count = ref.tpu_slices(ref.TpuBatch(*batch[3:], len(sequences)), page_size)
    expected = [
        pages[j // page_size] * page_size + j % page_size
        for pages, (q, k, _) in zip(batch.block_table.tolist(), sequences, strict=True)
        for j in range(len(k) - len(q), len(k))
    ]
    used = slices.T[:count].tolist()
    expanded = [(row + i, slot + i) for slot, row, length in used for i in range(length)]
    assert expanded == list(enumerate(expected))
    assert all(0 < length <= page_size - slot % page_size for slot, _, length in used)
    assert slices.shape == (3, ref.tpu_max_slices(len(expected), len(sequences), page_size))
    assert slices.dtype == torch.int32 and not slices[:, count:].any()


@given(floats, quantised, scales)
def test_quantising_is_monotone_and_saturates(x, dtype, scale):
    codes = ref.quantise(x.sort().values, dtype, scale).double()
    assert codes.isfinite().all() and (codes.diff() >= 0).all()


@given(floats, quantised, scales)
def test_quantising_is_odd_but_for_int8s_extra_code(x, dtype, scale):
    plus, minus = (ref.quantise(each, dtype, scale).double() for each in (x, -x))
    if dtype == torch.int8:
        plus, minus = plus.clamp(min=-127), minus.clamp(min=-127)
    assert torch.equal(minus, -plus)


@given(st.sampled_from(FP8), scales, st.data())
def test_fp8_keeps_normal_values_within_its_unit_roundoff(dtype, scale, data):
    in_range = st.floats(torch.finfo(dtype).tiny, torch.finfo(dtype).max)
    x = scale * torch.tensor(data.draw(st.lists(in_range, min_size=1)))
    back = ref.dequantise(ref.quantise(x, dtype, scale), scale)
    assert ((back - x).abs() <= relative_rounding(dtype) * x).all()


@given(rngs, quantised, scales)
def test_a_per_token_scale_takes_each_rows_peak_to_the_largest_code(rng, dtype, size):
    x = size * normal(rng, 3, 2, 8).float()
    x[..., 0] = -9 * size
    codes, scale = ref.quantise_per_token(x, dtype)
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    assert_close(scale / size, torch.full((3, 2), max(9 / largest, 1e-6 / size)))
    assert_same(codes, ref.quantise(x * (1 / scale[..., None]), dtype))


@given(rngs, scales, st.booleans())
def test_openvinos_uint8_rows_come_back_within_half_a_step(rng, size, constant):
    x = (size * normal(rng, 3, 2, 1 if constant else 7)).float().double().expand(3, 2, 7)
    step = (x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)) / 255
    error = (ref.from_openvino_u8(ref.to_openvino_u8(x)) - x).abs()
    assert at_most(error, step / 2 + 2 * FLOAT32_ROUNDING * x.abs().amax(-1, keepdim=True))


@given(rngs, scales)
def test_an_fp8_latent_row_quantises_each_group_and_keeps_the_rotary_lanes(rng, size):
    x = (size * normal(rng, 2, 3, 576)).bfloat16()
    back = ref.from_mla_fp8(ref.to_mla_fp8(x))
    assert_same(back[..., 512:], x[..., 512:].double())
    for group, ours in zip(x.float().split(128, -1)[:4], back.split(128, -1), strict=False):
        scale = group.abs().amax(-1) / 448
        assert_close(ours, ref.dequantise(ref.quantise(group, torch.float8_e4m3fn, scale), scale))
