"""The merge of many parts, and the slot tables."""

import functools
import math
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from oracle.reference.merge import merge_many
from oracle.reference.slots import key_slots, slot_mapping
from properties.reference.drawing import assert_close, assert_same, int32, normal, page_sizes, rngs

spans = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=4)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), rngs)
def test_merging_attention_over_parts_gives_attention_over_all_keys(sizes, rng):
    """Both sides are torch's own attention."""
    q, k, v = normal(rng, 2, 3, 4), normal(rng, 2, sum(sizes), 4), normal(rng, 2, sum(sizes), 4)

    def attended(k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v), (q @ k.mT / 2).logsumexp(
            2
        )

    outs, lses = zip(*map(attended, k.split(sizes, 1), v.split(sizes, 1)), strict=True)
    assert_close(tuple(merge_many(torch.stack(outs), torch.stack(lses))), attended(k, v))


@given(st.integers(1, 5), rngs)
def test_parts_can_be_merged_two_at_a_time_in_any_order(parts, rng):
    outs, lses = normal(rng, parts, 2, 3, 4), 50 * normal(rng, parts, 2, 3)
    states = [(outs[part], lses[part]) for part in torch.randperm(parts, generator=rng)]
    pairwise = functools.reduce(lambda a, b: ref.merge_states(*a, *b), states)
    assert_close(tuple(merge_many(outs, lses)), tuple(pairwise))


@given(st.sampled_from([-math.inf, math.inf, math.nan]), st.integers(0, 2), rngs)
def test_an_empty_part_is_not_read(mark, part, rng):
    outs, lses = normal(rng, 3, 2, 3, 4), normal(rng, 3, 2, 3)
    others = torch.arange(3) != part
    outs[part], lses[part] = math.nan, mark
    assert_close(merge_many(outs, lses), merge_many(outs[others], lses[others]))
    nothing = merge_many(outs[~others], lses[~others])
    assert not nothing.out.any() and nothing.lse.isneginf().all()


def table_for(batch, rng):
    table = torch.randint(2**31, (len(batch), 8), generator=rng).int()
    return table, int32(accumulate((count for count, _ in batch), initial=0))


@given(spans, page_sizes, st.integers(0, 3), rngs)
def test_a_slot_is_its_pages_first_plus_the_row_and_stale_tokens_get_none(batch, page, stale, rng):
    table, starts = table_for(batch, rng)
    tokens = [(s, first + i) for s, (count, first) in enumerate(batch) for i in range(count)]
    positions = torch.tensor([p for _, p in tokens] + [10**9] * stale, dtype=torch.long)
    slots = [int(table[s, p // page]) * page + p % page for s, p in tokens]
    assert slot_mapping(table, starts, positions, page).tolist() == slots + [-1] * stale
    assert key_slots(table, starts, page, int32(first for _, first in batch)).tolist() == slots


@given(spans, page_sizes, rngs)
def test_keys_begin_at_0_by_default(batch, page, rng):
    table, starts = table_for(batch, rng)
    assert_same(key_slots(table, starts, page), key_slots(table, starts, page, 0 * starts[1:]))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda x: slot_mapping(x, int32([0, 1]), int32([8]), 4),
            r"positions must lie in \[0, 8\)",
        ),
        (lambda x: slot_mapping(x, int32([0, 2]), int32([0]), 4), "query_start must end within"),
        (lambda x: slot_mapping(-1 - x, int32([0, 1]), int32([0]), 4), "block_table must not be"),
        (lambda x: key_slots(x, int32([1, 2]), 4), "kv_indptr must start at 0"),
        (lambda x: key_slots(x, int32([0, 2]), 4, int32([7])), "kv_indptr must count keys within"),
    ],
)
def test_a_slot_table_names_a_bad_argument(call, words):
    with pytest.raises(ValueError, match=words):
        call(int32([[3, 0]]))
