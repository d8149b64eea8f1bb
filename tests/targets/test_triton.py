"""Our Triton launchers refuse bad input by name, before any kernel runs."""

import importlib

import pytest
import torch

from oracle.declare import UsageError

pytest.importorskip("triton")
ours = importlib.import_module("oracle.targets.triton")
tiling = importlib.import_module("oracle.targets.triton.tiling")

Q, K = torch.zeros(3, 4, 32), torch.zeros(3, 2, 32)
CACHE, LSE, INDEX = torch.zeros(5, 16, 2, 32), torch.zeros(3, 4), torch.zeros(3, dtype=torch.int64)
BATCH = {
    "q": Q,
    "k_cache": CACHE,
    "v_cache": CACHE,
    "block_table": torch.zeros(2, 1, dtype=torch.int32),
    "seq_lens": torch.ones(2, dtype=torch.int32),
    "query_start": torch.arange(3, dtype=torch.int32),
    "out": Q,
    "lse": LSE,
    "scale": 1.0,
}
THREE_HEADS = torch.zeros(5, 16, 3, 32)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"q": Q[0]}, r"q must have shape \[any, any, any\], not \[4, 32\]"),
        ({"q": torch.zeros(3, 4, 64)[..., ::2]}, "the last axis of q must have stride 1, not 2"),
        ({"out": Q[..., :16]}, r"out must have shape \[3, 4, 32\]"),
        ({"v_cache": CACHE[:, :8]}, r"v_cache must have shape \[any, 16, 2, any\]"),
        ({"k_cache": THREE_HEADS, "v_cache": THREE_HEADS}, "3 KV heads do not divide 4"),
        ({"lse": LSE.T}, r"lse must have shape \[3, 4\]"),
        ({"sinks": torch.zeros(2)}, r"sinks must have shape \[4\]"),
        ({"query_start": BATCH["seq_lens"]}, r"query_start must have shape \[3\]"),
        ({"block_table": BATCH["block_table"][:1]}, r"block_table must have shape \[2, any\]"),
        ({"num_seqs": 3}, "num_seqs must be from 0 to 2, not 3"),
        ({"window": -1}, "window must be None or a count of keys, not -1"),
    ],
)
def test_attention_names_the_argument_at_fault(wrong, words):
    with pytest.raises(UsageError, match=words):
        ours.invariant_attention(**BATCH | wrong)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ours.cache_write(K, K, CACHE, CACHE, INDEX[:2]), r"slots must have shape \[3\]"),
        (lambda: ours.cache_write(Q, Q, CACHE, CACHE, INDEX), "k_cache must have shape"),
        (lambda: ours.qk_norm(Q, K, Q[0, 0], Q[0, 0, :8], eps=1, k_eps=1), "k_weight must have"),
        (lambda: ours.rope(Q, K, INDEX, torch.zeros(9, 34)), "even width from 2 to 32, not 34"),
        (lambda: ours.merge_states(Q, LSE, K, LSE, out=Q, lse=LSE), "out_b must have shape"),
        (lambda: ours.copy_pages(CACHE, CACHE, INDEX), r"pairs must have shape \[any, 2\]"),
        (lambda: ours.copy_pages(CACHE, THREE_HEADS, INDEX[None, :2]), "cannot copy items"),
        (lambda: ours.copy_pages(CACHE, CACHE.half(), INDEX[None, :2]), "cannot copy items"),
        (lambda: ours.cp_split(Q, 2, 2, out=Q), "no rank 2 among 2"),
        (lambda: ours.cp_gather([Q[:1], Q[:2]], out=Q), r"rank 0's shard must be \[2, 4, 32\]"),
        (lambda: ours.cp_query_lens(INDEX, 0, 0), "no rank 0 among 0"),
    ],
)
def test_the_other_kernels_name_it_too(call, words):
    with pytest.raises(UsageError, match=words):
        call()


@pytest.mark.parametrize("group", [1, 3, 4, 16, 71])
@pytest.mark.parametrize("rows", [16, 128])
def test_the_grid_has_a_tile_for_every_row_of_any_batch(rows, group):
    cut, generator = tiling.Tiling(rows, 64, 1), torch.Generator().manual_seed(0)
    lengths = torch.randint(0, 70, (500,), generator=generator).tolist()
    for seq, length in enumerate(lengths):
        before = sum(lengths[:seq])
        own = cut.tiles(before + length, seq + 1, group) - cut.tiles(before, seq, group)
        assert 0 <= own - -(-length * group // rows) <= 1
