"""Context parallelism: round robin and zigzag."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle import reference as ref
from properties.reference.drawing import (
    assert_close,
    assert_same,
    int32,
    normal,
    rngs,
    single_problems,
)

token_counts = st.integers(0, 50)
rank_counts = st.integers(1, 8)
modes = st.sampled_from(["round_robin", "zigzag"])
lengths = st.lists(st.integers(0, 12), max_size=5)


def shards_of(x, ranks, mode):
    return [ref.cp_split(x, rank, ranks, mode=mode) for rank in range(ranks)]


@given(token_counts, rank_counts, modes)
def test_shards_partition_the_tokens_and_keep_their_order(tokens, ranks, mode):
    shards = shards_of(torch.arange(tokens), ranks, mode)
    assert sorted(torch.cat(shards).tolist()) == list(range(tokens))
    assert all((shard.diff() > 0).all() for shard in shards)


@given(token_counts, rank_counts, modes, rngs, st.sampled_from([(), (3,), (3, 2)]))
def test_gather_undoes_split(tokens, ranks, mode, rng, row_shape):
    x = normal(rng, tokens, *row_shape)
    assert_same(ref.cp_gather(shards_of(x, ranks, mode), mode=mode), x)


@given(token_counts, rank_counts, modes)
def test_shard_lengths_differ_by_at_most_one(tokens, ranks, mode):
    lens = [len(shard) for shard in shards_of(torch.arange(tokens), ranks, mode)]
    assert max(lens) == math.ceil(tokens / ranks) <= min(lens) + 1


@given(token_counts, modes, rngs)
def test_one_rank_holds_everything(tokens, mode, rng):
    x = normal(rng, tokens, 2)
    assert_same(ref.cp_split(x, 0, 1, mode=mode), x)


@given(token_counts, rank_counts, modes, rngs)
def test_split_commutes_with_row_wise_ops(tokens, ranks, mode, rng):
    x, weight = normal(rng, tokens, 4), normal(rng, 4)
    each_alone = [ref.rms_norm(shard, weight, eps=1) for shard in shards_of(x, ranks, mode)]
    assert_close(each_alone, shards_of(ref.rms_norm(x, weight, eps=1), ranks, mode))


@given(lengths, rank_counts)
def test_query_lens_count_each_shard_and_sum_to_each_length(lens, ranks):
    total, owner = int32([0] * len(lens)), torch.repeat_interleave(int32(lens))
    for rank in range(ranks):
        counts, held = ref.cp_query_lens(int32(lens), rank, ranks)
        assert_same(held.repeat_interleave(counts), ref.cp_split(owner, rank, ranks))
        assert counts.all() and counts.dtype == torch.int32
        total[held] += counts
    assert total.tolist() == lens


@given(token_counts, rank_counts)
def test_a_ranks_first_zigzag_block_is_as_long_as_its_second_or_one_longer(tokens, ranks):
    for rank in range(ranks):
        first, second = ref.cp_zigzag(tokens, rank, ranks).query_lens
        assert first - second in (0, 1)


@given(st.integers(0, 9), rank_counts)
def test_equal_zigzag_blocks_give_every_rank_as_many_causal_pairs(block_len, ranks):
    keys_seen = 1 + torch.arange(2 * ranks * block_len)
    assert len({int(shard.sum()) for shard in shards_of(keys_seen, ranks, "zigzag")}) == 1


@given(token_counts, rank_counts)
def test_zigzag_metadata_undoes_a_padded_all_gather(tokens, ranks):
    x, zigzag = torch.arange(tokens), ref.cp_zigzag(tokens, 0, ranks)
    gathered = torch.zeros(ranks, zigzag.padded_shard_len).long()
    for row, shard in zip(gathered, shards_of(x, ranks, "zigzag"), strict=True):
        row[: len(shard)] = shard
    unpadded = torch.cat([row[:n] for row, n in zip(gathered, zigzag.shard_lens, strict=True)])
    pieces = unpadded.split(zigzag.gathered_lens)
    assert_same(torch.cat([pieces[place] for place in zigzag.gathered_place]), x)


@given(single_problems(without=["causal"]), rank_counts)
def test_zigzag_blocks_attended_bottom_right_gather_to_causal_attention(problem, ranks):
    (q, k, v), options = problem
    prefix, shards = len(k) - len(q), []
    for rank, shard in enumerate(shards_of(q, ranks, "zigzag")):
        zigzag = ref.cp_zigzag(len(q), rank, ranks)
        blocks = zip(shard.split(zigzag.query_lens), zigzag.key_lens, strict=True)
        outs = [
            ref.attention(b, k[: prefix + n], v[: prefix + n], **options).out for b, n in blocks
        ]
        shards.append(torch.cat(outs))
    assert_close(ref.cp_gather(shards, mode="zigzag"), ref.attention(q, k, v, **options).out)


@given(single_problems(), rank_counts)
def test_round_robin_shards_attended_at_their_true_positions_gather_to_attention(problem, ranks):
    (q, k, v), options = problem
    rows = [ref.cp_rows(len(q), rank, ranks) for rank in range(ranks)]
    shards = [ref.attention(q[r], k, v, positions=len(k) - len(q) + r, **options).out for r in rows]
    assert_close(ref.cp_gather(shards), ref.attention(q, k, v, **options).out)


@given(st.integers(2, 8), st.integers(1, 4), rngs)
def test_a_round_robin_shard_is_not_bottom_right_causal(ranks, each, rng):
    q, k, v = normal(rng, 3, ranks * each, 1, 4)
    aligned = ref.attention(ref.cp_split(q, 0, ranks), k, v).out
    assert not torch.allclose(aligned, ref.cp_split(ref.attention(q, k, v).out, 0, ranks))


@given(lengths, rank_counts, st.none() | modes, st.none() | lengths.filter(len), st.booleans())
def test_padding_appends_zeros_and_is_idempotent(lens, ranks, mode, dp_tokens, extends):
    batch = ref.CpBatch(ranks, mode, "EXTEND", lens)
    once = ref.cp_pad_lens(int32(lens), batch, dp_tokens, 0, any_extends=extends)
    assert once.tolist() == lens + [0] * (len(once) - len(lens))
    assert_same(ref.cp_pad_lens(once, batch, dp_tokens, 0, any_extends=extends), once)


@given(lengths, lengths)
def test_overlaps_list_each_chunks_tokens_by_sequence(chunk_lens, seq_lens):
    tokens = iter([(s, j) for s, length in enumerate(seq_lens) for j in range(length)])
    overlaps = ref.cp_chunk_overlaps(chunk_lens, seq_lens)
    for length, chunk in zip(chunk_lens, overlaps, strict=True):
        expected = [token for _, token in zip(range(length), tokens, strict=False)]
        assert [(s, j) for s, start, stop in chunk for j in range(start, stop)] == expected
        assert all(start < stop for _, start, stop in chunk)
