"""Faults in writing and reading caches with more than one scale, and honest ways to do it."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo.entry import IGNORED, MATHS, ODD, RANGE, STALE, STRIDE, Steps
from oracle.tools.zoo.quantised import E4M3, READS, WRITES


def _in(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype).float()


def _swapped(s: Steps) -> Tensor:
    return s.nibbles.unflatten(2, (s.nibbles.shape[2] // 2, 2)).flip(3).flatten(2)


def _as_if_dense(s: Steps) -> Tensor:
    _, page_size, heads, blocks = s.scales.shape
    return s.scales.as_strided(
        s.scales.shape, (page_size * heads * blocks, heads * blocks, blocks, 1)
    )


def _with_the_last_pages_scales(s: Steps) -> Tensor:
    """The weights of the page's unused rows are 0, and are multiplied by those rows' scales."""
    return s.values + 0 * s.scales[s.page[-1]].sum(0)


def _peak_at_4_if_even(s: Steps) -> Tensor:
    return s.amax / torch.where(torch.arange(s.amax.shape[2]) % 2 == 0, 4, 6).to(s.amax.device)


def _half_away(s: Steps) -> Tensor:
    halves = (s.clamped + s.clamped.sign() / 2).clamp(max=127).trunc()
    return s.new_codes if s.new_codes.is_floating_point() else halves.to(torch.int8)


_RECIPROCAL = {"quotients": lambda s: s.blocks * (1 / s.step.where(s.step > 0, 1))[..., None]}
WRITES["head"].honest("head_scales_write", **_RECIPROCAL)
WRITES["token"].honest(
    "token_scales_write", wanted=lambda s: s.amax * (1 / s.top), new_codes=_half_away, **_RECIPROCAL
)
WRITES["nvfp4"].honest("nvfp4_write", **_RECIPROCAL)
WRITES["nvfp4"].but(cache_dtypes=["nvfp4_4over6"]).honest("nvfp4_4over6", wanted=_peak_at_4_if_even)
WRITES["int4"].honest("int4_write", step=lambda s: s.floored)
WRITES["rotated"].honest("int4_rotated_write", rotated=lambda s: _in(s.rotated, s.key))
WRITES["ds_656"].honest("ds_656_write", floored=lambda s: s.wanted, **_RECIPROCAL)
WRITES["ds_584"].honest("ds_584_write", floored=lambda s: s.amax.clamp(min=1e-4) / 448)
WRITES["ds_528"].honest("ds_528_write", floored=lambda s: s.wanted.clamp(min=1e-4))

_ROUNDS_ALL = {
    "expanded": lambda s: _in(s.expanded, s.q),
    "queries": lambda s: _in(s.queries * s.softmax_scale, s.q),
    "scaled": lambda s: s.dots,
    "weights": lambda s: _in(s.weights, s.q),
}
for _form in ("head", "token"):
    READS[_form].honest(f"{_form}_scales_attention", **_ROUNDS_ALL)
for _form in ("nvfp4", "rotated", "ds_656", "ds_584", "ds_528"):
    READS[_form].honest(f"{_form}_attention", **_ROUNDS_ALL)

WRITES["head"].fault(
    "write_scale_of_head_0", MATHS, "wrong-scale-index", 1, step=lambda s: s.step[:, :1]
)
WRITES["token"].fault("token_scale_without_abs", MATHS, "wrong-maximum", 1, amax=lambda s: s.most)
WRITES["token"].fault(
    "token_scale_without_floor", RANGE, "missing-floor", 1, floored=lambda s: s.wanted
)
WRITES["token"].fault(
    "token_scale_of_128_lanes", ODD, "wrong-maximum", 1,
    amax=lambda s: s.blocks[..., :128].abs().amax(3),
)  # fmt: skip
WRITES["nvfp4"].fault(
    "nvfp4_codes_under_unrounded_scale", RANGE, "unrounded-scale", 1,
    step=lambda s: s.wanted.clamp(max=448),
)  # fmt: skip
WRITES["nvfp4"].fault(
    "nvfp4_scale_not_clamped", RANGE, "missing-saturation", 1,
    new_scales=lambda s: s.wanted.where(s.wanted <= 464, torch.nan).to(E4M3),
)  # fmt: skip
WRITES["int4"].fault("int4_odd_lane_low", MATHS, "misordered-nibbles", 1, nibbles=_swapped)
WRITES["ds_656"].fault(
    "ds_656_scales_in_bfloat16", RANGE, "narrow-arithmetic", 1,
    floored=lambda s: s.floored.bfloat16().float(),
)  # fmt: skip
WRITES["ds_528"].fault(
    "ds_528_nearest_power", MATHS, "truncation", 1, exponent=lambda s: s.floored.log2().round()
)

READS["head"].fault(
    "read_v_scale_of_head_0", MATHS, "wrong-scale-index", 1,
    step=lambda s: s.step[:, :1] if s.side == "v" else s.step,
)  # fmt: skip
READS["token"].but(without="window").fault(
    "read_scale_of_the_pages_first_row", MATHS, "wrong-scale-index", 2,
    scales_at=lambda s: (s.page, 0 * s.row),
)  # fmt: skip
READS["token"].fault(
    "read_scales_as_dense", STRIDE, "strided ignored-stride", 1, scales=_as_if_dense
)
READS["token"].fault(
    "read_stale_scales", STALE, "leaked-slot stale-slots", 1, values=_with_the_last_pages_scales
)
READS["nvfp4"].fault("read_nvfp4_odd_lane_low", MATHS, "misordered-nibbles", 1, nibbles=_swapped)
READS["int4"].fault(
    "read_int4_without_zero_point", IGNORED, "ignored-zero-point", 1, zero=lambda s: 0 * s.zero
)
READS["ds_656"].fault(
    "read_ds_656_first_scale",
    MATHS,
    "wrong-scale-index",
    1,
    step=lambda s: s.step[..., :1].expand_as(s.step),
)
