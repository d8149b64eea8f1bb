"""A batch of attention as many copies of its sequences, which share their pages."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from oracle.core.paged.forms import FORMS
from oracle.core.paged.op import CACHES
from oracle.core.paged.scales import SCALE_ARGUMENTS

MOST_SEQUENCES = 4096  # that an engine runs at once
# The tensors with a row for each token, for each sequence, or for each page in use.
BY_ROW = (
    *("q", "out", "lse", "exp_sums", "max_logits", "tmp_output", "block_table", "seq_lens"),
    *("last_page_len", "past_lens", "kv_indices", "block_indices"),
)
_OFFSETS = ("query_start", "subsequence_begins", "kv_indptr", "block_indices_begins")
_COUNTS = ("num_seqs", "num_seqs_tensor")
_SHARED = (
    *("scale", "causal", "window", "chunk_size", "lookback", "softcap", "alibi_slopes", "sinks"),
    *("q_scale", "q_scale_tensor", "kv_head_mapping", "dtype", "value_size", "partition_size"),
    "output_scale",
)
KNOWN = {*BY_ROW, *_COUNTS, *_SHARED, *FORMS, *CACHES, *SCALE_ARGUMENTS, "scratch"}


def metadata(values: Mapping[str, object], copies: int) -> dict[str, object]:
    """The offsets and the counts of so many copies."""
    found: dict[str, object] = {}
    for name, value in values.items():
        if name in _OFFSETS and isinstance(value, Tensor):
            ends = value.diff().repeat(copies).cumsum(0, dtype=value.dtype)
            found[name] = torch.cat([value[:1], ends])
        elif name in _COUNTS and isinstance(value, Tensor | int):
            found[name] = value * copies
    return found
