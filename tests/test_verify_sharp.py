"""`oracle.verify` on ordinary data: small faults fail, and honest rounding passes."""

import math

import pytest
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

import oracle
from oracle.core import registry
from oracle.core.violation import Violation
from oracle.verification import Inconclusive
from tests.support import norm, paged, write

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def tokens(keys, queries=1, heads=(8, 2), head=128, seed=0):
    k, v = normal(2, keys, heads[1], head, seed=seed)
    return normal(queries, heads[0], head, seed=seed), k, v


def call_of(q, k, v, dtype=torch.bfloat16):
    """One sequence, in pages of 16."""
    k_cache, v_cache = (
        pad(x, (0, 0, 0, 0, 0, -len(x) % 16)).unflatten(0, (-1, 16)).to(dtype) for x in (k, v)
    )
    return {
        "q": q.to(dtype),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": torch.arange(len(k_cache), dtype=torch.int32)[None],
        "seq_lens": torch.tensor([len(k)], dtype=torch.int32),
        "query_start": torch.tensor([0, len(q)], dtype=torch.int32),
    }


def verify(result, call, **more):
    return oracle.verify("paged_attention", result, **call, **more)


def times(factor, call):
    return (paged(**call)[0].float() * factor).to(call["q"].dtype)


@pytest.mark.parametrize("keys", [37, 1000])
@pytest.mark.parametrize("gain", [0.97, 1.02, 2])
def test_a_uniform_gain_fails_and_is_named(keys, gain):
    call = call_of(*tokens(keys))
    with pytest.raises(AssertionError, match=f"The output is {gain} times what it should be"):
        verify(times(gain, call), call)


def test_a_gain_of_one_head_names_the_head():
    call = call_of(*tokens(300, queries=4))
    with pytest.raises(AssertionError, match=r"The output of head 5 is 1\.03 times"):
        verify(times(1 + 0.03 * (torch.arange(8) == 5)[:, None], call), call)


@pytest.mark.parametrize("keys", [37, 1000])
@pytest.mark.parametrize("factor", [0.97, 1.02])
def test_a_slightly_wrong_scale_fails_and_is_named(keys, factor):
    call = call_of(*tokens(keys))
    with pytest.raises(AssertionError, match=f"The scale is {factor}"):
        verify(paged(**call, scale=factor * 128**-0.5)[0], call)


def test_eight_lost_keys_of_4000_fail_and_are_named():
    call = call_of(*tokens(4000))
    with pytest.raises(AssertionError, match="The last 8 keys are not attended"):
        verify(paged(**call | {"seq_lens": call["seq_lens"] - 8})[0], call)


def test_zeros_fail_on_a_long_context():
    call = call_of(*tokens(32768, heads=(2, 1), head=64))
    with pytest.raises(AssertionError, match="all zeros"):
        verify(torch.zeros_like(call["q"]), call)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float16, 1.004), (torch.float32, 1.0003)])
def test_a_finer_dtype_is_judged_more_finely(dtype, gain):
    call = call_of(*tokens(500), dtype)
    assert verify(paged(**call), call).share < 1
    with pytest.raises(AssertionError, match="does not match"):
        verify(times(gain, call), call)


def test_a_slightly_wrong_lse_fails():
    call = call_of(*tokens(200, heads=(2, 1)))
    out, lse = paged(**call)
    with pytest.raises(AssertionError, match=r"lse\[0, \d\] is"):
        verify((out, lse + 0.025), call)


def test_declared_numerics_count_both_ways():
    call = call_of(*tokens(300), torch.float32)
    rounded = {name: call[name].half().float() for name in ("q", "k_cache", "v_cache")}
    out, _ = paged(**call | rounded)
    with pytest.raises(AssertionError, match="tf32"):
        verify(out, call)
    assert verify(out, call, numerics={"operands": "tf32"}).share < 1
    call = call_of(*tokens(300))
    out = plain(call)
    assert verify(out, call).share < 1
    with pytest.raises(AssertionError, match="does not match"):
        verify(out, call, numerics={"operands": "float32", "weights": "float32"})


def heads_first(call):
    q, keys = call["q"], int(call["seq_lens"])
    group = q.shape[1] // call["k_cache"].shape[2]
    k, v = (
        call[x].flatten(0, 1)[:keys].repeat_interleave(group, 1) for x in ("k_cache", "v_cache")
    )
    mask = torch.ones(len(q), keys, dtype=torch.bool).tril(keys - len(q))
    return *(x.transpose(0, 1) for x in (q, k, v)), mask


def plain(call):
    q, k, v, mask = heads_first(call)
    logits = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(~mask, -math.inf)
    return (logits.softmax(-1) @ v).transpose(0, 1)


def sdpa(call):
    return scaled_dot_product_attention(*(x[None] for x in heads_first(call)))[0].transpose(0, 1)


def split_in_the_dtype(call):
    """It rounds the scaled q, the weights, and the output of each split of 32 keys."""
    q, k, v, mask = heads_first(call)
    logits = (q * q.shape[2] ** -0.5).float() @ k.float().mT
    weights, out = logits.masked_fill(~mask, -math.inf).softmax(-1), 0
    for part, values in zip(weights.split(32, -1), v.split(32, 1), strict=True):
        mass = part.sum(-1, keepdim=True)
        own = (part / mass).nan_to_num(0).to(q.dtype).float() @ values.float()
        out = out + mass * own.to(q.dtype).float()
    return out.to(q.dtype).transpose(0, 1)


VALUES = {
    "normal": lambda q, k, v: (q, k, v),
    "peaked": lambda q, k, v: (6 * q, k, v),
    "flat": lambda q, k, v: (q / 100, k, v + 3),
    "offset": lambda q, k, v: (q + 0.5, k + 0.5, v + 3),
    "constant": lambda q, k, v: (0 * q + 0.3, 0 * k + 0.7, 0 * v + 1.01),
    "two tokens": lambda q, k, v: (q, *(x[torch.arange(len(k)) % 2] for x in (k, v))),
    "values are keys": lambda q, k, v: (q, k, k),
    "blocks cancel": lambda q, k, v: (
        q / 8,
        k,
        v / 8 + (-1) ** (torch.arange(len(v)) // 64)[:, None, None],
    ),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("values", VALUES)
def test_honest_rounding_is_not_accused(values, dtype):
    for sizes in ((700, 3, (2, 1), 80), (40, 40, (2, 2), 8)):
        call = call_of(*VALUES[values](*tokens(*sizes)), dtype)
        for attend in (plain, sdpa, split_in_the_dtype):
            assert verify(attend(call), call).share < 1


def test_the_verdict_draws_nothing_at_random():
    call, state = call_of(*tokens(100)), torch.get_rng_state()
    assert verify(plain(call), call) == verify(plain(call), call)
    assert torch.equal(state, torch.get_rng_state())


def test_the_searchs_probes_keep_the_derived_bound_alone():
    op = registry.unbound("paged_attention")
    sizes = {"heads": (8, 2), "head_size": 128, "page_size": 16, "query_lens": (1,)}
    batch = op.build(op.case_type(dtype="bfloat16", seq_lens=(500,), probe="normal", **sizes))
    out = {"out": (1.03 * op.expect(batch).out).bfloat16()}
    assert op.judge(batch, out).share < 1
    with pytest.raises(Violation):
        op.judge(
            type(batch)(batch.case.but(probe="recorded"), batch.sequences, batch.placement), out
        )


def test_a_running_lse_may_be_rounded_at_every_join():
    op = registry.unbound("paged_attention")
    sizes = {"heads": (1, 1), "head_size": 64, "page_size": 16, "query_lens": (1,)}
    values = {"probe": "plateau", "peak": 12000.0, "k_gain": 12.0, "seed": 1199103960}
    batch = op.build(op.case_type(dtype="float16", seq_lens=(4094,), **sizes, **values))
    q, k, v = (x[:, 0].float() for x in batch.sequences[0][:3])
    logits, out, lse = k @ (q[0] / 8 * math.log2(math.e)), 0, torch.tensor(-math.inf)
    for z, part in list(zip(logits.split(37), v.split(37), strict=True))[::-1]:
        weights = (z - z.max()).exp2()
        own = z.max() + weights.sum().log2()
        new = torch.logaddexp2(lse, own)
        out = out * (lse - new).exp2() + weights / weights.sum() @ part * (own - new).exp2()
        lse = new
    assert (out / op.expect(batch).out - 1).abs().max() > 0.008
    assert op.judge(batch, {"out": out[None, None].half()}).informative


# Calls that tell nothing.


def test_a_bound_as_wide_as_the_values_raises():
    call = call_of(*tokens(2000))
    for out in (paged(**call)[0], torch.zeros_like(call["q"])):
        with pytest.raises(Inconclusive, match="zeros in `out` would pass"):
            verify(out, call, numerics={"sums": "bfloat16"})


def test_one_sequence_that_tells_nothing_is_named():
    call = call_of(*tokens(2000, queries=3))
    call["block_table"] = call["block_table"].expand(3, -1)
    call |= {"seq_lens": torch.tensor([1, 1, 2000]), "query_start": torch.arange(4)}
    with pytest.raises(Inconclusive, match="for sequence 2"):
        verify(paged(**call)[0], call, numerics={"weights": "float8_e4m3fn"})


def test_a_norm_that_tells_nothing_raises():
    given = {"x": normal(3, 4096).bfloat16(), "weight": torch.ones(4096).bfloat16()}
    with pytest.raises(Inconclusive):
        oracle.verify("rms_norm", given["x"] * 0, **given, numerics={"sums": "bfloat16"})


def test_a_merge_that_tells_nothing_raises():
    out_a, out_b = normal(2, 3, 2, 8).bfloat16()
    lse = torch.full((3, 2), 1e7)
    with pytest.raises(Inconclusive):
        oracle.verify("merge_states", out_a * 0, out_a=out_a, out_b=out_b, lse_a=lse, lse_b=lse)


NO_ROWS, WEIGHT = torch.zeros(0, 2, 8), torch.ones(8)
EMPTY = {
    "rms_norm": (NO_ROWS[:, 0], {"x": NO_ROWS[:, 0], "weight": WEIGHT}),
    "qk_norm": (
        [NO_ROWS] * 2,
        {"q": NO_ROWS, "k": NO_ROWS, "q_weight": WEIGHT, "k_weight": WEIGHT},
    ),
    "rope": (
        [NO_ROWS] * 2,
        {"q": NO_ROWS, "k": NO_ROWS, "positions": torch.arange(0), "cos_sin": WEIGHT[None]},
    ),
    "merge_states": (
        NO_ROWS,
        {"out_a": NO_ROWS, "out_b": NO_ROWS, "lse_a": NO_ROWS[..., 0], "lse_b": NO_ROWS[..., 0]},
    ),
}


@pytest.mark.parametrize("op", EMPTY)
def test_a_call_without_rows_raises(op):
    result, given = EMPTY[op]
    with pytest.raises(Inconclusive, match="no value was judged"):
        oracle.verify(op, result, **given)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_answer_of_zero_is_judged_like_any_other(dtype):
    q, k, v = tokens(50)
    call, zeros = call_of(q, k, 0 * v, dtype), torch.zeros_like(q, dtype=dtype)
    rows = {"x": zeros[0], "weight": torch.ones(128, dtype=dtype)}
    assert verify(zeros, call).share == 0
    assert oracle.verify("rms_norm", norm(*rows.values(), 1e-6), **rows).share == 0
    with pytest.raises(AssertionError, match="does not match"):
        verify(zeros + 1e-4, call)


def test_a_write_into_caches_that_hold_it_already_raises():
    caches = {name: normal(3, 4, 2, 16) for name in ("k_cache", "v_cache")}
    new = {"key": normal(2, 2, 16), "value": normal(2, 2, 16), "slots": torch.tensor([5, 2])}
    write(**caches, **new)
    after = [each.clone() for each in caches.values()]
    with pytest.raises(Inconclusive, match="before the write"):
        oracle.verify("cache_write", after, **caches, **new)
    padding = new | {"slots": torch.tensor([-1, -1])}
    assert oracle.verify("cache_write", after, **caches, **padding).share == 0
