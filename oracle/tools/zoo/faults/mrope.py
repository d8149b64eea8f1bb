"""RoPE on three axes and after a norm: plain kernels, their honest variants and their faults."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo import entry as kind
from oracle.tools.zoo.entry import Plain, Steps
from oracle.tools.zoo.rows import normalise
from oracle.tools.zoo.slips import dense, rounded, wrap


def deal(sections: tuple[int, ...], style: str) -> Tensor:
    """The axis of each pair."""
    pair = torch.arange(sum(sections))
    if style == "blocks":
        return (pair >= sections[0]).long() + (pair >= sections[0] + sections[1])
    if style == "interleaved":
        return pair % 3 * (pair // 3 < torch.tensor(sections)[pair % 3])
    axes: list[int] = []
    for axis in (pair % 3).tolist():
        while axes.count(axis) == sections[axis]:
            axis = (axis + 1) % 3
        axes.append(axis)
    return torch.tensor(axes)


def norm_and_turn(s: Steps) -> None:
    """It takes one axis or three, and has a norm if it is given weights."""
    s.pairs, s.places = s.cos_sin.shape[1] // 2, s.positions[:, None]
    if s.sections or s.axis_map is not None:
        s.axes = deal(s.sections, s.section_style) if s.sections else s.axis_map.long()
        s.places = s.positions[s.axes.to(s.q.device)].T
    pair = torch.arange(s.pairs, device=s.q.device)
    s.cos, s.sin = (s.cos_sin[s.places, pair + n][:, None] for n in (0, s.pairs))
    s.first, s.second = (2 * pair, 2 * pair + 1) if s.interleaved else (pair, pair + s.pairs)
    k_eps = s.eps if s.k_eps is None else s.k_eps
    for x, weight, eps in (s.q, s.q_weight, s.eps), (s.k, s.k_weight, k_eps):
        s.normed = x.float()
        if weight is not None:
            normalise(s, x, weight, eps)
            s.normed = s.unit * s.gain
        s.turned = _turn(s, s.normed)
        x.copy_(s.turned)


def _turn(s: Steps, x: Tensor) -> Tensor:
    x = x.to(x.dtype if not s.narrow else s.q.dtype, copy=True)
    a, b, cos, sin = x[..., s.first], x[..., s.second], s.cos.to(x.dtype), s.sin.to(x.dtype)
    x[..., s.first], x[..., s.second] = a * cos - b * sin, b * cos + a * sin
    return x


def _rounded(*steps: str) -> dict[str, object]:
    return {x: lambda s, x=x: rounded(getattr(s, x), s.q.dtype) for x in steps}


def _is_text(s: Steps) -> bool:
    return bool((s.positions[:, :1] == s.positions[:1, :1]).all())


_OFF = dict.fromkeys(("sections", "axis_map", "q_weight", "k_weight", "eps", "k_eps", "narrow"))
_DEFAULTS = dict(_OFF, section_style="blocks", weight_offset=0, real=torch.float32)
_ROPE = "q k positions cos_sin interleaved"
MROPE = Plain("rope", norm_and_turn, f"{_ROPE} sections section_style", _DEFAULTS)
MAPPED = Plain("rope", norm_and_turn, f"{_ROPE} axis_map", _DEFAULTS)
NORM_ROPE = Plain("norm_rope", norm_and_turn, f"{_ROPE} q_weight k_weight eps", _DEFAULTS)

# fmt: off
MROPE.honest("mrope_in_the_dtype", narrow=True)
MAPPED.but(dtypes=["float32", "bfloat16"]).honest("mrope_by_map")
NORM_ROPE.but("k_eps", dtypes=["float32", "float16"]).honest("norm_rope_rounds_once")
NORM_ROPE.but("sections section_style", weight_offset=1).honest("norm_mrope_every_rounding",
    narrow=True, **_rounded("unit", "normed"))

MROPE.fault("round_robin_as_interleaved", kind.IGNORED, "wrong-section-style", 1,
    section_style=lambda s: s.section_style.replace("round_robin", "interleaved"))
MROPE.fault("time_section_one_too_long", kind.EDGE, "wrong-sections", 1,
    when=lambda s: s.section_style == "blocks",
    axes=lambda s: s.axes * (torch.arange(s.pairs) != s.sections[0]))
MROPE.fault("first_token_decides_text", kind.CHEAT, "ignored-sections", 2, when=_is_text,
    positions=lambda s: s.positions[[0, 0, 0]])
MROPE.fault("position_rows_taken_as_dense", kind.STRIDE, "strided ignored-stride", 1,
    positions=lambda s: dense(s.positions))
MAPPED.fault("height_and_width_swapped", kind.MATHS, "misordered-axes", 1,
    positions=lambda s: s.positions[[0, 2, 1]])
MAPPED.fault("width_position_int16", kind.OVERFLOW, "wrapped-offset", 1,
    positions=lambda s: torch.cat([s.positions[:2], wrap(s.positions[2:], 16)]))
NORM_ROPE.fault("rope_before_norm", kind.MATHS, "misordered-rope", 1,
    turned=lambda s: _turn(s, s.unit) * s.gain)
NORM_ROPE.fault("norm_of_rotary_lanes", kind.ODD, "dropped-lanes", 1,
    mean=lambda s: s.squares[..., : 2 * s.pairs].mean(-1, keepdim=True))
NORM_ROPE.fault("unturned_lanes_not_normed", kind.ODD, "unwritten-output", 1,
    turned=lambda s: torch.cat([s.turned[..., : 2 * s.pairs], s.x[..., 2 * s.pairs :]], 2))
NORM_ROPE.but("k_eps").fault("norm_rope_ignores_k_eps", kind.IGNORED, "ignored-k-eps", 1,
    k_eps=None)
