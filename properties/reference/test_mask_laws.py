"""Spans, chunks, custom masks and sparse MLA, each in terms of plainer attention."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import (
    assert_close,
    page_sizes,
    paged,
    problems,
    rngs,
    single_problems,
)

UNMASKED = ["causal", "window", "alibi_slopes"]


@given(single_problems(without=UNMASKED), st.integers(0, 3))
def test_one_span_over_everything_lifts_the_causal_rule(problem, beyond):
    sequence, options = problem
    spans = torch.tensor([[3, 3], [0, len(sequence.k) - 1 + beyond]])
    both_ways = ref.attention(*sequence, causal=False, **options)
    assert_close(ref.attention(*sequence, spans=spans, window=1, **options), both_ways)


@given(single_problems(without=UNMASKED), st.integers(0, 3))
def test_chunks_of_one_are_a_window(problem, lookback):
    sequence, options = problem
    chunked = ref.attention(*sequence, chunk_size=1, lookback=lookback, **options)
    assert_close(chunked, ref.attention(*sequence, window=lookback + 1, **options))


@given(single_problems(without=UNMASKED), st.integers(1, 5), st.integers(0, 2))
def test_a_query_in_chunks_sees_a_sequence_that_begins_with_its_oldest(problem, size, lookback):
    (q, k, v), options = problem
    first = max((len(k) - 1) // size - lookback, 0) * size
    chunked = ref.attention(q[-1:], k, v, chunk_size=size, lookback=lookback, **options)
    assert_close(chunked, ref.attention(q[-1:], k[first:], v[first:], **options))


@given(problems(without=UNMASKED), page_sizes, rngs, st.booleans())
def test_a_mask_of_ones_or_a_triangle_replaces_the_causal_rule(problem, page_size, rng, causal):
    sequences, options = problem
    batch = paged(sequences, page_size, rng)
    ones = [torch.ones(len(q), len(k), dtype=torch.bool) for q, k, _ in sequences]
    tables = [x.tril(x.shape[1] - len(x)) for x in ones] if causal else ones
    masks = {
        "mask": torch.cat([each.flatten() for each in tables]),
        "mask_start": torch.tensor([0, *map(torch.numel, tables)]).cumsum(0),
    }
    masked = ref.paged_attention(*batch, **masks, causal=not causal, **options)
    assert_close(masked, ref.paged_attention(*batch, causal=causal, **options))


@given(st.integers(1, 9), st.integers(1, 4), rngs)
def test_sparse_mla_is_dense_mla_on_the_rows_that_are_listed(keys, holes, rng):
    q, cache = torch.randn(1, 2, 6, generator=rng), torch.randn(keys, 1, 6, generator=rng)
    listed = torch.randperm(keys + holes, generator=rng)[: holes + 1] - holes
    rows = listed[listed >= 0]
    whole = torch.arange(keys)[None], torch.tensor([keys])
    sparse = ref.mla_attention(q, cache, *whole, value_size=4, topk_indices=listed[None])
    dense = ref.mla_attention(q, cache, rows[None], torch.tensor([len(rows)]), value_size=4)
    assert_close(sparse, dense)
