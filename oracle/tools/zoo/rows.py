"""Plain kernels that work row by row: the norms, RoPE, and the merge of attention states."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from oracle.tools.zoo.caches import CACHE_DEFAULTS, open_cache, store
from oracle.tools.zoo.entry import Plain, Steps


def normalise(s: Steps, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    s.given, s.width = x, x.shape[-1]
    s.x = x.to(s.real)
    s.squares = s.x * s.x
    s.total = s.squares.sum(-1, keepdim=True)
    s.mean = s.total / s.width
    s.epsilon = eps
    s.inverse = (s.mean + s.epsilon).rsqrt()
    s.unit = s.x * s.inverse
    s.gain = weight.to(s.real) + s.weight_offset
    s.y = (s.unit * s.gain).to(x.dtype)
    return s.y


def qk_norm(s: Steps) -> None:
    k_eps = s.eps if s.k_eps is None else s.k_eps
    for part, x, weight, eps in ("q", s.q, s.q_weight, s.eps), ("k", s.k, s.k_weight, k_eps):
        s.part = part
        x.copy_(normalise(s, x, weight, eps))


def rms_norm(s: Steps) -> Tensor:
    return normalise(s, s.x, s.weight, s.eps)


def rope(s: Steps) -> None:
    s.rotary = s.cos_sin.shape[1]
    s.cos, s.sin = s.cos_sin[s.positions, None].to(s.real).chunk(2, -1)
    s.halves = (slice(0, s.rotary // 2), slice(s.rotary // 2, s.rotary))
    s.lanes = (slice(0, s.rotary, 2), slice(1, s.rotary, 2)) if s.interleaved else s.halves
    for part in ("q", s.q), ("k", s.k):
        s.part, s.given = part
        s.a, s.b = (s.given[..., lanes].to(s.real, copy=True) for lanes in s.lanes)
        s.new_a = s.a * s.cos - s.b * s.sin
        s.new_b = s.b * s.cos + s.a * s.sin
        s.given[..., s.lanes[0]], s.given[..., s.lanes[1]] = s.new_a, s.new_b


def rope_write(s: Steps) -> None:
    s.unturned = s.k.clone()
    rope(s)
    open_cache(s, s.k.shape[2])
    s.key = s.k
    store(s, s.key, s.value, s.slots)


def merge_states(s: Steps) -> tuple[Tensor, Tensor]:
    s.given = torch.stack([s.lse_a, s.lse_b]) * math.log(s.lse_base)
    s.empty = s.given.isinf()
    s.lses = s.given.masked_fill(s.empty, -math.inf)
    s.peak = s.lses.amax(0).nan_to_num(neginf=0)
    s.masses = (s.lses - s.peak).exp()
    s.mass = s.masses.sum(0)
    s.shares = (s.masses / s.mass.masked_fill(s.mass == 0, 1)).to(s.real)
    s.outs = torch.stack([s.out_a, s.out_b]).to(s.real)
    s.safe_outs = s.outs.masked_fill(s.empty[..., None], 0)
    s.merged = (s.shares[..., None] * s.safe_outs).sum(0).to(s.out_a.dtype)
    s.merged_lse = (s.peak + s.mass.log()) / math.log(s.lse_base)
    return s.merged, s.merged_lse


_DEFAULTS = dict(CACHE_DEFAULTS, k_eps=None, weight_offset=0, interleaved=False, lse_base=math.e)
NORM = Plain("qk_norm", qk_norm, "q k q_weight k_weight eps", _DEFAULTS)
RMS = Plain("rms_norm", rms_norm, "x weight eps", _DEFAULTS)
ROPE = Plain("rope", rope, "q k positions cos_sin interleaved", _DEFAULTS)
ROPE_WRITE = Plain("rope_write", rope_write, f"{ROPE.wants} value k_cache v_cache slots", _DEFAULTS)
MERGE = Plain("merge_states", merge_states, "out_a out_b lse_a lse_b", _DEFAULTS)
