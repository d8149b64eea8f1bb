"""Right kernels of the delta rule that engines have, and that the oracle once accused."""

import pytest
import torch

import oracle
from oracle import strategies
from oracle.core.laws import follower
from tests.support import plan_of


def test_a_second_call_takes_its_scalars_from_their_lists():
    @oracle.kernel("delta_rule")
    def rule(
        q, k, v, state, state_slots, a_log, dt_bias, raw_decay, raw_beta, max_beta, min_log_decay
    ): ...

    plan = plan_of(rule)
    cases = [follower(plan.op, plan.case(index)) for index in range(40)]
    assert {case.max_beta for case in cases} == {1, 2}
    assert {case.min_log_decay for case in cases} == {None, -5}


def test_a_dictionary_keeps_a_channel_by_a_decay_that_is_0_in_float32():
    @oracle.kernel("delta_rule", min_log_decay=-5)
    def rule(q, k, v, state, state_slots, a_log, raw_beta, channel_dt_bias, channel_raw_decay): ...

    case = plan_of(rule).case(3).but(probe="dictionary", stale_rows=0)
    given = strategies.arguments(rule, case)
    gates = (given["channel_raw_decay"] + given["channel_dt_bias"]).sigmoid()
    assert gates.numel() and not gates.any()


def test_a_small_key_may_underflow_when_weighed_by_the_decays_after_it():
    ones, state = torch.ones(16, 1, 16), torch.zeros(1, 1, 16, 16)
    call = {"q": ones.bfloat16() / 4, "v": ones.bfloat16(), "state": state, "min_log_decay": -5}
    call |= {"beta": ones[..., 0], "channel_log_decay": -5 * ones}
    call |= {"state_slots": torch.zeros(1).int(), "query_start": torch.tensor([0, 16]).int()}

    def judge_zeros(key):
        flushed = torch.zeros_like(ones).bfloat16(), state.clone()
        oracle.verify("delta_rule", flushed, k=(key * ones).bfloat16(), **call)

    with pytest.raises(oracle.Inconclusive):
        judge_zeros(1e-22)  # times exp(-40), it is below float32's range
    with pytest.raises(AssertionError, match="expected"):
        judge_zeros(1e-12)
