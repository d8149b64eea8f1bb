"""Inputs that are valid by construction, and the two ways in which results are compared."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from oracle import reference as ref

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
page_sizes = st.integers(1, 5)
rngs = st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))


class Sequence(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


class Batch(NamedTuple):
    """The positional arguments of `paged_attention`."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor


class Write(NamedTuple):
    """The positional arguments of `cache_write`."""

    key: torch.Tensor
    value: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    slots: torch.Tensor


def assert_close(ours, expected):
    """Equal up to the rounding of their dtype."""
    torch.testing.assert_close(ours, expected)


def assert_same(ours, expected):
    """The same shapes, dtypes and bits, in one tensor or in several."""
    if not isinstance(ours, torch.Tensor):
        for our_part, part in zip(ours, expected, strict=True):
            assert_same(our_part, part)
        return
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    assert _bytes(ours) == _bytes(expected), f"{ours} is not {expected}"


def _bytes(x):
    return x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8).tolist()


def at_most(smaller, larger):
    """Elementwise <=, up to rounding."""
    return bool(((smaller <= larger) | torch.isclose(smaller, larger)).all())


def normal(rng, *shape):
    return torch.randn(shape, generator=rng, dtype=torch.float64)


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32)


@st.composite
def sequence_lists(draw, *, decode=False, min_queries=0, head_size=None):
    """One to three sequences. V is as wide as K only where `head_size` is given."""
    rng, kv_heads, group = draw(rngs), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    head, value_size = (head_size or draw(st.integers(1, 5)) for _ in "kv")
    sequences = []
    for _ in range(draw(st.integers(1, 3))):
        keys = draw(st.integers(min_queries, 10))
        queries = 1 if decode else draw(st.integers(min_queries, keys))
        q = normal(rng, queries, kv_heads * group, head)
        k, v = normal(rng, keys, kv_heads, head), normal(rng, keys, kv_heads, value_size)
        sequences.append(Sequence(q, k, v))
    return sequences


@st.composite
def features(draw, sequence, without=()):
    """Any subset of attention's options, for the heads of this sequence."""
    rng, q_heads, kv_heads = draw(rngs), sequence.q.shape[1], sequence.k.shape[1]
    offered = {
        "scale": draw(st.floats(0.1, 2)),
        "causal": False,
        "window": draw(st.integers(1, 6)),
        "softcap": draw(st.floats(0.5, 5)),
        "alibi_slopes": normal(rng, q_heads).abs(),
        "sinks": normal(rng, q_heads),
        "kv_head_mapping": torch.randint(kv_heads, (q_heads,), generator=rng),
    }
    return {name: x for name, x in offered.items() if name not in without and draw(st.booleans())}


@st.composite
def problems(draw, without=(), **sizes):
    """(sequences, features)"""
    sequences = draw(sequence_lists(**sizes))
    return sequences, draw(features(sequences[0], without))


def single_problems(without=(), **sizes):
    """(sequence, features), with at least one query."""
    return problems(without, min_queries=1, **sizes).map(lambda drawn: (drawn[0][0], drawn[1]))


def paged(sequences, page_size, rng, padding=math.nan):
    """The sequences in shuffled pages. Every other slot holds `padding`."""
    width = max(len(each.k) for each in sequences) // page_size + 1
    pages = len(sequences) * width + 1
    table = torch.randperm(pages, generator=rng)[1:].reshape(-1, width)
    caches = [x.new_full((pages, page_size, *x.shape[1:]), padding) for x in sequences[0][1:]]
    for row, each in zip(table.tolist(), sequences, strict=True):
        for j in range(len(each.k)):
            for cache, x in zip(caches, each[1:], strict=True):
                cache[row[j // page_size], j % page_size] = x[j]
    return Batch(
        torch.cat([each.q for each in sequences]),
        *caches,
        table.int(),
        int32(len(each.k) for each in sequences),
        int32(accumulate((len(each.q) for each in sequences), initial=0)),
    )


def new_tokens(sequences):
    """The keys and the values that belong to the queries."""
    new = [(k[len(k) - len(q) :], v[len(k) - len(q) :]) for q, k, v in sequences]
    return [torch.cat(each) for each in zip(*new, strict=True)]


def before_the_write(sequences, page_size, rng):
    """(a batch whose caches lack the new tokens, the same batch with them)"""
    twin, stale = rng.clone_state(), [Sequence(q, k.clone(), v.clone()) for q, k, v in sequences]
    for q, k, v in stale:
        k[len(k) - len(q) :] = v[len(k) - len(q) :] = 7
    return paged(stale, page_size, rng, padding=0), paged(sequences, page_size, twin, padding=0)


def dense(sequences, **options):
    """Dense attention of each sequence alone, end to end."""
    each = [ref.attention(*sequence, **options) for sequence in sequences]
    return ref.Attended(*(torch.cat(parts) for parts in zip(*each, strict=True)))


@st.composite
def writes(draw, dtypes=(torch.float32, torch.bfloat16, *FP8, torch.int8), head_size=3):
    """Up to six tokens, some of them padding, and caches that already hold other values."""
    rng, dtype = draw(rngs), draw(st.sampled_from(dtypes))
    shape = draw(st.integers(1, 4)), draw(page_sizes), draw(st.integers(1, 3)), head_size
    slots = draw(st.lists(st.integers(-2, shape[0] * shape[1] - 1), max_size=6, unique=True))
    key, value = (9 * normal(rng, len(slots), *shape[2:]).float() for _ in "kv")
    caches = ((9 * normal(rng, *shape)).to(dtype) for _ in "kv")
    return Write(key, value, *caches, int32(slots).long())
