"""`oracle.verify` on the other forms of attention."""

import math

import pytest
import torch

import oracle
from oracle import reference
from oracle.reference import to_layout
from tests.support import paged, write
from tests.test_verify import normal


@pytest.fixture
def call():
    return {
        "q": normal(5, 4, 32),
        "k_cache": normal(6, 16, 2, 32),
        "v_cache": normal(6, 16, 2, 32).flip(0),
        "block_table": torch.tensor([[4, 1, 0], [2, 5, 3]], dtype=torch.int32),
        "seq_lens": torch.tensor([20, 48], dtype=torch.int32),
        "query_start": torch.tensor([0, 1, 5], dtype=torch.int32),
    }


NEW = {"key": normal(5, 2, 32), "value": normal(5, 2, 32).flip(1)}
SLOTS = torch.tensor([19, 60, 61, 62, 63])


def written(call, **scales):
    caches = {name: call[name].clone() for name in ("k_cache", "v_cache")}
    write(**NEW, **caches, slots=SLOTS, **scales)
    return caches


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_write_attention_is_judged_on_both_its_write_and_its_output(call, dtype):
    call |= {name: call[name].to(dtype) for name in ("k_cache", "v_cache")}
    scales = {"k_scale": 0.3} if dtype.itemsize == 1 else {}
    after = written(call, **scales)
    out, lse = paged(**call | after, **scales)

    def verify(*result):
        return oracle.verify("write_attention", result, **call, **NEW, **scales, slots=SLOTS)

    assert verify(out, *after.values(), lse).share < 1
    with pytest.raises(AssertionError, match=r"out\[\d"):  # it attends before it writes
        verify(paged(**call, **scales)[0], *after.values())
    with pytest.raises(AssertionError, match="stored_value"):
        verify(out, after["k_cache"], call["v_cache"].clone())
    after["k_cache"][0, 0] = after["k_cache"][0, 1]
    with pytest.raises(AssertionError, match=r"k_cache\[0, 0, "):
        verify(out, *after.values())


def test_write_attention_reads_other_layouts(call):
    after = written(call)
    out, _ = paged(**call | after)
    old = to_layout("x_packed", call.pop("k_cache"), call.pop("v_cache"))
    call |= dict(zip(after, old, strict=True))
    result = out, *to_layout("x_packed", *after.values())
    assert oracle.verify("write_attention", result, **call, **NEW, layout="x_packed").share < 1


def test_slots_that_contradict_the_table_are_a_usage_error(call):
    result = call["q"], *written(call).values()
    with pytest.raises(oracle.UsageError, match="slots must be"):
        oracle.verify("write_attention", result, **call, **NEW, slots=SLOTS - 1)


@pytest.mark.parametrize(("lanes", "given"), [(16, {}), (24, {"value_size": 24, "v_scale": 0.5})])
def test_mla_takes_its_values_from_the_first_lanes(call, lanes, given):
    k, scale = call.pop("k_cache")[:, :, :1], given.get("v_scale", 1)
    del call["v_cache"]
    right, wrong = (
        paged(k_cache=k, v_cache=v, **call, k_scale=scale, v_scale=scale)
        for v in (k[..., :lanes], k[..., -lanes:])
    )
    assert oracle.verify("mla_attention", right, kv_cache=k[:, :, 0], **call, **given).share < 1
    with pytest.raises(AssertionError, match=r"out\[\d"):
        oracle.verify("mla_attention", wrong, kv_cache=k[:, :, 0], **call, **given)


INDICES = torch.tensor([[19, 0, 7], [3, -1, 40], [45, 1, 2], [-1, -1, -1], [47, 16, 31]])


def test_sparse_attention_sees_only_its_selection(call):
    out = reference.sparse_attention(**call, topk_indices=INDICES).out.bfloat16()
    assert oracle.verify("sparse_attention", out, **call, topk_indices=INDICES).share < 1
    with pytest.raises(AssertionError, match="topk_indices is ignored"):
        oracle.verify("sparse_attention", paged(**call)[0], **call, topk_indices=INDICES)


def test_a_key_that_no_query_selects_may_hold_anything(call):
    out = reference.sparse_attention(**call, topk_indices=INDICES).out.bfloat16()
    call["k_cache"][2, 9] = call["v_cache"][2, 9] = math.nan
    assert oracle.verify("sparse_attention", out, **call, topk_indices=INDICES).share < 1
    out[2] *= 1.5
    with pytest.raises(AssertionError, match=r"out\[2"):
        oracle.verify("sparse_attention", out, **call, topk_indices=INDICES)


@pytest.mark.parametrize(
    ("indices", "words"),
    [
        (INDICES + 30, "topk_indices"),
        (INDICES.clamp(max=1), "twice"),
        (INDICES[1:], "a row for each"),
        (INDICES * 0 - 1, "no query has a key"),
        (INDICES.float(), "integers"),
    ],
)
def test_a_bad_selection_is_a_usage_error(call, indices, words):
    with pytest.raises(oracle.UsageError, match=words):
        oracle.verify("sparse_attention", call["q"], **call, topk_indices=indices)


def test_partitioned_decode_is_judged_by_its_output_alone(call):
    call |= {"q": call["q"][:2], "query_start": None}
    right, wrong = (paged(**call, window=window)[0] for window in (None, 32))
    del call["query_start"]
    call |= {"partition_size": 16, "exp_sums": torch.full((2, 4, 3), math.nan)}
    assert oracle.verify("partitioned_decode", right, **call).share < 1
    with pytest.raises(AssertionError, match="not attended"):
        oracle.verify("partitioned_decode", wrong, **call)
