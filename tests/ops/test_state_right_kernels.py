"""Right kernels of the delta rule that engines have, and that the oracle once accused."""

import pytest
import torch

import oracle
from oracle.core.laws import follower
from oracle.tools.zoo.delta import CHUNKED, FACTORED, with_raw_gates_by_channel
from tests.ops.test_delta_decays import causes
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


def test_under_a_floor_a_dictionary_by_channel_may_be_rounded():
    keys, state = torch.eye(1, 16)[None].bfloat16(), torch.zeros(1, 1, 16, 16)
    call = {"q": keys, "k": keys, "v": torch.full_like(keys, 64), "state": state, "scale": 1.0}
    call |= {"beta": torch.ones(1, 1), "channel_log_decay": torch.zeros(1, 1, 16)}
    call |= {"state_slots": torch.zeros(1).int()}
    rounded = torch.full_like(keys, 63.5), state + 64 * keys
    oracle.verify("delta_rule", rounded, **call, min_log_decay=-5)
    with pytest.raises(AssertionError, match="expected"):
        oracle.verify("delta_rule", rounded, **call)


def in_one_chunk(lanes):
    """Random values written under these one-hot keys, by a chunk whose factored keys are tf32."""
    tokens = len(lanes)
    k = torch.eye(16)[lanes]
    v = torch.randint(-64, 65, (tokens, 1024), generator=torch.Generator().manual_seed(0)).float()
    blocks = torch.arange(tokens) // 16
    products = k @ k.T * torch.where(blocks[:, None] == blocks, 1 - 2**-9, 1)
    inverse = (torch.eye(tokens) + products.tril(-1)).inverse().half().float()
    corrected = (inverse @ v).half().float()
    results = (products.tril().half().float() @ corrected)[:, None].half(), corrected.T @ k
    call = {"q": k[:, None].half(), "k": k[:, None].half(), "v": v[:, None].half(), "scale": 1.0}
    call |= {"beta": torch.ones(tokens, 1), "channel_log_decay": torch.zeros(tokens, 1, 16)}
    call |= {"state": torch.zeros(1, 1, 1024, 16), "state_slots": torch.zeros(1).int()}
    call |= {"query_start": torch.tensor([0, tokens]).int(), "min_log_decay": -5}
    return results[0], results[1][None, None], call


def test_under_a_floor_the_roundings_of_a_chunks_writes_to_one_key_add_up():
    out, state, call = in_one_chunk([0] * 126 + [1, 0])
    assert (state[0, 0, :, 0] - call["v"][-1, 0]).abs().max() > 16 * 2**-11 * 64 + 1 / 64
    oracle.verify("delta_rule", (out, state), **call)


@pytest.mark.parametrize("wrong", ["out", "state"])
def test_under_a_floor_a_key_that_is_written_once_is_held_to_one_rounding(wrong):
    out, state, call = in_one_chunk([0] * 126 + [1, 0])
    (out[126, 0, 0] if wrong == "out" else state[0, 0, 0, 1]).add_(1)
    with pytest.raises(AssertionError, match=rf"{wrong}\["):
        oracle.verify("delta_rule", (out, state), **call)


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


def factored_where_it_fits(a, b, sums, narrow):
    """Without a floor, a kernel must first see that the factors stay within float32's range."""
    plain = FACTORED if sums.min() > -50 else CHUNKED
    return plain.defaults["products"](a, b, sums, narrow)


def test_factors_may_be_rounded_in_a_lane_that_a_raw_gate_erases():
    plain = with_raw_gates_by_channel(FACTORED)
    assert causes(plain, "dictionary", products=lambda s: factored_where_it_fits) == []


@pytest.mark.parametrize(("erasure", "may_round"), [(-32, True), (-256, False)])
def test_only_the_lanes_whose_factors_fit_may_be_rounded(erasure, may_round):
    keys, decays = torch.eye(2, 16)[:, None].bfloat16(), torch.zeros(2, 1, 16)
    decays[0, 0, 0] = erasure
    call = {"q": keys, "k": keys, "v": torch.full_like(keys, 64), "scale": 1.0}
    call |= {"beta": torch.ones(2, 1), "channel_log_decay": decays}
    call |= {"state": torch.zeros(1, 1, 16, 16), "state_slots": torch.zeros(1).int()}
    call |= {"query_start": torch.tensor([0, 2]).int()}

    def accepted_with_a_rounding(token):
        out = call["v"].clone()
        out[token] = 63.5
        try:
            oracle.verify("delta_rule", (out, call["state"] + 64 * keys.sum(0)), **call)
        except AssertionError:
            return False
        return True

    assert [accepted_with_a_rounding(token) for token in (0, 1)] == [may_round, False]
