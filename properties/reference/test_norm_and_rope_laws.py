"""QK norm and rotary position embedding."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import assert_close, assert_same, normal, rngs, writes

epsilons = st.floats(1e-8, 1)
variants = st.sampled_from(["cast_after", "cast_before", "gemma"])
positions = st.lists(st.integers(0, 99), min_size=3, max_size=3).map(torch.tensor)


@st.composite
def norm_inputs(draw):
    rng, width = draw(rngs), draw(st.integers(1, 9))
    return normal(rng, 3, 2, width), normal(rng, width)


@st.composite
def rope_inputs(draw):
    rotary_size, base = 2 * draw(st.integers(1, 4)), draw(st.floats(2, 1e6))
    x = normal(draw(rngs), 3, 2, rotary_size + draw(st.integers(0, 3)))
    return x, ref.rope_table(200, rotary_size, base=base, dtype=torch.float64)


@given(norm_inputs(), epsilons)
def test_rows_are_normalised_alone(inputs, eps):
    x, weight = inputs
    alone = torch.stack([ref.rms_norm(row, weight, eps=eps) for row in x.flatten(0, 1)])
    assert_close(ref.rms_norm(x, weight, eps=eps), alone.reshape(x.shape))


@given(norm_inputs(), epsilons, st.floats(-100, 100))
def test_a_layer_norm_is_torchs_whatever_is_added_to_a_row(inputs, eps, shift):
    x, weight = inputs
    expected = torch.nn.functional.layer_norm(x, weight.shape, weight, -weight, eps)
    assert_close(ref.layer_norm(x + shift, weight, -weight, eps=eps), expected)


@given(norm_inputs(), epsilons)
def test_a_zero_row_stays_zero(inputs, eps):
    x, weight = inputs
    assert not ref.rms_norm(0 * x, weight, eps=eps).any()


@given(norm_inputs(), epsilons, variants)
def test_the_norm_is_odd(inputs, eps, variant):
    x, weight = inputs
    assert_same(ref.rms_norm(-x, weight, eps=eps), -ref.rms_norm(x, weight, eps=eps))
    x, options = x.bfloat16(), {"weight": weight.bfloat16(), "eps": eps, "variant": variant}
    assert_same(ref.rounded_rms_norm(-x, **options), -ref.rounded_rms_norm(x, **options))


@given(norm_inputs(), st.floats(1e-30, 1e30))
def test_without_eps_a_rows_size_does_not_matter(inputs, a):
    x, weight = inputs
    assert_close(ref.rms_norm(a * x, weight, eps=0), ref.rms_norm(x, weight, eps=0))


@given(norm_inputs(), epsilons)
def test_the_mean_square_becomes_m_over_m_plus_eps(inputs, eps):
    x, weight = inputs
    unit, m = ref.rms_norm(x, torch.ones_like(weight), eps=eps), x.square().mean(-1)
    assert_close(unit.square().mean(-1), m / (m + eps))


@given(norm_inputs(), epsilons)
def test_gemma_is_cast_after_with_one_added_to_the_weight(inputs, eps):
    x, weight = (each.float() for each in inputs)
    gemma = ref.rounded_rms_norm(x, weight, eps=eps, variant="gemma")
    assert_same(gemma, ref.rounded_rms_norm(x, 1 + weight, eps=eps, variant="cast_after"))
    assert_close(gemma, ref.rms_norm(x, weight, eps=eps, weight_offset=1).float())


@given(norm_inputs(), epsilons)
def test_the_cast_orders_agree_in_float32(inputs, eps):
    x, weight = (each.float() for each in inputs)
    after = ref.rounded_rms_norm(x, weight, eps=eps, variant="cast_after")
    assert_same(ref.rounded_rms_norm(x, weight, eps=eps, variant="cast_before"), after)


@given(norm_inputs(), epsilons, variants)
def test_heads_may_lie_side_by_side(inputs, eps, variant):
    x, weight = inputs
    options = {"eps": eps, "variant": variant}
    apart, joined = ref.rounded_qk_norm(x, x.flatten(1), weight, weight, **options)
    assert_same(apart.flatten(1), joined)


@given(rope_inputs(), st.booleans())
def test_position_zero_is_the_identity(inputs, interleaved):
    x, table = inputs
    assert_close(ref.rope(x, torch.zeros(3).long(), table, interleaved=interleaved), x)


@given(rope_inputs(), positions)
def test_each_pair_keeps_its_length_and_later_lanes_pass_through(inputs, m):
    (x, table), size = inputs, inputs[1].shape[1]
    out = ref.rope(x, m, table)
    assert_close(*(torch.hypot(*each[..., :size].chunk(2, -1)) for each in (out, x)))
    assert_same(out[..., size:], x[..., size:])


@given(rope_inputs(), positions, positions, st.booleans())
def test_rotations_add(inputs, m, n, interleaved):
    (x, table), style = inputs, {"interleaved": interleaved}
    twice = ref.rope(ref.rope(x, m, table, **style), n, table, **style)
    assert_close(twice, ref.rope(x, m + n, table, **style))


@given(rope_inputs(), positions, positions, positions)
def test_a_logit_depends_only_on_the_distance(inputs, m, n, shift):
    (q, table), k = inputs, inputs[0].flip(0, 1, 2)
    here, there = (ref.rope(q, m + s, table) * ref.rope(k, n + s, table) for s in (0, shift))
    assert_close(here.sum(-1), there.sum(-1))


@given(rope_inputs(), positions)
def test_the_two_styles_differ_by_a_permutation_of_lanes(inputs, m):
    (x, table), size = inputs, inputs[1].shape[1]
    lanes = [*range(0, size, 2), *range(1, size, 2), *range(size, x.shape[2])]
    interleaved = ref.rope(x, m, table, interleaved=True)
    assert_close(interleaved[..., lanes], ref.rope(x[..., lanes], m, table))


@given(
    writes(head_size=5),
    rngs,
    st.sampled_from([{}, {"interleaved": True}]),
    st.sampled_from([{}, {"k_scale": 0.3, "v_scale": 2.0}]),
)
def test_the_fused_op_rotates_q_and_k_then_writes_k_and_the_plain_v(write, rng, style, scales):
    q, k = normal(rng, len(write.key), 4, 5), write.key.bfloat16()
    turn = torch.randint(9, (len(k),), generator=rng), ref.rope_table(9, 4)
    q_out, k_out = ref.rope(q, *turn, **style), ref.rope(k, *turn, **style)
    caches = ref.cache_write(k_out.bfloat16(), *write[1:], **scales)
    assert_same(ref.rope_write(q, k, *write[1:], *turn, **style, **scales), (q_out, k_out, *caches))


@given(norm_inputs(), epsilons, st.integers(1, 3))
def test_each_group_is_a_norm_of_its_own(inputs, eps, groups):
    x, weight = inputs
    parts = [(x * (n + 1), weight + n) for n in range(groups)]
    whole = (torch.cat(each, -1) for each in zip(*parts, strict=True))
    apart = torch.cat([ref.rms_norm(*each, eps=eps) for each in parts], -1)
    assert_close(ref.rms_norm(*whole, eps=eps, group_size=len(weight)), apart)


@given(norm_inputs(), epsilons, st.sampled_from(["silu", "sigmoid"]))
def test_a_gate_multiplies_the_sum_or_its_norm(inputs, eps, activation):
    (x, weight), residual, gate = inputs, inputs[0].flip(0), 30 * inputs[0].flip(1)
    factor = getattr(torch.nn.functional, activation)(gate)
    fused = {"eps": eps, "residual": residual, "gate": gate, "activation": activation}
    first, last = (ref.rms_norm(x, weight, gate_first=each, **fused) for each in (True, False))
    assert_close(first, ref.rms_norm((x + residual) * factor, weight, eps=eps))
    assert_close(last, ref.rms_norm(x + residual, weight, eps=eps) * factor)


@given(st.tuples(*[st.integers(0, 9)] * 3), st.sampled_from(["blocks", "round_robin"]))
def test_each_axis_gets_its_section_of_pairs(sections, style):
    assert tuple(map(ref.section_axes(sections, style).count, range(3))) == sections


@given(st.integers(0, 9))
def test_equal_sections_take_turns_alike_in_both_styles(count):
    for style in ("interleaved", "round_robin"):
        assert ref.section_axes((count,) * 3, style) == [0, 1, 2] * count


@given(rope_inputs(), st.tuples(positions, positions, positions), rngs, st.booleans())
def test_three_axes_are_three_rotations_that_each_keep_their_pairs(inputs, rows, rng, interleaved):
    (x, table), style = inputs, {"interleaved": interleaved}
    axis_map = torch.randint(3, (table.shape[1] // 2,), generator=rng)
    stepwise = x
    for axis, row in enumerate(rows):
        own = torch.where((axis_map == axis).repeat(2), table, table[0])
        stepwise = ref.rope(stepwise, row, own, **style)
    assert_close(ref.rope(x, torch.stack(rows), table, axis_map=axis_map, **style), stepwise)


@given(rope_inputs(), positions, epsilons)
def test_without_weights_the_norm_and_the_rotation_commute(inputs, m, eps):
    (x, table), ones = inputs, torch.ones(inputs[0].shape[2])
    fused, _ = ref.norm_rope(x, x, ones, -ones, m, table, eps=eps)
    assert_close(fused, ref.rms_norm(ref.rope(x, m, table), ones, eps=eps))
