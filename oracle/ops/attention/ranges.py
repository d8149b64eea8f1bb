"""The attention cases that a kernel with a narrow `numerics` can hold at every stage."""

from __future__ import annotations

from oracle.core.formats import Precision, as_float32
from oracle.ops.attention.case import A

_MOST_KEYS = 4096  # with narrow sums, in which a sum of ones must fit


def moderated(case: A, precision: Precision) -> A:
    """A caller's own values stay as they are."""
    if case.probe == "recorded":
        return case
    narrow_sums = precision.sums.largest < 2**16
    if narrow_sums and case.max_seq_len > _MOST_KEYS:
        case = case.with_lengths((min(x, _MOST_KEYS), min(y, _MOST_KEYS)) for x, y in case.lengths)
    if not case.quantised:
        least, most = (1.0, 64.0) if narrow_sums else (0.01, precision.largest / 8)
        k_gain, v_gain = (min(max(gain, least), most) for gain in (case.k_gain, case.v_gain))
        case = case.but(k_gain=k_gain, v_gain=1.0 if narrow_sums else v_gain)
    room = precision.largest / 4 * case.softmax_scale * case.k_scale  # what q can carry of a logit
    most = as_float32(room / 64 if narrow_sums else room * case.k_gain)
    return case.but(peak=min(case.peak, most))
