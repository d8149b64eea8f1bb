"""The kinds of input that every op draws: each shows its fault, and accuses no right kernel."""

from random import Random

import pytest
import torch
from jaxtyping import Float, Float32
from torch import Tensor

import oracle
from oracle.core import alignment, far, registry
from oracle.core.results import MATCHES, Trial
from oracle.core.sizes import Size
from oracle.declare import UsageError, declaration
from oracle.engine.worker import redeclared, trials
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import Torch
from oracle.tools import zoo
from tests.support import norm, plan_of

LARGE = Size(9000, 2**22)


def run(plan, case):
    runner = Runner(Torch("cpu"), lambda _: None)
    return trials.attempt(plan, runner, Trial(MATCHES, case.to_json()), lambda _: None)


def small_cases(plan, count=40):
    rng, size = Random(0), Size(100, 2**18)
    return (plan.op.draw(rng, random_config(rng, plan.op), size) for _ in range(count))


def far_case(op, turn=0, size=LARGE):
    rng = Random(turn)
    return far.draw(op, rng, [random_config(rng, op) for _ in range(30)], size, turn)


def needs(plan, case):
    """The conditions without which a failing case passes."""
    assert run(plan, case).status == "failed"
    return {x.name for x in plan.op.conditions(case) if run(plan, x.without).status == "passed"}


@oracle.op(rows=oracle.axis(batch=True), width=[64, 4096])
def gained(
    x: Float[Tensor, "rows width"], gain: Float[Tensor, " width"], lse: Float32[Tensor, " rows"]
) -> Float[Tensor, "rows width"]:
    return x * gain * lse[:, None].sigmoid()


def gain_of(x, gain, lse):
    return (x.float() * gain.float() * lse[:, None].sigmoid()).to(x.dtype)


@pytest.mark.parametrize(
    ("fault", "need"),
    [
        ("weight_read_in_the_dtype", "weight_dtype"),
        ("float32_residual_rounded", "residual_dtype"),
        ("cos_sin_read_as_float32", "weight_dtype"),
        ("sinks_read_as_float32", "weight_dtype"),
        ("conv_bias_read_in_the_dtype", "weight_dtype"),
        ("declared_half_sums_overflow", "extreme_values"),
        ("declared_half_squares_overflow", "extreme_values"),
        ("idle_q_scale_applied", "idle_q_scale"),
        ("idle_v_scale_applied", "idle_v_scale"),
        ("maximum_starts_from_scratch", "large_leftovers"),
        ("key_in_whole_vectors", "unaligned_key"),
    ],
)
def test_a_fault_is_found_soon_and_needs_its_kind_of_input(fault, need):
    plan = plan_of(getattr(zoo, fault))
    failing = (x for x in small_cases(plan, 80) if run(plan, x).status == "failed")
    assert need in needs(plan, next(failing))


@pytest.mark.parametrize(
    "honest",
    ["gated_norm_in_mixed_dtypes", "norm_rope_in_mixed_dtypes", "idle_q_scale_ignored"],
)
def test_a_right_kernel_passes_in_every_dtype_and_scale_that_it_lists(honest):
    plan = plan_of(getattr(zoo, honest))
    cases = list(small_cases(plan, 24))
    assert {run(plan, case).status for case in cases} == {"passed"}
    assert set(plan.op.weight_dtypes.goals) <= set().union(*map(plan.reached, cases))


@pytest.mark.parametrize(
    ("fault", "need"),
    [
        ("x_offset_int32", "far_x"),
        ("out_offset_uint32", "far_out"),
        ("scratch_offset_int32", "far_scratch"),
        ("q_offset_uint32", "far_q"),
        ("value_offset_int32", "far_key"),
        ("part_offset_int32", "far_outs"),
        ("conv_x_offset_int32", "far_x"),
    ],
)
def test_the_first_far_case_shows_an_offset_in_32_bits(fault, need):
    plan = plan_of(getattr(zoo, fault))
    case = far_case(plan.op)
    without = next(x.without for x in plan.op.conditions(case) if x.name == need)
    assert [run(plan, x).status for x in (case, without)] == ["failed", "passed"]


@pytest.mark.parametrize("interpreted", [False, True])
def test_even_a_quick_plan_reaches_past_2_to_the_32(interpreted):
    plan = Plan(registry.bind(declaration(zoo.x_offset_int32)), "quick", 0, interpreted)
    assert "activations past 2^32" in plan.reached(plan.case(next(iter(plan.far))))


@pytest.mark.parametrize("complains", [False, True])
def test_a_kernel_may_take_its_output_to_be_contiguous(complains):
    @oracle.kernel("rms_norm")
    def flat(x, weight, eps, out):
        if complains and not out.is_contiguous():
            raise oracle.UsageError("out must be contiguous")
        out.view(-1).copy_(norm(x, weight, eps).flatten())

    plan = plan_of(flat)
    outcome = run(plan, far_case(plan.op))
    assert (outcome.status, outcome.traits) == ("passed", {"strided_outputs": False})


@pytest.mark.parametrize("waiver", ["small_tensors", "dense_inputs"])
def test_a_waiver_keeps_the_far_rows_away(waiver):
    op = plan_of(oracle.kernel("rms_norm", assumes=[waiver])(norm)).op
    assert not far_case(op).huge
    assert "assumes" in op.refusal(far_case(plan_of(oracle.kernel("rms_norm")(norm)).op))


@pytest.mark.parametrize("wrong", [None, 0, 41, -1])
def test_any_wrong_copy_of_repeated_rows_is_found(wrong):
    @oracle.kernel(gained, width=[64])
    def kernel(x, gain, lse):
        out = gain_of(x, gain, lse)
        if wrong is not None and len(x) > 100:
            out[wrong] = torch.nan
        return out

    plan = plan_of(kernel)
    case = next(small_cases(plan)).having(rows=3).but(views={}, repeated_past=2**16)
    assert run(plan, case).status == ("passed" if wrong is None else "failed")


@pytest.mark.parametrize("kernel", ["sinks_in_any_dtype", "norm_rope_in_mixed_dtypes"])
def test_a_gpu_gets_a_real_batch_that_a_right_kernel_passes(kernel):
    plan, on_gpu = (
        plan_of(getattr(zoo, kernel)),
        registry.bind(declaration(getattr(zoo, kernel)), "cuda"),
    )
    case = far_case(on_gpu, size=Size(133_000, 2**26))
    assert case.repeated_past >= 2**31 and not on_gpu.refusal(case)
    few = next(small_cases(plan)).but(repeated_past=2**15)
    assert run(plan, few).status == "passed"


def test_a_signature_tells_weights_from_activations():
    op = plan_of(oracle.kernel(gained)(gain_of)).op
    assert (op.weight_names, op.untested()) == (["gain"], ["weight_dtypes"])
    assert list(op.activations(next(small_cases(plan_of(oracle.kernel(gained)(gain_of)))))) == [
        "out",
        "x",
    ]


def test_a_kernel_gets_only_the_dtypes_that_it_lists_and_supports():
    seen = set()

    def supports(dtype, weight_dtype):
        return dtype == torch.bfloat16 or weight_dtype == torch.float32

    @oracle.kernel(gained, weight_dtypes=["float32", "bfloat16"], supports=supports)
    def kernel(x, gain, lse):
        seen.add((str(x.dtype)[6:], str(gain.dtype)[6:]))
        return gain_of(x, gain, lse)

    plan = plan_of(kernel)
    assert {run(plan, case).status for case in small_cases(plan, 20)} == {"passed", "refused"}
    assert seen == {("bfloat16", "float32"), ("bfloat16", "bfloat16"), ("float16", "float32")}
    assert {"weight_dtype=float32", "weight_dtype=bfloat16"} <= plan.required.keys()


@pytest.mark.parametrize("op", ["paged_attention", "rms_norm", "rope", "ssm", "causal_conv"])
@pytest.mark.parametrize("numerics", [{"sums": "float16"}, {"operands": "tf32"}])
def test_numerics_changes_no_case(op, numerics):
    plain = next(x.plain for x in zoo.ENTRIES.values() if x.plain.op == op).but(dtypes=["float32"])
    kernels = (zoo.Entry("x", x, {}).declared() for x in (plain, plain.but(numerics=numerics)))
    one, other = (list(small_cases(plan_of(each), 12)) for each in kernels)
    assert one == other


@pytest.mark.parametrize("safe", [True, False])
def test_alignment_is_measured_without_a_promise(safe):
    @oracle.kernel("rms_norm")
    def kernel(x, weight, eps):
        assert safe or weight.data_ptr() % 16 == 0
        return norm(x, weight, eps)

    plan = plan_of(kernel)
    assert {run(plan, case).status for case in small_cases(plan)} == {"passed"}
    lifted = Plan(
        registry.bind(redeclared.lifted(plan.op.kernel, "aligned_rows")), "quick", 0, False
    )
    pairs = alignment.measuring(lifted.op, small_cases(plan))
    assert ({run(lifted, case).status for case, _ in pairs} == {"passed"}) == safe


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"weight_dtypes": ["int8"]}, "unknown weight dtype"),
        ({"weight_dtypes": {"wieght": "float32"}}, "Did you mean 'weight'"),
        ({"weight_dtypes": {"x": "float16"}}, "x is written too"),
        ({"ignored_scales": ["q_scale"]}, "which the kernel does not take"),
        ({"sizes": {"widht": [64]}}, "Did you mean 'width'"),
        ({"sizes": [64]}, "give a dict"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        plan_of(oracle.kernel("rms_norm", **options)(norm))


def test_any_axis_of_our_ops_can_be_declared():
    plan = plan_of(oracle.kernel("rms_norm", sizes={"width": [7168]})(norm))
    assert {case.sizes["width"] for case in small_cases(plan, 5)} == {7168}
