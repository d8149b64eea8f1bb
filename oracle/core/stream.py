"""Random tensors that have the same bits on every machine and in every release.

Everything is built from PCG64's raw output with integer or exactly rounded operations. Library
distributions, `log` and `cos` vary between versions and processors. Saved cases depend on this
module: add methods, and change none.
"""

from __future__ import annotations

import functools
import hashlib
import math

import numpy as np
import torch


class Stream:
    """The stream that `keys` name. Different keys give independent streams."""

    def __init__(self, *keys: int | str) -> None:
        name = hashlib.blake2b(repr(keys).encode(), digest_size=16).digest()
        self._source = np.random.PCG64(int.from_bytes(name, "little"))

    def words(self, dtype: str, *shape: int) -> np.ndarray:
        """Uniform integers of a little-endian NumPy type, such as "<u2"."""
        count = math.prod(shape)
        raw = self._source.random_raw(-(-count * np.dtype(dtype).itemsize // 8))
        return raw.astype("<u8", copy=False).view(dtype)[:count].reshape(shape)

    def normal(self, *shape: int) -> torch.Tensor:
        """Nearly standard normal float32, within +-4.5."""
        return torch.from_numpy(_bell().take(self.words("<u2", *shape), mode="wrap"))

    def uniform(self, *shape: int) -> torch.Tensor:
        """float32 in [0, 1)."""
        return torch.from_numpy((self.words("<u4", *shape) >> 8).astype(np.float32)) * 2.0**-24

    def signs(self, *shape: int) -> torch.Tensor:
        """-1 or 1, as float32."""
        return torch.from_numpy(self.words("i1", *shape) >> 7 | 1).float()

    def integers(self, stop: int, *shape: int) -> torch.Tensor:
        """int64 in [0, stop)."""
        return torch.from_numpy((self.words("<u8", *shape) % np.uint64(stop)).astype(np.int64))

    def permutation(self, count: int) -> torch.Tensor:
        return torch.from_numpy(np.argsort(self.words("<u8", count), kind="stable"))


@functools.cache
def _bell() -> np.ndarray:
    """65,536 samples, each the centred sum of twelve uniform numbers, whose variance is 1."""
    sums = Stream("bell").words("<u4", 65536, 12).sum(1, dtype=np.int64)
    return np.clip(sums / 2.0**32 - 6, -4.5, 4.5).astype(np.float32)
