"""Copying whole pages, within a cache or between two pools."""

from oracle.ops.copy_pages.op import CopyPages

__all__ = ["CopyPages"]
