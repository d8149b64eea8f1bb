"""A plain merge of many parts, with its faults and its honest variants."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps
from oracle.tools.zoo.slips import changed, rounded


def merge_many(s: Steps) -> tuple[Tensor, Tensor]:
    s.empty = ~s.lses.isfinite()
    s.logs = s.lses.masked_fill(s.empty, -math.inf) * math.log(s.lse_base)
    s.values = s.outs.float().masked_fill(s.empty[..., None], 0)
    s.peak = s.logs.amax(0).nan_to_num(neginf=0)
    s.masses = (s.logs - s.peak).exp()
    s.mass = s.masses.sum(0)
    s.shares = s.masses / s.mass.masked_fill(s.mass == 0, 1)
    s.terms = s.shares[..., None] * s.values
    s.merged = s.terms.sum(0), s.peak + s.mass.log()
    return s.merged[0].to(s.outs.dtype), s.merged[1] / math.log(s.lse_base)


def _online(s: Steps, order: Sequence[int], weights: torch.dtype) -> tuple[Tensor, Tensor]:
    """Two at a time. The weight of what it has so far is 1 less the next part's."""
    out, lse = s.values[order[0]], s.logs[order[0]]
    for part in order[1:]:
        lse = torch.logaddexp(lse, s.logs[part])
        share = rounded((s.logs[part] - lse).exp().nan_to_num(0), weights)
        out = out + share[..., None] * (s.values[part] - out)
    return out, lse


def _running_sum_in_dtype(s: Steps) -> tuple[Tensor, Tensor]:
    return functools.reduce(torch.add, s.terms.to(s.outs.dtype)), s.merged[1]


def _in_dtype(*steps: str) -> dict[str, object]:
    return {x: lambda s, x=x: rounded(getattr(s, x), s.outs.dtype) for x in steps}


MANY = Plain("merge_many", merge_many, "outs lses", {"lse_base": math.e})
EVERY_DTYPE = MANY.but(dtypes=["bfloat16", "float16", "float32"])

# fmt: off
EVERY_DTYPE.honest("merge_many_every_rounding", **_in_dtype("masses", "mass", "shares", "terms"))
EVERY_DTYPE.but(lse_base=2).honest("merge_many_online",
    merged=lambda s: _online(s, range(len(s.outs)), s.outs.dtype))
EVERY_DTYPE.honest("merge_many_odd_parts_first", merged=lambda s: _online(
    s, sorted(range(len(s.outs)), key=lambda part: -(part % 2)), torch.float32))

MANY.fault("merge_many_32_parts_at_most", kind.EDGE, "missed-part", 1,
    empty=lambda s: changed(s.empty, slice(32, None), True))
MANY.fault("merge_many_peak_of_8_parts", kind.RANGE, "overflow", 1,
    peak=lambda s: s.logs[:8].amax(0).nan_to_num(neginf=0).where(s.peak != 0, s.peak))
MANY.fault("merge_many_stops_at_an_empty_part", kind.EMPTY, "empty", 1,
    empty=lambda s: s.empty.cumsum(0) > 0)
MANY.fault("merge_many_takes_nan_as_live", kind.EMPTY, "empty-mark-nan", 1,
    empty=lambda s: s.lses.isinf())
MANY.fault("merge_many_empty_times_zero", kind.STALE, "stale-slots empty", 1,
    values=lambda s: s.outs.float())
MANY.fault("merge_many_skips_light_parts", kind.CHEAT, "", 1,
    masses=lambda s: s.masses * (s.masses > 1e-3))
MANY.fault("merge_many_sums_in_16_bits", kind.RANGE, "narrow-arithmetic", 1,
    merged=_running_sum_in_dtype)
