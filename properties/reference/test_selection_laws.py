"""Top-k and the indexer's logits."""

import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle.reference.selection import indexer_logits, top_k
from properties.reference.drawing import assert_close, assert_same, int32, normal, rngs

SCORES = st.sampled_from([-math.inf, -1.5, -1e-45, -0.0, 0.0, 1e-45, 2.0, math.inf])
rows = st.lists(st.lists(SCORES, max_size=7), min_size=1, max_size=3)
ks = st.integers(1, 8)
batches = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=3)


def picks(candidates, k, starts=None, **options):
    """The other columns hold NaN."""
    scores = torch.full((len(candidates), 12), math.nan)
    for row, start, values in zip(scores, starts or [0] * 3, candidates, strict=False):
        row[start : start + len(values)] = torch.tensor(values)
    starts = starts and int32(starts[: len(candidates)])
    return top_k(scores, int32(map(len, candidates)), k, starts, **options).tolist()


@given(rows, ks, st.sampled_from([("first", 1), ("last", -1)]))
def test_picks_are_the_largest_candidates_and_then_padding(candidates, k, rule):
    ties, way = rule
    for values, found in zip(candidates, picks(candidates, k, ties=ties), strict=True):
        best = sorted(range(len(values)), key=lambda i: (-values[i], way * i))
        assert found == (best + [-1] * k)[:k]


@given(rows, ks, st.lists(st.integers(0, 5), min_size=3, max_size=3))
def test_indices_count_from_the_start_of_the_row(candidates, k, starts):
    assert picks(candidates, k, starts) == picks(candidates, k)


@given(st.lists(SCORES, max_size=10), st.integers(0, 10), ks)
def test_the_best_of_each_chunks_best_are_the_best(values, cut, k):
    left, right = picks([values[:cut], values[cut:]], k)
    kept = sorted([i for i in left if i >= 0] + [cut + i for i in right if i >= 0])
    (final,) = picks([[values[i] for i in kept]], k)
    assert [kept[i] if i >= 0 else -1 for i in final] == picks([values], k)[0]


def paged(batch, page_size, rng):
    """Arguments for (queries, cached keys) of each sequence, with NaN in every unused slot."""
    width, totals = 8 // page_size + 1, [sum(each) for each in batch]
    table = torch.randperm(len(batch) * width, generator=rng).view(len(batch), width)
    cache = torch.full((table.numel(), page_size, 5), math.nan, dtype=torch.float64)
    keys = [normal(rng, total, 5) for total in totals]
    for pages, rows in zip(table, keys, strict=True):
        position = torch.arange(len(rows))
        cache[pages[position // page_size], position % page_size] = rows
    starts = int32(accumulate((new for new, _ in batch), initial=0))
    q, weights = normal(rng, int(starts[-1]), 3, 4), normal(rng, int(starts[-1]), 3)
    return (q, weights, cache[..., :4], cache[..., 4], table, int32(totals), starts), keys


@given(batches, st.integers(1, 4), rngs)
def test_a_logit_is_the_scaled_and_weighted_sum_of_rectified_scores(batch, page_size, rng):
    arguments, keys = paged(batch, page_size, rng)
    tokens = iter(zip(indexer_logits(*arguments), *arguments[:2], strict=True))
    for (new, cached), rows in zip(batch, keys, strict=True):
        for position in range(cached, cached + new):
            logits, q, weights = next(tokens)
            seen = [row[4] * weights @ (q @ row[:4]).clamp(min=0) for row in rows[: position + 1]]
            assert_close(logits[: position + 1], torch.stack(seen))
            assert logits[position + 1 :].isneginf().all()


@given(batches, rngs)
def test_logits_add_up_over_heads(batch, rng):
    (q, weights, *cache), _ = paged(batch, 2, rng)
    one, rest = (indexer_logits(q[:, h], weights[:, h], *cache) for h in ([0], [1, 2]))
    assert_close(one + rest, indexer_logits(q, weights, *cache))


def test_both_agree_with_the_indexer_of_transformers(monkeypatch):
    model = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    sizes = {"hidden_size": 8, "q_lora_rank": 8, "qk_rope_head_dim": 2, "index_head_dim": 16}
    torch.manual_seed(0)
    config = model.DeepseekV32Config(**sizes, index_n_heads=16, index_topk=5)
    layer = model.DeepseekV32Indexer(config, 0).requires_grad_(False)
    hidden, unturned = torch.randn(1, 12, 8), (torch.ones(1, 12, 2), torch.zeros(1, 12, 2))
    arguments = hidden, hidden, unturned, torch.arange(13)[None]
    their_picks = layer(*arguments)[0]
    monkeypatch.setattr(model, "select_indexer_tokens", lambda scores, *_: scores)
    their_logits = layer(*arguments)[0]

    q, weights = layer.wq_b(hidden[0]).view(12, 16, 16), layer.weights_proj(hidden[0]) / 4
    keys, scales = layer.k_norm(layer.wk(hidden[0])).view(3, 4, 16), torch.full((3, 4), 0.25)
    batch = int32([[2, 1, 0]]), int32([12]), int32([0, 12])
    logits = indexer_logits(q, weights, keys.flip(0), scales, *batch)
    assert_close(logits.float().tril(), their_logits.tril())
    ours = top_k(logits, torch.arange(1, 13), 5)
    assert_same(ours.sort().values, their_picks.int().sort().values)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lengths": int32([4])}, "lengths must end within 3 columns"),
        ({"row_starts": int32([-1])}, "row_starts must not be negative"),
        ({"scores": torch.tensor([[1, math.nan, 2]])}, "scores must not be NaN"),
        ({"k": 0}, "k must be at least 1"),
        ({"ties": "any"}, "ties must be"),
    ],
)
def test_top_k_names_a_bad_argument(change, words):
    with pytest.raises(ValueError, match=words):
        top_k(**{"scores": torch.zeros(1, 3), "lengths": int32([2]), "k": 1} | change)
