"""Gated norms, the residual, RoPE on three axes and `norm_rope`, as a user meets them."""

import pytest
import torch

import oracle
from oracle import reference
from oracle.core import registry
from oracle.core.violation import Violation
from oracle.declare import UsageError, declaration
from oracle.tools.zoo import ENTRIES
from oracle.tools.zoo.faults import fused_norm, mrope
from oracle.tools.zoo.faults.fused_norm import ADD, GATED
from oracle.tools.zoo.faults.mrope import MAPPED, MROPE, NORM_ROPE
from tests.explain.planting import bench_for, explained, words
from tests.ops import around_right as right
from tests.support import first_violation, plan_of

OURS = [x for x in ENTRIES.values() if x.plain.body in (fused_norm.fused_norm, mrope.norm_and_turn)]
ROW = {"dtype": "bfloat16", "tokens": 2, "head_size": 48}
HEADS = {**ROW, "heads": (2, 1), "max_position": 30, "order": "random"}
IMAGES = {**HEADS, "sections": (4, 8, 12)}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


@pytest.mark.parametrize("entry", OURS, ids=lambda entry: entry.name)
def test_the_first_cases_tell_each_fault_from_each_honest_kernel(entry):
    assert (first_violation(entry.declared(), cases=60) is None) == (entry.kind is None)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("residual_keeps_x_alone", {**ROW, "given": ("residual",)}),
        ("squares_before_the_sum", {**ROW, "given": ("residual",)}),
        ("gate_always_last", {**ROW, "given": ("gate",), "gate_first": True}),
        ("gate_always_silu", {**ROW, "given": ("gate",), "activation": "sigmoid"}),
        ("sigmoid_overflows", {**ROW, "given": ("gate",), "large_gates": True}),
        ("groups_share_weights", {**ROW, "group_size": 16}),
        ("group_divided_by_width", {**ROW, "group_size": 16}),
        ("round_robin_as_interleaved", {**IMAGES, "section_style": "round_robin"}),
        ("time_section_one_too_long", IMAGES),
        ("height_and_width_swapped", {**IMAGES, "shuffled": True}),
        ("rope_before_norm", HEADS),
        ("norm_of_rotary_lanes", {**HEADS, "rotary_factor": 0.4}),
        ("norm_rope_ignores_k_eps", {**HEADS, "k_eps": 1e-3, "exponents": (-8, -8)}),
    ],
)
def test_a_fault_gets_its_cause(name, fields):
    entry = ENTRIES[name]
    assert explained(entry.plain, entry.hooks, fields).cause in entry.causes


def test_a_plain_mistake_is_named_beside_a_residual():
    fields = {**ROW, "given": ("residual",), "exponents": (-10, -10)}
    assert words(explained(ADD, {"eps": 0.0}, fields)).startswith("ignored-eps")
    assert explained(ADD, {"input": lambda s: s.x.float()}, fields).cause == "ignored-residual"


def summed_and_normed(x, weight, residual):
    total = x if residual is None else x + residual
    return right.norm_cast_before(total, weight, 1e-6), total


def stores_and_fills(x, weight, residual, out):
    out[:], residual[:] = summed_and_normed(x, weight, residual)


def stores_and_returns_its_arguments(x, weight, residual):
    x[:], residual[:] = summed_and_normed(x, weight, residual)
    return x, residual


def takes_none(x, weight, residual=None):
    return summed_and_normed(x, weight, residual)


@pytest.mark.parametrize("form", [stores_and_fills, stores_and_returns_its_arguments, takes_none])
def test_each_way_of_yielding_the_sum_passes(form):
    kernel = oracle.kernel("rms_norm")(form)
    assert first_violation(kernel, cases=30) is None
    given = {plan_of(kernel).case(index).given for index in range(12)}
    assert given == ({("residual",), ()} if form is takes_none else {("residual",)})


@pytest.mark.parametrize(
    ("hooks", "kind"),
    [({"stores": False}, "wrong value"), ({"done": lambda s: s.x.zero_()}, "stray write")],
)
def test_the_sum_must_be_yielded_and_x_is_no_scratch(hooks, kind):
    caller = bench_for(ADD, hooks)
    with pytest.raises(Violation) as caught:
        caller.call(caller.op.build(caller.op.case_type(**ROW, given=("residual",))))
    assert caught.value.kind == kind


def test_out_has_strides_of_its_own():
    def fills_as_if_dense(x, weight, residual, out):
        stores_and_fills(x, weight, residual, out.as_strided(out.shape, (out.shape[1], 1)))

    assert first_violation(oracle.kernel("rms_norm")(fills_as_if_dense)).kind == "stray write"


def test_a_kernel_that_names_no_new_feature_meets_none():
    norms, turns = plan_of(right.norm_cast_before), plan_of(right.rope_in_float32)
    for index in range(30):
        assert set(norms.op.build(norms.case(index)).tensors) == {"x", "weight"}
        assert turns.op.build(turns.case(index)).positions.dim() == 1
    assert "does not name" in norms.op.refusal(norms.case(0).but(group_size=1))
    assert "does not name" in turns.op.refusal(turns.op.case_type(**IMAGES))


def test_a_map_agrees_with_the_sections_if_a_kernel_names_both():
    def agrees(s):
        assert s.axis_map.tolist() == mrope.deal(s.sections, s.section_style).tolist()

    both = MROPE.but("axis_map").function({"start": agrees})
    assert first_violation(oracle.kernel("rope")(both), cases=30) is None


@pytest.mark.parametrize(
    ("plain", "fields", "complaint"),
    [
        (GATED, {**ROW, "group_size": 5}, "group_size 5 does not divide the width 48"),
        (GATED, {**ROW, "group_size": 0}, "group_size 0 does not divide"),
        (GATED, {**ROW, "activation": "gelu"}, "unknown activation"),
        (MROPE, {**ROW, "heads": [1, 1], "sections": [8, 8, 9]}, "sum to the 24 pairs"),
        (MAPPED, {**ROW, "heads": [1, 1], "section_style": "rows"}, "unknown section_style"),
        (NORM_ROPE, {**ROW, "heads": [1, 1], "eps": -1.0}, "eps is negative"),
        (GATED.but(without="gate"), ROW, "name `gate` as well"),
        (MROPE.but(without="sections"), ROW, "how to read `sections`"),
    ],
)
def test_bad_input_is_named(plain, fields, complaint):
    with pytest.raises(UsageError, match=complaint):
        registry.bind(declaration(oracle.kernel(plain.op)(plain.function({})))).parse(fields)


def test_verify_judges_a_gated_norm_with_a_residual():
    x, residual, gate = (normal(3, 64, seed=n) for n in range(3))
    given = {"x": x, "weight": normal(64), "residual": residual, "gate": gate, "group_size": 16}
    result = reference.rms_norm(**given, eps=1e-6).bfloat16(), x + residual
    assert oracle.verify("rms_norm", result, **given).share <= 1
    with pytest.raises(AssertionError, match="applied after the norm"):
        oracle.verify("rms_norm", result, **given, gate_first=True)
    with pytest.raises(AssertionError, match="residual is x alone"):
        oracle.verify("rms_norm", (result[0], x.clone()), **given)
    with pytest.raises(UsageError, match="group_size 24 does not divide the width 64"):
        oracle.verify("rms_norm", result, **given | {"group_size": 24})


def turning(positions):
    q, k = normal(3, 4, 80), normal(3, 2, 80, seed=1)
    table = reference.rope_table(50, 32, base=10)
    return {"q": q, "k": k, "positions": torch.tensor(positions), "cos_sin": table}


def test_verify_judges_a_norm_and_a_rotation_on_three_axes():
    given = turning([[9, 9, 9], [9, 20, 31], [9, 49, 2]])
    given |= {"q_weight": normal(80, seed=2), "k_weight": normal(80, seed=3), "eps": 1e-5}
    axes = {"sections": (6, 5, 5), "section_style": "interleaved"}
    result = [x.bfloat16() for x in reference.norm_rope(**given, **axes)]
    axis_map = torch.tensor(reference.section_axes(**axes))
    assert oracle.verify("norm_rope", result, **given, **axes).share <= 1
    assert oracle.verify("norm_rope", result, **given, axis_map=axis_map).share <= 1
    with pytest.raises(AssertionError, match='style "interleaved"'):
        oracle.verify("norm_rope", result, **given, sections=[6, 5, 5])
    for wrong, complaint in [
        ({"sections": (6, 5, 4)}, "sum to the 16 pairs"),
        ({"sections": ()}, "sum to the 16 pairs"),
        ({"sections": 16}, "three ints"),
        ({"axis_map": axis_map + 1}, "0, 1 or 2"),
        ({"axis_map": axis_map, "sections": (6, 5, 5)}, "disagree"),
        ({}, r"positions must be \[3\] without sections"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            oracle.verify("norm_rope", result, **given, **wrong)


def test_verify_judges_a_rotation_with_a_write():
    given = turning([9, 0, 41]) | {"value": normal(3, 2, 80, seed=2)}
    given |= {"k_cache": normal(4, 8, 2, 80), "v_cache": normal(4, 8, 2, 80, seed=1)}
    given["slots"] = torch.tensor([30, -1, 2])
    after = {name: x.clone() for name, x in given.items()}
    right.rope_write(**after, interleaved=False, k_scale=1.0, v_scale=1.0)
    result = [after[name] for name in ("q", "k", "k_cache", "v_cache")]
    assert oracle.verify("rope_write", result, **given).share <= 1
    after["k_cache"].flatten(0, 1)[[30, 2]] = given["k"][[0, 2]]
    with pytest.raises(AssertionError, match="gets k before it is rotated"):
        oracle.verify("rope_write", result, **given)
    after["v_cache"][1, 1] = 0
    with pytest.raises(AssertionError, match=r"v_cache\[1, 1"):
        oracle.verify("rope_write", result, **given)
