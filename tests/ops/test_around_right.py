"""The ops around attention accuse no right kernel, and refuse bad input."""

import math
from random import Random

import numpy as np
import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.sizes import Size
from oracle.declare import HAZARDS, UsageError, declaration
from oracle.engine.discovery import kernels_of
from oracle.reference import rope_table
from tests.ops import around_right as right
from tests.support import first_violation, plan_of

KERNELS = list(kernels_of(right)[0])


@pytest.mark.parametrize("name", KERNELS)
def test_a_right_kernel_passes(name):
    assert first_violation(getattr(right, name), cases=40) is None


@pytest.mark.parametrize("name", ["merge", "rope_write", "copy", "gather", "query_lens_in_int32"])
def test_a_kernel_that_waives_every_hazard_meets_none(name):
    right_kernel = declaration(getattr(right, name))
    plan = plan_of(oracle.kernel(right_kernel.op, assumes=HAZARDS)(right_kernel.function))
    for case in map(plan.case, range(150)):
        assert plan.op.refusal(plan.op.parse(case.to_json())) is None
        assert not any(condition.waiver for condition in plan.op.conditions(case))


@pytest.mark.parametrize("layout", ["flat", "head_major", "tpu_packed", "hnd_paired"])
def test_pages_are_copied_along_the_layouts_own_axis(layout):
    @oracle.kernel("copy_pages", layout=layout, page_sizes=[3, 16], assumes=["small_pool"])
    def copy(source, target, pairs, page_size):
        if layout == "flat":
            source, target = (x.unflatten(0, (-1, page_size)) for x in (source, target))
        if layout == "head_major":
            source, target = source.transpose(0, 1), target.transpose(0, 1)
        target[pairs[:, 1]] = source[pairs[:, 0]]

    assert first_violation(copy, cases=20) is None


def test_a_list_of_shards_arrives_in_the_kernels_framework():
    @oracle.kernel("cp_gather", framework="numpy")
    def gather(shards):
        whole = np.empty_like(np.concatenate(shards))
        for rank, shard in enumerate(shards):
            whole[rank :: len(shards)] = shard
        return whole

    assert first_violation(gather, cases=30) is None


def test_copies_are_portable():
    """Targets are distinct and, within one cache, none is a source."""
    plan, kinds = plan_of(right.copy), set()
    for index in range(60):
        case = plan.case(index)
        sources, targets = (set(pages.tolist()) for pages in plan.op.build(case).pairs.T)
        assert len(targets) == case.pairs
        assert case.larger or not sources & targets
        kinds.add((case.larger is None, len(sources) < len(targets)))
    assert len(kinds) == 4


def test_a_table_of_angles_is_one_of_rotations():
    plan = plan_of(right.rope_in_float32)
    for index in range(20):
        table = plan.op.build(plan.case(index)).table
        cos, sin = table.rows.chunk(2, 1)
        torch.testing.assert_close(cos.square() + sin.square(), torch.ones_like(cos))
        assert not sin[table.known == 0].any()


def test_every_threshold_of_the_page_size_is_drawn_with_its_neighbours():
    op, rng = plan_of(right.page_size).op, Random(0)
    drawn = {op.generate(rng, {}, Size(1, 1)).max_model_len for _ in range(2400)}
    assert {2**power + side for power in range(7, 15) for side in (-1, 0, 1)} <= drawn


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def test_verify_judges_a_merge():
    lse_a, lse_b = normal(5, 2).float(), normal(5, 3).float()[:, :2]
    lse_b[0] = -math.inf
    states = {"out_a": normal(5, 2, 8), "lse_a": lse_a, "out_b": -normal(5, 2, 8), "lse_b": lse_b}
    assert oracle.verify("merge_states", right.merged(**states), **states).share <= 1
    with pytest.raises(AssertionError, match='lse_base="e"'):
        oracle.verify("merge_states", right.merged(**states), lse_base=2, **states)
    with pytest.raises(UsageError, match="lse_a has the shape"):
        oracle.verify("merge_states", states["out_a"], **states | {"lse_a": lse_a.T})


def test_verify_judges_a_norm():
    x, weight = normal(3, 100), normal(100)
    out = right.norm_cast_before(x, weight, 1e-5)
    assert oracle.verify("rms_norm", out, x=x, weight=weight, eps=1e-5).share <= 1
    with pytest.raises(AssertionError, match="weight_offset=0"):
        oracle.verify("rms_norm", out, x=x, weight=weight, eps=1e-5, weight_offset=1)


def test_verify_judges_a_rotation():
    given = {"q": normal(3, 4, 80), "k": normal(3, 2, 80), "positions": torch.tensor([9, 0, 70])}
    given["cos_sin"] = rope_table(71, 32)
    turned = right.rope_in_the_dtype(**given, interleaved=False)
    assert oracle.verify("rope", turned, **given).share <= 1
    with pytest.raises(AssertionError, match="although `interleaved` is true"):
        oracle.verify("rope", turned, **given, interleaved=True)
    with pytest.raises(UsageError, match="outside cos_sin"):
        oracle.verify("rope", turned, **given | {"cos_sin": rope_table(70, 32)})
    with pytest.raises(UsageError, match="clones"):
        oracle.verify("rope", (given["q"], given["k"]), **given)


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("merge", {"tokens": 2**30}, "number of elements"),
        ("merge", {"empty": ["c"]}, "empty side"),
        ("norm_cast_before", {"head_size": 2**40}, "head_size"),
        ("rope_in_float32", {"max_position": 2**40}, "max_position"),
        ("rope_write", {"rotary_factor": 2}, "rotary_factor"),
        ("copy", {"pairs": 2**40}, "pairs"),
        ("copy", {"min_page": 2**34}, "last page"),
        ("split", {"rank": 99}, "rank is 99"),
        ("query_lens_in_int32", {"query_lens": [3, -1]}, "shortest sequence"),
        ("min_page_size", {"max_seqs": 2**17 + 1}, "max_seqs"),
        ("page_bytes", {"bits": 3}, "divide 32"),
    ],
)
def test_a_case_beyond_the_limits_is_refused(name, changes, complaint):
    plan = plan_of(getattr(right, name))
    with pytest.raises(UsageError, match=complaint):
        plan.op.parse(plan.case(0).to_json() | changes)


@pytest.mark.parametrize(
    ("op", "function", "options", "complaint"),
    [
        ("rope", lambda q, k, cos_sin: None, {}, "must take positions"),
        ("copy_pages", lambda target, pairs: None, {}, "must take source"),
        ("cp_query_lens", lambda query_lens: None, {"cp_mode": "zigzag"}, "round robin only"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(op, function, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        registry.bind(declaration(oracle.kernel(op, **options)(function)))
