"""Modules that stand in for the parts of an engine which its kernel files import.

They report the GPU that is present or, for the interpreter, an H100.
"""

import importlib.machinery
from typing import NamedTuple
from unittest import mock

__all__ = ["H100", "UNUSED", "Gpu", "gpu", "installed"]


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may have


H100 = Gpu((9, 0), 132, 232_448)


def gpu() -> Gpu:
    import torch

    if not torch.cuda.is_available():
        return H100
    found = torch.cuda.get_device_properties()
    shared = getattr(found, "shared_memory_per_block_optin", found.shared_memory_per_block)
    return Gpu((found.major, found.minor), found.multi_processor_count, shared)


def installed(package: str) -> bool:
    """Whether it is on the path. Another engine's stand-in for it does not count."""
    return importlib.machinery.PathFinder.find_spec(package) is not None


def _anything(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return mock.MagicMock


# A module whose names are imported, and have no part in the calls that are checked.
UNUSED = {"__getattr__": _anything}
