"""Copying whole pages, within a cache or between two pools."""

from oracle.ops.copy_pages.op import CopyPages

OPS = (CopyPages,)
