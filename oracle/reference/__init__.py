"""What each op computes: pure functions that never change their inputs."""

from oracle.reference.cache import Scale, cache_write, copy_pages, dequantise, quantise, slots_of
from oracle.reference.dense import Attended, attention
from oracle.reference.layouts import LAYOUTS, CacheShape, cache_shapes, from_layout, to_layout
from oracle.reference.merge import merge_states
from oracle.reference.norm import NormVariant, qk_norm, rms_norm, rounded_qk_norm, rounded_rms_norm
from oracle.reference.paged import paged_attention, read_sequence
from oracle.reference.rotary import can_fuse_rope_write, rope, rope_table, rope_write

__all__ = [
    "LAYOUTS",
    "Attended",
    "CacheShape",
    "NormVariant",
    "Scale",
    "attention",
    "cache_shapes",
    "cache_write",
    "can_fuse_rope_write",
    "copy_pages",
    "dequantise",
    "from_layout",
    "merge_states",
    "paged_attention",
    "qk_norm",
    "quantise",
    "read_sequence",
    "rms_norm",
    "rope",
    "rope_table",
    "rope_write",
    "rounded_qk_norm",
    "rounded_rms_norm",
    "slots_of",
    "to_layout",
]
