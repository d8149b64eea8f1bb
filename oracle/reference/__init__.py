"""What each op computes: pure functions that never change their inputs."""

from oracle.reference.dense import Attended, attention
from oracle.reference.layouts import LAYOUTS, CacheShape, cache_shapes, from_layout, to_layout

__all__ = [
    "LAYOUTS",
    "Attended",
    "CacheShape",
    "attention",
    "cache_shapes",
    "from_layout",
    "to_layout",
]
