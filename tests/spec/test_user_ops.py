"""An op that is only a function gets cases, a judge and causes."""

import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.results import Trial
from oracle.declare import declaration
from oracle.engine.discovery import kernels_of
from oracle.engine.worker import trials
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import Torch
from tests.spec import pieces, user_ops

KERNELS = kernels_of(user_ops)[0] | kernels_of(pieces)[0]
HONEST = [name for name in KERNELS if name.startswith("honest")]


def outcomes(name, count, on_violation=lambda op, runner, violation: None):
    plan = Plan(op := registry.bind(KERNELS[name]), "quick", 0, False)
    runner = Runner(Torch("cpu"), lambda case: None)
    for index in range(count):
        trial = Trial(plan.law(index), plan.case(index).to_json())
        yield trials.attempt(plan, runner, trial, lambda found: on_violation(op, runner, found))


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes_on_cases_that_tell_something(name):
    found = list(outcomes(name, 72))
    assert [each.message for each in found if each.status != "passed"] == []
    assert sum(each.informative for each in found) > len(found) / 2


@pytest.mark.parametrize("name", [name for name in KERNELS if name not in HONEST])
def test_a_faulty_kernel_fails(name):
    assert any(each.status == "failed" for each in outcomes(name, 400))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("layer_norm_ignores_eps", "ignored-eps"),
        ("layer_norm_ignores_bias", "ignored-bias"),
        ("swiglu_overflows_exp", "overflow"),
        ("swiglu_stops_at_lane_1024", "unwritten-output"),
        ("swiglu_ignores_strides", "ignored-stride"),
        ("linear_rounds_its_operands", "narrow-arithmetic"),
        ("entropy_in_bits", "log-base"),
    ],
)
def test_the_cause_is_named(name, cause):
    from oracle.core.caller import Caller

    causes = []

    def explain(op, runner, violation):
        causes.append(op.explain(violation, Caller(op, runner)))

    next(each for each in outcomes(name, 400, explain) if each.status == "failed")
    assert [each and each.cause for each in causes] == [cause]


def test_each_free_axis_is_drawn_from_1_to_past_65536_and_nothing_overflows():
    op = registry.bind(KERNELS["honest_swiglu"])
    plan = Plan(op, "quick", 0, False)
    cases = [plan.case(index) for index in range(plan.total)]
    for axis in ("rows", "width"):
        sizes = {case.sizes[axis] for case in cases}
        assert min(sizes) == 1 and max(sizes) > 65_536 and sizes >= {63, 64, 65}
    for case in cases[:100]:
        x = op.build(case).tensors["x"]
        assert user_ops.swiglu(x.double()).abs().max() <= torch.finfo(x.dtype).max


def test_indices_repeat_and_reach_both_ends():
    op = registry.bind(KERNELS["honest_scatter_add_backwards"])
    case = op.parse({"dtype": "float16", "slots": 1000, "rows": 9, "width": 1})
    drawn = [op.build(case.but(seed=seed)).tensors["index"] for seed in range(20)]
    assert all(each.min() == 0 and each.max() == 999 for each in drawn)
    assert any(len(each.unique()) < 6 for each in drawn)


def test_a_kernel_can_declare_the_sizes_of_any_axis():
    narrow = oracle.kernel(user_ops.swiglu, width=[48, 96])(lambda x: x)
    plan = Plan(registry.bind(declaration(narrow)), "quick", 0, False)
    assert {plan.case(index).sizes["width"] for index in range(40)} == {48, 96}
    assert list(plan.required) == ["width=48", "width=96"]


def test_verify_takes_the_op_or_its_name():
    x = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).half()
    right = user_ops.swiglu(x.float()).half()
    assert oracle.verify(user_ops.swiglu, right, x=x).share <= 1
    with pytest.raises(AssertionError, match="swiglu does not match"):
        oracle.verify("swiglu", right * 1.01, x=x)
    with pytest.raises(oracle.UsageError, match=r'"rows 2\*width" is \[5, 64\]'):
        oracle.verify("swiglu", right, x=x[:, 1:])


def test_verify_judges_a_whole_pool():
    x, state, slot = torch.ones(1, 4).half(), torch.ones(3, 4), torch.tensor([1], dtype=torch.int32)
    given = {"x": x, "state": state, "slot": slot, "decay": 0.5}
    out, after = pieces.moving_average(**given)
    oracle.verify(pieces.moving_average, (out.half(), after), **given)
    after[2, 3] = 0
    with pytest.raises(AssertionError, match=r"state\[2, 3\] is 0"):
        oracle.verify(pieces.moving_average, (out.half(), after), **given)


TRUTHS = """
from jaxtyping import Bool, Float
from torch import Tensor

import oracle


@oracle.op
def positive(x: Float[Tensor, "rows width"]) -> Bool[Tensor, "rows width"]:
    return x > 0


@oracle.kernel(positive, device="cpu")
def muddled(x):
    return (x > 0) ^ (x.roll(3, 1) > 0.5)
"""


def test_a_wrong_result_of_truth_values_gets_a_script_and_no_false_cause(tmp_path):
    (tmp_path / "truths.py").write_text(TRUTHS)
    report = oracle.check(tmp_path / "truths.py", fail_fast=True, jobs=1, out=tmp_path / "out")
    [finding] = report.kernels[0].findings
    assert (report.errors, finding.cause) == ([], "wrong-value")
    assert list((tmp_path / "out/scripts").iterdir())
