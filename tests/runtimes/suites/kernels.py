"""Our Triton kernels and the examples against the references, with every access watched."""

import math
import runpy
from pathlib import Path

import pytest
import torch

from oracle import reference
from oracle.runtimes.interpreters import watch
from oracle.targets.triton import cache_write, paged_attention, qk_norm

EXAMPLES = Path(__file__).parents[3] / "examples"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RAGGED = [(5, 70), (0, 0), (1, 0), (0, 9), (19, 19), (1, 130)]  # (queries, keys)
DECODE = [(1, 700), (0, 3), (1, 0), (1, 2)]  # few enough to be split


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(lengths, dtype, cache_dtype, heads=(6, 2), head=80, page=24, window=None):
    """Shuffled pages, views with gaps, and NaN in each slot that no query may see."""
    width = max(-(-keys // page) for _, keys in lengths)
    table = torch.randperm(len(lengths) * (width + 1)).int().view(len(lengths), -1)[:, :width]
    pool = torch.full((2, len(lengths) * (width + 1), page, heads[1], head), math.nan)
    for row, (queries, keys) in zip(table, lengths, strict=True):
        seen = torch.arange(keys)[max(0, keys - queries + 1 - (window or keys + 1)) :]
        pool[:, row[seen // page], seen % page] = torch.randn(2, len(seen), heads[1], head)
    scale = 1 / 16 if cache_dtype.itemsize == 1 else 1
    queries, keys = torch.tensor([(0, 0), *lengths]).T
    return {
        "q": torch.randn(int(queries.sum()), heads[0] + 1, head).to(dtype)[:, 1:],
        "k_cache": (pool[0] / scale).to(cache_dtype),
        "v_cache": (pool[1] / scale).to(cache_dtype).transpose(1, 2).contiguous().transpose(1, 2),
        "block_table": table,
        "seq_lens": keys[1:].int(),
        "query_start": queries.cumsum(0).int(),
        "scale": head**-0.5,
        "window": window,
    } | ({"k_scale": scale, "v_scale": scale / 3} if scale != 1 else {})


def tensors(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def assert_attends(arguments, splits):
    q, expected = arguments["q"], reference.paged_attention(**arguments)
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:2], math.nan)
    buffers = tensors(arguments) | {"out": out, "lse": lse}

    def scratch(name, shape, dtype):
        return buffers.setdefault(name, torch.full(shape, math.nan, dtype=dtype))

    with watch(buffers):
        paged_attention(
            **arguments,
            out=out,
            lse=lse,
            scratch=scratch,
            max_seq_len=int(arguments["seq_lens"].max()),
            max_query_len=int(arguments["query_start"].diff().max()),
        )
    assert ("totals" in buffers) == splits
    # The weights and the result are rounded once each; the dots add float32 errors.
    summing = q.shape[-1] * torch.finfo(FP32).eps
    largest = expected.out.abs().max().item()
    rounding = (torch.finfo(q.dtype).eps + summing) * largest
    torch.testing.assert_close(out.double(), expected.out, rtol=0, atol=rounding)
    torch.testing.assert_close(lse.double(), expected.lse, rtol=summing, atol=summing)


@pytest.mark.parametrize("lengths", [RAGGED, DECODE])
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "heads", "head", "page"),
    [
        (BF16, BF16, (6, 2), 80, 24),
        (FP16, E4M3, (71, 1), 32, 1),
        (BF16, E5M2, (2, 2), 256, 256),
        (FP32, torch.int8, (5, 1), 120, 16),
    ],
)
def test_attention_in_each_format_and_shape(lengths, dtype, cache_dtype, heads, head, page):
    assert_attends(batch(lengths, dtype, cache_dtype, heads, head, page), lengths is DECODE)


@pytest.mark.parametrize("lengths", [RAGGED, DECODE])
@pytest.mark.parametrize(
    "features",
    [
        {"window": 1},
        {"window": 200, "causal": False},
        {"softcap": 0.5, "scale": 100.0},
        {"alibi_slopes": torch.arange(6) / 8, "sinks": torch.tensor([-math.inf, 0, 3, -9, 200, 1])},
    ],
)
def test_attention_features(lengths, features):
    arguments = batch(lengths, FP16, FP16, window=features.get("window")) | features
    assert_attends(arguments, lengths is DECODE and features.get("window") != 1)


def test_attention_reaches_pages_past_2_to_the_32(tmp_path):
    arguments = batch([(1, 40), (2, 9)], FP16, FP16, head=64, page=16)
    expected = reference.paged_attention(**arguments).out
    for name in ("k_cache", "v_cache"):
        small = arguments[name]
        stride = 2**32 // (len(small) - 2) // 64 * 64
        sparse = torch.from_file(str(tmp_path / name), True, stride * len(small), dtype=FP16)
        arguments[name] = sparse.as_strided(small.shape, (stride, 128, 64, 1)).copy_(small)
    assert torch.equal(reference.paged_attention(**arguments).out, expected)
    assert_attends(arguments, splits=False)


@pytest.mark.parametrize("tokens", [0, 11])
@pytest.mark.parametrize("cache_dtype", [BF16, E4M3, E5M2, torch.int8])
def test_the_cache_write_is_exact_and_touches_nothing_else(cache_dtype, tokens):
    fused = (torch.randn(tokens, 7, 80) * 10 ** torch.randint(-4, 6, (tokens, 7, 1))).to(BF16)
    fused[..., :3] = torch.tensor([math.inf, -math.inf, 0.75])
    slots = torch.randperm(4 * 24)[:tokens]
    slots[::3] = -slots[::3] - 1
    k_cache, v_cache = torch.ones(2, 4, 24, 3, 96).to(cache_dtype)[..., :80]
    arguments = {"key": fused[:, :3], "value": fused[:, 4:], "slots": slots}
    arguments |= {"k_cache": k_cache, "v_cache": v_cache.clone()}
    arguments |= {"k_scale": 0.3, "v_scale": 0.5} if cache_dtype.itemsize == 1 else {}
    expected = reference.cache_write(**arguments)
    with watch(tensors(arguments)):
        cache_write(**arguments)
    for name, wanted in zip(("k_cache", "v_cache"), expected, strict=True):
        assert torch.equal(arguments[name].float(), wanted.float())


@pytest.mark.parametrize("tokens", [0, 13])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_norm_works_in_place_on_a_fused_tensor(dtype, tokens):
    fused = (torch.randn(tokens, 9, 96) * 300).to(dtype)
    before, (q_weight, k_weight) = fused.clone(), torch.randn(2, 96).to(dtype)
    arguments = {"q": fused[:, :5], "k": fused[:, 5:7], "q_weight": q_weight, "k_weight": k_weight}
    expected = reference.qk_norm(**arguments, eps=1e-6, k_eps=1e5)
    with watch(arguments):
        qk_norm(**arguments, eps=1e-6, k_eps=1e5)
    torch.testing.assert_close(fused[:, :7], torch.cat(expected, 1).to(dtype))
    assert torch.equal(fused[:, 7:], before[:, 7:])


@pytest.mark.parametrize("keys", [31, 32, 33])
@pytest.mark.parametrize("example", ["paged_decode", "paged_decode_bug"])
def test_only_the_buggy_example_loses_a_key_and_only_from_a_full_page(example, keys):
    arguments = batch([(1, keys)], FP16, FP16, head=64, page=16)
    del arguments["query_start"], arguments["window"]
    with watch(tensors(arguments)):
        out = runpy.run_path(str(EXAMPLES / f"{example}.py"))["attend"](**arguments)
    arguments["seq_lens"] -= int(example == "paged_decode_bug" and keys == 32)
    expected, eps = reference.paged_attention(**arguments).out, torch.finfo(FP16).eps
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=eps * expected.abs().max())
