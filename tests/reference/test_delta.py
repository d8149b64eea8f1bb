"""The reference of `delta_rule` agrees with transformers, and a batch's indices are checked."""

import pytest
import torch

from oracle.reference.delta import delta_rule
from oracle.reference.state import over_pool
from properties.reference.drawing import int32, normal
from properties.reference.test_state_laws import SLOT, rows_of
from tests.reference.test_mamba import assert_close_in_float32, plain_torch, rng


@pytest.mark.parametrize(
    ("model", "function"),
    [
        ("qwen3_next", "torch_chunk_gated_delta_rule"),
        ("qwen3_next", "torch_recurrent_gated_delta_rule"),
        ("kimi_linear", "chunk_kimi_delta_attention"),
        ("kimi_linear", "recurrent_kimi_delta_attention"),
    ],
)
def test_the_delta_rule_is_that_of_transformers(model, function):
    rows, state = rows_of(rng(), 75, by_channel=model == "kimi_linear"), normal(rng(), *SLOT)
    q, k = (rows[name].repeat_interleave(2, 1) for name in "qk")
    given = (x[None].float() for x in (q, k, rows["v"], rows["log_decay"], rows["beta"]))
    out, last = plain_torch(model, function)(
        *given,
        initial_state=state.mT[None].float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    ours = delta_rule(**rows, state=state, l2norm=True)
    assert_close_in_float32(ours.out, out[0])
    assert_close_in_float32(ours.state, last[0].mT)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"state_slots": int32([1, 1])}, "state_slots must be distinct"),
        ({"state_slots": int32([1, -1])}, r"state_slots must lie in \[0, 4\)"),
        ({"query_start": int32([0, 3, 2])}, "query_start's steps must not be negative"),
        ({"query_start": int32([0, 1, 4])}, "query_start must lie in"),
        ({"query_start": None}, "query_start is needed for 3 rows of 2 sequences"),
        ({"has_state": torch.ones(3, dtype=torch.bool)}, "has_state must have the shape"),
        ({"num_accepted": int32([1, 1])}, "draft_slots must have the shape"),
        ({"num_accepted": int32([1, 3]), "state_slots": int32([[0, 1], [2, 3]])}, "num_accepted"),
        ({"num_accepted": int32([1, 1]), "state_slots": int32([[0], [2]])}, "2 tokens to 1 drafts"),
    ],
)
def test_a_bad_batch_is_refused_by_name(change, complaint):
    batch = {"state_slots": int32([3, 0]), "query_start": int32([0, 1, 3])} | change
    with pytest.raises(ValueError, match=complaint):
        over_pool(delta_rule, rows_of(rng(), 3), normal(rng(), 4, *SLOT), **batch)
