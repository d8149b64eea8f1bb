"""How a cache stores its rows. Each format is one object in one file."""

from __future__ import annotations

import functools

from oracle.core.formats import torch_dtype
from oracle.core.paged.formats.blocks import EXACT_BITS
from oracle.core.paged.formats.by_head import ByHead
from oracle.core.paged.formats.by_token import ByToken
from oracle.core.paged.formats.int4 import Int4
from oracle.core.paged.formats.nvfp4 import Nvfp4
from oracle.core.paged.formats.plain import CacheFormat
from oracle.core.paged.formats.rows import ROWS

__all__ = ["ROWS", "CacheFormat", "format_of"]


@functools.lru_cache(maxsize=256)
def format_of(
    name: str,
    scale: float = 1.0,
    head_scales: tuple[float, ...] | None = None,
    token_scales: bool = False,
    powers_of_two: bool = False,
    signs: tuple[int, ...] | None = None,
) -> CacheFormat:
    """`name` is that of a dtype, of a 4-bit cache dtype, or of one of DeepSeek's rows."""
    if name in ROWS:
        return ROWS[name]
    if name == "int4":
        return Int4(signs=signs)
    if name.startswith("nvfp4"):
        return Nvfp4(scale=scale, may_peak_at_4=name == "nvfp4_4over6")
    if token_scales:
        return ByToken(dtype=torch_dtype(name), bits=1 if powers_of_two else EXACT_BITS)
    if head_scales:
        return ByHead(dtype=torch_dtype(name), head_scales=head_scales)
    return CacheFormat(dtype=torch_dtype(name), scale=scale)
