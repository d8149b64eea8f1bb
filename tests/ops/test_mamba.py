"""The probes, bounds and causes of `causal_conv` and `ssm`."""

import importlib

import pytest
import torch

from oracle.core import registry
from oracle.core.violation import Violation
from oracle.declare import UsageError, declaration
from oracle.engine.worker.plan import Plan
from oracle.tools import zoo
from oracle.tools.zoo.mamba import CHUNKED, CONV
from oracle.tools.zoo.slips import changed
from tests.explain.planting import bench_for
from tests.support import first_violation

BATCH = {"dtype": "bfloat16", "tokens": 1, "query_lens": [2, 9], "unused": "stale"}
SIZES = {
    "causal_conv": {"channels": 5, "width": 6, "silu": True, "given": ["bias"]},
    "ssm": {"heads": [4, 2], "head_size": 16, "state_size": 16, "probe": "positive"},
}
ALL = {"given": ["dt_bias", "skip", "gate"]}
HONEST = [x for x, y in zoo.ENTRIES.items() if y.plain.op in SIZES and not y.kind]


def inputs_of(op, **fields):
    return op.build(op.parse(BATCH | SIZES[op.name] | fields))


def _silu_by_exp(s):
    return s.y * s.y.exp() / (1 + s.y.exp()) if s.silu else s.y


def _masked_after_exp(s):
    return s.gaps.exp() * torch.ones_like(s.gaps).tril()


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes(name):
    assert first_violation(getattr(zoo, name), 24) is None


@pytest.mark.parametrize(
    ("cause", "plain", "hooks", "fields"),
    [
        ("misordered-taps", CONV, {"weight": lambda s: s.weight.flip(1)}, {}),
        ("dropped-taps", CONV, {"products": lambda s: changed(s.products, (..., slice(2)))}, {}),
        ("short-sequence", CONV, {"kept": lambda s: changed(s.kept, slice(s.first - s.end))}, {}),
        ("ignored-silu", CONV, {"silu": False}, {}),
        ("overflow", CONV, {"activated": _silu_by_exp}, {"exponents": [8, 8]}),
        ("overflow", CHUNKED, {"decays": _masked_after_exp}, {"probe": "counting", "seed": 1}),
        ("wrong-group", CHUNKED, {"group": torch.arange(4) % 2}, {}),
        (
            "misordered-dt-bias",
            CHUNKED,
            {"d": lambda s: s.dt.float().exp().log1p() + s.dt_bias},
            ALL,
        ),
        ("missing-softplus", CHUNKED, {"d": lambda s: s.raw}, {"probe": "counting"}),
        ("wrong-decay", CHUNKED, {"log_decay": lambda s: s.a.expand_as(s.d)}, {}),
        ("wrong-activation", CHUNKED, {"factor": lambda s: s.gate.float().sigmoid()}, ALL),
        ("ignored-skip", CHUNKED, {"skip": None}, ALL),
    ],
)
def test_a_fault_is_caught_and_named(cause, plain, hooks, fields):
    caller = bench_for(plain, hooks)
    with pytest.raises(Violation) as caught:
        caller.call(inputs_of(caller.op, **fields))
    assert caller.op.explain(caught.value, caller).cause == cause


@pytest.mark.parametrize(
    ("plain", "fields"),
    [
        (CONV, {"probe": "whole_numbers", "silu": False}),
        (CHUNKED, {"probe": "counting", "heads": [2, 1]}),
    ],
    ids=SIZES,
)
def test_an_exact_probe_tells_one_wrong_unit_at_the_end_of_16384_tokens(plain, fields):
    caller = bench_for(plain, {"chunk": 256})
    inputs = inputs_of(caller.op, query_lens=[1, 16384], **fields)
    outputs = caller.call(inputs)
    assert caller.op.expectations(inputs)["out"].bounds.max() < 0.5
    outputs["out"][-1].view(-1)[3] += 1
    with pytest.raises(Violation) as caught:
        caller.op.judge(inputs, outputs)
    assert "whose first wrong token is 16,383" in caught.value.facts


def test_only_the_zeros_of_a_sequence_without_a_state_may_have_either_sign():
    caller = bench_for(CONV, {"initial": lambda s: s.stored * s.known})
    inputs = inputs_of(caller.op, fresh=[0])
    assert caller.call(inputs)["state"][0, :, :3].signbit().any()
    zeros = inputs.having(x=torch.full_like(inputs.tensors["x"], -0.0))
    with pytest.raises(Violation, match="expected exactly -0"):
        bench_for(CONV, {"kept": lambda s: s.kept + 0}).call(zeros)


def test_unsigned_zeros_waives_the_sign_of_a_zero_and_nothing_else():
    waiving = CONV.but(assumes=["unsigned_zeros"])
    caller = bench_for(waiving, {"kept": lambda s: s.kept + 0})
    inputs = inputs_of(caller.op)
    zeros = inputs.having(x=torch.full_like(inputs.tensors["x"], -0.0))
    assert caller.call(zeros)["state"][..., -1].eq(0).all()
    with pytest.raises(Violation, match="state"):
        bench_for(waiving, {"kept": lambda s: s.kept.abs()}).call(inputs)


def test_dripping_shows_a_state_that_is_rounded_between_chunks():
    caller = bench_for(CHUNKED, {"carried": lambda s: s.carried.bfloat16().float()})
    with pytest.raises(Violation):
        caller.call(inputs_of(caller.op, query_lens=[600], probe="dripping"))


@pytest.mark.parametrize("probe", ["positive", "constant"])
def test_the_largest_values_stay_well_inside_float16(probe):
    op = bench_for(CHUNKED, {}).op
    largest = {"steps": "wide", "decay": "weak", "wide_gate": True, "exponents": [4, 4]}
    fields = {"dtype": "float16", "query_lens": [300], "heads": [8, 2], "state_size": 256}
    for expected in op.expectations(inputs_of(op, probe=probe, **ALL | largest | fields)).values():
        assert 1 < expected.values.abs().max() < 2**14


@pytest.mark.parametrize(
    ("name", "axis"), [("conv_rounded_sum", "channels"), ("ssm_chunks_of_48", "state_size")]
)
def test_a_standard_plan_has_exact_probes_past_every_edge(name, axis):
    op = registry.bind(declaration(getattr(zoo, name)))
    cases = list(map(Plan(op, "standard", 0, interpreted=False).case, range(2400)))
    exact = [case for case in cases if case.probe in op.definition.exact_probes]
    assert {17, 33, 65, 129, 257, 513} <= {n for case in exact for n in case.query_lens}
    assert max(case.max_query_len for case in exact) > 4096
    assert max(case.sizes[axis] for case in cases) > {"channels": 8192, "state_size": 192}[axis]


def test_our_kernels_refuse_bad_input_by_name():
    pytest.importorskip("triton")
    ours = importlib.import_module("oracle.targets.triton")
    x, b, batch = torch.zeros(2, 4, 16), torch.zeros(2, 3, 16), (torch.arange(2), torch.arange(3))
    with pytest.raises(UsageError, match=r"state must have shape \[any, 16, 3 or more\]"):
        ours.causal_conv(x[:, 0], torch.zeros(16, 4), torch.zeros(2, 3, 16), *batch, out=x[:, 0])
    with pytest.raises(UsageError, match="3 groups of b do not divide the 4 heads"):
        ours.ssm(x, x[0, :2, :4], x[0, 0, :4], b, b, torch.zeros(2, 4, 16, 16), *batch, out=x)
