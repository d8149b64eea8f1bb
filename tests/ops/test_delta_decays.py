"""Causes that turn on how much the tokens decay, in each form of the gates."""

import pytest
import torch

import oracle
from oracle import reference
from oracle.core import registry
from oracle.core.laws import laws_of
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.tools.zoo.delta import (
    CHUNKED,
    FACTORED,
    STEPWISE,
    by_channel,
    with_raw_gates,
    with_raw_gates_by_channel,
)
from tests.ops.test_state import bound, failure
from tests.traffic.helping import bench_of

each_form = pytest.mark.parametrize(
    "form", [lambda same: same, by_channel, with_raw_gates, with_raw_gates_by_channel]
)
CASE = {"dtype": "bfloat16", "tokens": 1, "heads": [2, 2], "head_size": 16, "value_size": 16}


def causes(plain, probe="normal", tokens=40, **hooks):
    """Of the first three cases that fail."""
    _, op = bound(plain, **hooks)
    found = []
    for seed in range(200):
        fields = {"seed": seed, "probe": probe, "query_lens": [tokens], "given": list(op.form)}
        fields["min_log_decay"] = op.usual("min_log_decay")
        caller = bench_of(op)
        try:
            laws_of(op)["matches the reference"].check(caller, op.parse(CASE | fields))
        except Violation as violation:
            explanation = op.explain(violation, caller)
            found.append(explanation and explanation.cause)
        if len(found) == 3:
            break
    return found


def clamped_factors(a, b, sums, narrow):
    sums = (sums - sums[:, :1]).clamp(min=-80)
    return (narrow(a * sums.exp()) @ narrow(b * (-sums).exp()).mT).tril()


def erased_where_the_sum_stalls(s):
    sums = s.g.cumsum(0)
    return s.g.where((s.g <= 2**-24 * sums) | (sums > -1e-3), -30.0)


@each_form
def test_clamped_factors_are_put_down_to_a_strong_decay(form):
    assert causes(form(FACTORED), products=lambda s: clamped_factors) == ["strong-decay"] * 3


@each_form
def test_factors_that_overflow_are_named(form):
    assert causes(form(FACTORED)) == ["overflow"] * 3


def test_a_chunk_that_is_too_long_for_the_floor_is_named():
    plain = with_raw_gates_by_channel(FACTORED).but(min_log_decay=-5)
    assert causes(plain, chunk=64) == ["overflow"] * 3


@each_form
def test_a_fault_at_tokens_that_do_not_decay_is_named(form):
    found = causes(form(STEPWISE), "dictionary", g=erased_where_the_sum_stalls)
    assert found == ["no-decay"] * 3


def test_an_error_that_a_wider_bound_would_hide_is_not_put_down_to_the_decays():
    """Any other decay takes a case from the exact bound to the general one."""
    found = causes(CHUNKED, "dictionary", 200, final=lambda s: s.final + torch.eye(16) / 32)
    assert len(found) == 3
    assert not {"no-decay", "strong-decay"} & set(found)


def test_a_decay_that_is_a_little_off_is_not_called_too_strong():
    found = causes(STEPWISE, tokens=2, g=lambda s: s.g * 0.9)
    assert len(found) == 3
    assert "strong-decay" not in found


@pytest.mark.parametrize("plain", [STEPWISE, CHUNKED])
@pytest.mark.parametrize(
    "factor", [lambda g: g.exp() + 1e-10, lambda g: (1 + g.expm1()).clamp(min=2**-30)]
)
def test_a_decay_that_is_right_to_a_float32_rounding_of_1_is_not_accused(plain, factor):
    assert causes(plain, "alike_keys", 3, g=lambda s: factor(s.g).log()) == []


def test_a_floor_that_float32_can_tell_from_0_is_caught():
    assert len(causes(STEPWISE, "alike_keys", 3, g=lambda s: s.g.clamp(min=-14))) == 3


def test_float16_that_goes_through_bfloat16_is_put_down_to_the_operands():
    @oracle.kernel("delta_rule")
    def decode(q, k, v, beta, log_decay, state, state_slots):
        rows, (slot,) = [x.bfloat16() for x in (q, k, v, beta)], state_slots
        out, state[slot] = reference.delta_rule(*rows, log_decay, state[slot])
        return out.bfloat16().half()

    op = registry.bind(declaration(decode))
    fields = {"dtype": "float16", "heads": [8, 2], "head_size": 128, "value_size": 128, "seed": 1}
    fields |= {"probe": "dictionary", "query_lens": [1], "given": list(op.form)}
    violation, caller = failure(op, op.parse(CASE | fields))
    assert op.explain(violation, caller).remedy == 'numerics={"operands": "bfloat16"}'


def test_an_inverse_in_float16_passes_once_it_is_declared():
    hooks = {
        "mixed": lambda s: s.mixed.half().float(),
        "inverse": lambda s: s.inverse.half().float(),
    }
    assert causes(CHUNKED, "ties", 16, **hooks)
    assert not causes(CHUNKED.but(numerics={"weights": "float16"}), "ties", 16, **hooks)
