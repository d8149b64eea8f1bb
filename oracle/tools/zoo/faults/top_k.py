"""A plain top-k, with its faults and its honest variants."""

import math

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps
from oracle.tools.zoo.slips import dense, wrap


def top_k(s: Steps) -> Tensor:
    s.picks = s.scores.new_full((len(s.scores), s.k), -1, dtype=torch.int32)
    s.starts = [0] * len(s.scores) if s.row_starts is None else s.row_starts.tolist()
    for row, start, length in zip(range(len(s.scores)), s.starts, s.lengths.tolist(), strict=True):
        s.first, s.length = start, length
        s.given = s.scores[row, s.first : s.first + s.length].float()
        s.keys = s.given + 0.0
        s.count = min(s.k, len(s.keys))
        s.chosen = s.keys.topk(s.count, sorted=False).indices
        s.picks[row, : len(s.chosen)] = s.chosen
    return s.picks


def _ranks(keys: Tensor) -> Tensor:
    """Integers in the order of the floats, with -0 below 0."""
    word = keys.view(torch.int32)
    return torch.where(word < 0, word ^ 0x7FFFFFFF, word)


def _first(s: Steps) -> Tensor:
    least = s.keys[s.chosen].min() if s.count else math.inf
    above, tied = (s.keys > least).nonzero()[:, 0], (s.keys == least).nonzero()[:, 0]
    return torch.cat([above, tied[: s.count - len(above)]])


def _last(s: Steps) -> Tensor:
    return s.keys.sort(stable=True).indices[len(s.keys) - s.count :]


def _in_chunks(s: Steps, chunk: int, each: int) -> Tensor:
    """Each chunk hands on its `each` best."""
    parts = enumerate(s.keys.split(chunk))
    kept = torch.cat([n * chunk + part.topk(min(each, len(part))).indices for n, part in parts])
    return kept[s.keys[kept].topk(s.count).indices]


def _one_buffer(s: Steps) -> Tensor:
    """The bin of the k-th score is refined in a buffer, and what does not fit there is lost."""
    bins = _ranks(s.keys) >> 20
    crowd = (bins == bins[s.chosen].min()).nonzero()[:, 0]
    return s.keys.index_fill(0, crowd[16_384:], -math.inf).topk(s.count).indices


def _masked(s: Steps) -> Tensor:
    """The columns past the row's end take part as -inf."""
    padded = torch.nn.functional.pad(s.keys, (0, 8), value=-math.inf)
    return padded.sort(stable=True).indices[len(padded) - s.count :]


def _without_padding(s: Steps) -> None:
    s.out.copy_(torch.where(s.picks < 0, s.out, s.picks))


TOP_K = Plain("top_k", top_k, "scores lengths k row_starts", {"row_starts": None})
EVERY_DTYPE = TOP_K.but(dtypes=["float32", "bfloat16", "float16"])

# fmt: off
EVERY_DTYPE.honest("top_k")
EVERY_DTYPE.but(ties="first").honest("top_k_first", chosen=_first)
TOP_K.but(without="row_starts", ties="last").honest("top_k_last", chosen=_last)
TOP_K.honest("top_k_in_chunks", chosen=lambda s: _in_chunks(s, 5000, s.k))

TOP_K.fault("top_k_bin_overflows", kind.EDGE, "crowded-scores",
    when=lambda s: vars(s).get("length", 0) > max(s.k, 16_384), chosen=_one_buffer)
TOP_K.fault("top_k_skips_last_byte", kind.RANGE, "crowded-scores",
    keys=lambda s: _ranks(s.keys) >> 8)
TOP_K.fault("top_k_index_16_bits", kind.OVERFLOW, "repeated-index wrapped-offset",
    chosen=lambda s: wrap(s.chosen, 16, signed=False))
TOP_K.fault("top_k_chunks_keep_too_few", kind.EDGE, "",
    chosen=lambda s: _in_chunks(s, 8192, max(s.k // 2, 1) if s.length > 32_768 else s.k))
TOP_K.fault("top_k_masks_with_minus_inf", kind.PADDING, "index-outside extra-candidate",
    chosen=_masked)
TOP_K.fault("top_k_start_aligned", kind.ODD, "stale-slots",
    first=lambda s: s.first // 4 * 4)
TOP_K.fault("top_k_scores_taken_as_dense", kind.STRIDE, "strided ignored-stride",
    scores=lambda s: dense(s.scores))
TOP_K.but("out").fault("top_k_padding_unwritten", kind.PADDING, "unwritten-output",
    result=_without_padding)
TOP_K.but(ties="last").fault("top_k_zero_has_a_sign", kind.RANGE, "signed-zero",
    keys=lambda s: _ranks(s.given), chosen=_last)
