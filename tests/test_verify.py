"""`oracle.verify` on a caller's own tensors, and `oracle.strategies`."""

import math

import pytest
import torch
from hypothesis import given

import oracle
from oracle.reference import LAYOUTS, to_layout
from tests.support import norm, paged, write


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.fixture
def call():
    return {
        "q": normal(5, 4, 32),
        "k_cache": normal(6, 16, 2, 32),
        "v_cache": normal(6, 16, 2, 32).flip(0),
        "block_table": torch.tensor([[4, 1, 0], [2, 5, 3]], dtype=torch.int32),
        "seq_lens": torch.tensor([20, 48], dtype=torch.int32),
        "query_start": torch.tensor([0, 1, 5], dtype=torch.int32),
        "window": 24,
    }


def test_a_right_result_says_how_wide_its_bound_was(call):
    verified = oracle.verify("paged_attention", paged(**call), **call, softcap=None)
    assert 0 < verified.share < 1 and 0 < verified.width < 1


def test_a_wrong_result_raises_with_the_element(call):
    with pytest.raises(AssertionError, match=r"out\[\d+, \d+, \d+\] is"):
        oracle.verify("paged_attention", paged(**call | {"window": 12})[0], **call)


def test_a_page_that_was_given_back_is_not_read(call):
    out, _ = paged(**call)
    call["block_table"][1, 0] = -1
    call["k_cache"][2] = math.nan
    assert oracle.verify("paged_attention", out, **call).share < 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read(call, layout):
    out, _ = paged(**call)
    tensors = to_layout(layout, call.pop("k_cache"), call.pop("v_cache"))
    names = ("k_cache", "v_cache") if len(tensors) == 2 else ("kv_cache",)
    caches = dict(zip(names, tensors, strict=True))
    assert (
        oracle.verify("paged_attention", out, **call, **caches, layout=layout, page_size=16).share
        < 1
    )


def test_metadata_may_come_in_any_form(call):
    out, _ = paged(**call)
    del call["block_table"], call["seq_lens"]
    csr = {"kv_indptr": [0, 2, 5], "kv_indices": [4, 1, 2, 5, 3], "last_page_len": [4, 16]}
    assert oracle.verify(
        "paged_attention", out, **call, **{k: torch.tensor(v) for k, v in csr.items()}
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"windw": 3}, "Did you mean 'window'"),
        ({"atol": 0.1}, "unknown"),
        ({"seq_lens": None}, "needs the tensor `seq_lens`"),
        ({"seq_lens": torch.tensor([20, 49])}, "too narrow"),
        ({"query_start": None}, "query_start"),
        ({"block_table": torch.full((2, 3), 6)}, "outside the cache"),
        ({"layout": "x_packed"}, "not in the layout"),
    ],
)
def test_bad_arguments_are_usage_errors_and_not_findings(call, change, words):
    with pytest.raises(oracle.UsageError, match=words):
        oracle.verify("paged_attention", paged(**call)[0], **call | change)


def test_a_write_is_judged_over_the_whole_cache():
    before = {name: normal(3, 4, 2, 16).to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    rest = {
        "key": normal(3, 2, 16),
        "value": normal(3, 2, 16) * 3,
        "slots": torch.tensor([5, -1, 2]),
        "k_scale": 0.3,
    }
    after = [cache.clone() for cache in before.values()]
    write(k_cache=after[0], v_cache=after[1], **rest)
    assert oracle.verify("cache_write", after, **before, **rest).share == 0
    with pytest.raises(AssertionError, match="stored_key"):
        oracle.verify("cache_write", after, **before, **rest | {"k_scale": 0.4})
    after[1][2, 3] = after[1][1, 1]
    with pytest.raises(AssertionError, match=r"v_cache\[2, 3, "):
        oracle.verify("cache_write", after, **before, **rest)
    with pytest.raises(oracle.UsageError, match="clones"):
        oracle.verify("cache_write", list(before.values()), **before, **rest)


def test_a_norm_is_judged_with_its_own_eps():
    given = {
        "q": normal(3, 4, 8) / 100,
        "k": normal(3, 2, 8),
        "q_weight": normal(8),
        "k_weight": normal(8),
    }
    result = [norm(given[name], given[f"{name}_weight"], 1e-4) for name in "qk"]
    assert oracle.verify("qk_norm", result, **given, eps=1e-4).share < 1
    with pytest.raises(AssertionError):
        oracle.verify("qk_norm", result, **given)


@oracle.kernel(
    "paged_attention", device="cpu", page_sizes=[16], supports=lambda dtype: dtype == torch.float16
)
def attend(q, k_cache, v_cache, block_table, seq_lens, query_start, scale, window):
    return paged(
        q, k_cache, v_cache, block_table, seq_lens, query_start, scale=scale, window=window
    )


@given(oracle.strategies.cases(attend))
def test_drawn_cases_fit_the_kernel_and_verify(case):
    arguments = oracle.strategies.arguments(attend, case)
    assert (arguments["q"].dtype, arguments["k_cache"].shape[1]) == (torch.float16, 16)
    assert oracle.verify("paged_attention", attend(**arguments), **arguments).share <= 1
