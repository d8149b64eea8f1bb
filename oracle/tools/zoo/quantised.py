"""Plain kernels on caches with more than one scale. Each step runs for K and then for V."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.tools.zoo import attention
from oracle.tools.zoo.caches import raw, read
from oracle.tools.zoo.entry import Plain, Steps

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_SCALES = ("head_scales", "scale_cache", "block_scales")
_NONE = dict.fromkeys(["rotation_signs", *(f"{side}_{x}" for side in "kv" for x in _SCALES)])
_ROWS = {656: (512, 128), 584: (448, 64), 528: (512, 32)}  # the coded lanes, and those of a block


def open_side(s: Steps, side: str) -> None:
    """See the codes, the scales and any rotary lanes as [pages, page, heads, ...]."""
    s.side = side
    s.rotary, s.outer = None, getattr(s, f"{side}_scale")
    if s.layout.startswith("ds_"):
        return open_rows(s)
    s.codes = getattr(s, f"{side}_cache")
    by_head, by_token, by_block = (getattr(s, f"{side}_{name}") for name in _SCALES)
    if by_block is not None:
        s.kind, s.scales = "nvfp4", by_block
    elif by_token is not None:
        s.kind, s.scales = "int4" if s.codes.dtype == torch.uint8 else "token", by_token[..., None]
    else:
        s.kind, s.scales = "head", by_head[:, None].expand(*s.codes.shape[:3], 1)
    return None


def open_rows(s: Steps) -> None:
    pages, page_size, width = s.kv_cache.shape
    rows, (coded, block) = s.kv_cache[:, :, None], _ROWS[width]
    scales, rotary = rows[..., 512:528], rows[..., 528:]
    if width == 584:
        regions = s.kv_cache.view(pages, -1).split([576 * page_size, 8 * page_size], 1)
        rows, scales = (each.unflatten(1, (page_size, 1, -1)) for each in regions)
        scales, rotary = scales[..., : coded // block], rows[..., coded:]
    s.kind = "row" if s.layout == "ds_656" else "power"
    s.codes = rows[..., :coded].view(E4M3)
    s.scales = scales.view(torch.float32) if width == 656 else scales
    s.rotary = rotary.view(torch.bfloat16) if rotary.numel() else None


def hadamard(x: Tensor) -> Tensor:
    step = 1
    while x.shape[-1] % (2 * step) == 0:
        a, b = x.unflatten(-1, (x.shape[-1] // (2 * step), 2, step)).unbind(-2)
        x, step = torch.stack([a + b, a - b], -2).flatten(-3), 2 * step
    return x


def open_scales(s: Steps, stored: Tensor) -> None:
    """`step` and `zero`, each [tokens, heads, blocks]."""
    if s.kind == "int4":
        s.zero = (stored.view(torch.int32) & 15).float()
        s.step = (stored.view(torch.int32) & -16).view(torch.float32)
    else:
        s.zero = torch.zeros_like(stored, dtype=torch.float32)
        s.step = (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()


def find_scales(s: Steps) -> Tensor:
    s.top = {"nvfp4": 6, "int4": 15}.get(s.kind, 127 if s.codes.dtype == torch.int8 else 448)
    s.least, s.most = s.blocks.amin(3).clamp(max=0), s.blocks.amax(3).clamp(min=0)
    s.amax = s.most - s.least if s.kind == "int4" else s.most.maximum(-s.least)
    s.wanted = s.amax / s.top
    if s.kind == "nvfp4":
        return s.wanted.clamp(max=448).to(E4M3)
    s.floored = s.wanted.clamp(min=1e-6)
    if s.kind == "int4":
        zero = (-s.least / s.floored).round().clamp(0, 15).int()
        return (s.floored.view(torch.int32) & -16 | zero).view(torch.float32)
    if s.kind == "power":
        s.exponent = s.floored.log2().ceil()
        return s.exponent.exp2() if s.scales.itemsize > 1 else (s.exponent + 127).to(torch.uint8)
    return s.floored


def find_codes(s: Steps) -> Tensor:
    dtype = s.codes.dtype
    if dtype != torch.uint8:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        s.clamped = s.ratio.clamp(limits.min, limits.max)
        return (s.clamped if dtype.is_floating_point else s.clamped.round()).to(dtype)
    if s.kind == "nvfp4":
        middles = ((E2M1[1:] + E2M1[:-1]) / 2).to(s.ratio.device)
        s.nibbles = torch.bucketize(s.ratio.abs().contiguous(), middles) + 8 * (s.ratio < 0)
    else:
        s.nibbles = s.ratio.round().clamp(0, 15).long()
    return (s.nibbles[..., 0::2] + 16 * s.nibbles[..., 1::2]).to(dtype)


def cache_write(s: Steps) -> None:
    s.token = (s.slots >= 0).nonzero()[:, 0]
    for side, name in [("k", "key"), ("v", "value")][: 1 + ("value" in s.arguments)]:
        open_side(s, side)
        slot, page_size = s.slots[s.token], s.codes.shape[1]
        s.to_page, s.to_row = slot // page_size, slot % page_size
        s.x = getattr(s, name)[s.token].float()
        if s.rotary is not None:
            s.x, s.tail = s.x.split([s.codes.shape[3], s.rotary.shape[3]], 2)
            s.rotary[s.to_page, s.to_row] = s.tail.bfloat16()
        if s.rotation_signs is not None:
            s.rotated = hadamard(s.x * s.rotation_signs)
            s.x = s.rotated
        s.blocks = (s.x / s.outer).unflatten(
            2, (s.scales.shape[3], s.x.shape[2] // s.scales.shape[3])
        )
        s.new_scales = s.scales[s.to_page, s.to_row] if s.kind == "head" else find_scales(s)
        open_scales(s, s.new_scales)
        s.quotients = s.blocks / s.step.where(s.step > 0, 1)[..., None]
        s.ratio = (s.quotients + s.zero[..., None]).flatten(2)
        s.new_codes = find_codes(s)
        raw(s.codes)[s.to_page, s.to_row] = raw(s.new_codes)
        if s.kind != "head":
            s.scales_at = s.to_page, s.to_row
            raw(s.scales)[s.scales_at] = raw(s.new_scales)


def values_of(s: Steps, side: str) -> Tensor:
    """What one sequence's rows stand for: [length, kv_heads, lanes]."""
    open_side(s, side)
    s.page = s.block_table[s.seq, s.j // s.codes.shape[1]].long()
    s.row = s.j % s.codes.shape[1]
    s.stored = read(s.codes, s.page, s.row)
    if s.codes.dtype == torch.uint8:
        s.nibbles = torch.stack([s.stored % 16, s.stored // 16], 3).flatten(2).long()
        table = torch.cat([E2M1, -E2M1]) if s.kind == "nvfp4" else torch.arange(16.0)
    s.numbers = (
        table.to(s.q.device)[s.nibbles] if s.codes.dtype == torch.uint8 else s.stored.float()
    )
    s.scales_at = s.page, s.row
    open_scales(s, read(s.scales, *s.scales_at))
    s.blocks = s.numbers.unflatten(2, (s.step.shape[2], -1)) - s.zero[..., None]
    s.expanded = (s.blocks * s.step[..., None] * s.outer).flatten(2)
    if s.rotary is not None:
        s.tail = s.rotary[s.page, s.row].float()
        return torch.cat([s.expanded, s.tail], 2)
    if s.rotation_signs is not None:
        lanes = len(s.rotation_signs)
        s.rotated = hadamard(s.expanded) / (lanes & -lanes)
        return s.rotated * s.rotation_signs
    return s.expanded


def attend(s: Steps) -> Tensor:
    s.tokens, s.heads, s.head = s.q.shape
    s.softmax_scale, latent = s.scale, "kv_cache" in s.arguments
    s.output = s.q.new_zeros(s.tokens, s.heads, 512 if latent else s.head)
    s.lses = s.q.new_zeros(s.q.shape[:2], dtype=torch.float32)
    for sequence in [each for each in attention.sequences(s) if each[2] and each[3]]:
        s.seq, s.first, s.count, s.length = sequence
        s.j = torch.arange(s.length, device=s.q.device)
        s.keys = values_of(s, "k")
        s.values = s.keys[..., :512] if latent else values_of(s, "v")
        s.group = s.heads // s.keys.shape[1]
        for tile in torch.arange(s.count, device=s.q.device).split(s.query_tile):
            s.i = tile
            attention.score(s)
            attention.split(s)
            attention.combine(s)
    return s.output


_DEFAULTS = {**attention.DECODE.defaults, **_NONE}
_WRITE = Plain("cache_write", cache_write, "key value k_cache v_cache slots", _DEFAULTS)
_READ = Plain("paged_attention", attend, f"{attention.PREFILL.wants} window", _DEFAULTS)
_TOKEN_SCALES = "k_scale_cache v_scale_cache"
_FORMS = {
    "head": ("k_head_scales v_head_scales", [E4M3, "float8_e5m2", "int8"]),
    "token": (_TOKEN_SCALES, [E4M3, "int8"]),
    "nvfp4": ("k_block_scales v_block_scales k_scale v_scale", ["nvfp4"]),
    "int4": (_TOKEN_SCALES, ["int4"]),
    "rotated": (f"{_TOKEN_SCALES} rotation_signs", ["int4"]),
}
WRITES = {x: _WRITE.but(wants, cache_dtypes=dtypes) for x, (wants, dtypes) in _FORMS.items()}
READS = {x: _READ.but(wants, cache_dtypes=dtypes) for x, (wants, dtypes) in _FORMS.items()}
for _layout in ("ds_656", "ds_656_ue8m0", "ds_584", "ds_528"):
    WRITES[_layout] = _WRITE.but("kv_cache", without="value k_cache v_cache", layout=_layout)
    _wants = "q kv_cache block_table seq_lens query_start scale"
    READS[_layout] = Plain("mla_attention", attend, _wants, _DEFAULTS, {"layout": _layout})
