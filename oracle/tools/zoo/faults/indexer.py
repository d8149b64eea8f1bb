"""A plain indexer, with its faults and its honest variants."""

from itertools import pairwise

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps
from oracle.tools.zoo.slips import changed, chopped, dense, rounded, times_zero, wrap


def indexer_logits(s: Steps) -> Tensor:
    size, lengths = s.k_cache.shape[1], s.seq_lens.tolist()
    starts = range(len(lengths) + 1) if s.query_start is None else s.query_start.tolist()
    s.logits = s.weights.new_zeros(len(s.q), max(lengths))
    for seq, (first, stop) in enumerate(pairwise(starts)):
        s.position = torch.arange(lengths[seq], device=s.q.device)
        s.page, s.row = s.block_table[seq, s.position // size].long(), s.position % size
        s.keys = s.k_cache.view(torch.uint8)[s.page, s.row].view(s.k_cache.dtype).float()
        s.scale = s.k_scale_cache[s.page, s.row]
        s.queries, s.weight = s.q[first:stop].float(), s.weights[first:stop, :, None]
        s.scores = s.queries @ s.keys.T
        s.terms = s.scores.relu() * s.weight
        s.total = s.terms.sum(1) * s.scale
        s.logits[first:stop, : lengths[seq]] = s.total
    return s.logits


def _lane_by_lane(s: Steps) -> Tensor:
    """In blocks of 32 lanes, each of whose sums is cut to 13 bits, as in Hopper's 8-bit dot."""
    total = torch.zeros_like(s.scores)
    for queries, keys in zip(s.queries.split(32, 2), s.keys.split(32, 1), strict=True):
        total = chopped(total + queries @ keys.T, 13)
    return total


def _tail(s: Steps) -> Tensor:
    """The scales past the sequence's end, in its last page."""
    return s.k_scale_cache[s.page[-1:], int(s.row[-1:].sum()) + 1 :]


_NAMES = "q weights k_cache k_scale_cache block_table seq_lens query_start"
INDEXER = Plain("indexer_logits", indexer_logits, _NAMES, {"query_start": None})

# fmt: off
INDEXER.honest("indexer")
INDEXER.but(without="query_start").honest("indexer_scales_keys_first",
    total=lambda s: ((s.queries @ (s.keys * s.scale[:, None]).T).relu() * s.weight).sum(1))
INDEXER.but(numerics={"sums": "tf32"}).honest("indexer_8_bit_dot", scores=_lane_by_lane)

INDEXER.fault("indexer_weights_before_relu", kind.MATHS, "misordered-relu", 1,
    terms=lambda s: (s.scores * s.weight).relu())
INDEXER.fault("indexer_whole_tiles_of_heads", kind.ODD, "dropped-heads", 1,
    weight=lambda s: changed(s.weight, (slice(None), slice(s.q.shape[1] // 16 * 16, None))))
INDEXER.fault("indexer_scores_in_16_bits", kind.RANGE, "narrow-arithmetic", 1,
    scores=lambda s: rounded(s.scores, torch.bfloat16))
INDEXER.fault("indexer_reads_page_tail", kind.STALE, "stale-slots", 1,
    total=lambda s: s.total + times_zero(_tail(s)))
INDEXER.fault("indexer_scales_taken_as_dense", kind.STRIDE, "strided ignored-stride",
    k_scale_cache=lambda s: dense(s.k_scale_cache))
INDEXER.fault("indexer_offset_int32", kind.OVERFLOW, "big-pool", 1,
    page=lambda s: (wrap(s.page * s.k_cache.stride(0), 32) // s.k_cache.stride(0)).clamp(min=0))
INDEXER.fault("indexer_second_split_restarts", kind.EDGE, "wrong-index",
    position=lambda s: s.position % 2048)
