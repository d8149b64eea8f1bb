"""Which of attention's tensors are weights, which grow with the batch, and how far they may."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from random import Random

import torch
from torch import Tensor

from oracle.core.formats import Precision, as_float32
from oracle.core.paged.forms import FORMS
from oracle.core.paged.op import CACHES
from oracle.core.paged.scales import SCALE_ARGUMENTS
from oracle.core.views import Activation
from oracle.ops.attention import generate
from oracle.ops.attention.case import PER_HEAD, A
from oracle.ops.attention.expected import AttentionJudge

_MOST_SEQUENCES = 4096  # that an engine runs at once
# The tensors with a row for each token, for each sequence, or for each page in use.
_BY_ROW = (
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
_REPEATABLE = {*_BY_ROW, *_COUNTS, *_SHARED, *FORMS, *CACHES, *SCALE_ARGUMENTS, "scratch"}
_MOST_KEYS = 4096  # with narrow sums, in which a sum of ones must fit


class AttentionRoles(AttentionJudge[A]):
    """A batch is repeated as many copies of its sequences, which share their pages."""

    retypable = dict.fromkeys(PER_HEAD, "float32")
    weight_names = ("sinks",)

    @property
    def many_rows(self) -> Sequence[str]:  # type: ignore[override]
        return ("queries", "sequences") if self.ragged else ("sequences",)

    def has(self, case: A, name: str) -> bool:
        return getattr(case, name, True) is not None

    def activations(self, case: A) -> Mapping[str, Activation]:
        rows, keys, heads = case.rows, sum(case.seq_lens), case.kv_heads
        k, v = (heads, case.head_size), (heads, case.v_lanes)
        return {
            "q": Activation((rows, case.q_heads, case.head_size)),
            **{"key": Activation((rows, *k)), "value": Activation((rows, *v))},
            **{"k": Activation((keys, *k)), "v": Activation((keys, *v))},
            "out": Activation((rows, case.q_heads, case.v_lanes), contiguous=True),
        }

    @property
    def repeatable(self) -> bool:  # type: ignore[override]
        return "no_prefix" not in self.waived and _REPEATABLE.issuperset(self.kernel.wants)

    def row_axes(self, case: A) -> Mapping[str, int]:
        return dict.fromkeys(_BY_ROW, 0)

    def most_copies(self, case: A) -> int:
        most = 0 if case.padding_seqs else _MOST_SEQUENCES // case.num_seqs
        return min(super().most_copies(case), most)

    def repeated_metadata(self, values: Mapping[str, object], copies: int) -> Mapping[str, object]:
        """The offsets and the counts of so many copies."""
        found: dict[str, object] = {}
        for name, value in values.items():
            if name in _OFFSETS and isinstance(value, Tensor):
                ends = value.diff().repeat(copies).cumsum(0, dtype=value.dtype)
                found[name] = torch.cat([value[:1], ends])
            elif name in _COUNTS and isinstance(value, Tensor | int):
                found[name] = value * copies
        return found

    def telling(self, rng: Random, case: A) -> A:
        case = case.but(probe="weights", peak=3.0, padding_seqs=0, padding_rows=0)
        return generate.with_quantised_q(rng, case) if case.q_scale else case

    def moderated(self, case: A, precision: Precision) -> A:
        """A caller's own values stay as they are."""
        if case.probe == "recorded":
            return case
        narrow_sums = precision.sums.largest < 2**16
        if narrow_sums and case.max_seq_len > _MOST_KEYS:
            case = case.with_lengths(
                (min(x, _MOST_KEYS), min(y, _MOST_KEYS)) for x, y in case.lengths
            )
        if not case.quantised:
            least, most = (1.0, 64.0) if narrow_sums else (0.01, precision.largest / 8)
            k_gain, v_gain = (min(max(gain, least), most) for gain in (case.k_gain, case.v_gain))
            case = case.but(k_gain=k_gain, v_gain=1.0 if narrow_sums else v_gain)
        room = precision.largest / 4 * case.softmax_scale * case.k_scale  # of a logit, in q
        most = as_float32(room / 64 if narrow_sums else room * case.k_gain)
        return case.but(peak=min(case.peak, most))
