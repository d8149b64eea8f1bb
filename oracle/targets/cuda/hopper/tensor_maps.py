"""Tensors as Hopper's copy engine (TMA) wants them described."""

from __future__ import annotations

import ctypes
import struct

from torch import Tensor

from oracle.runtimes.nvrtc.bindings import driver, library

PANEL = 64  # lanes, as in wgmma.cuh
TensorMap = tuple[int, ...]  # 128 opaque bytes


def tensor_map(x: Tensor, rows: int, heads: int = 1) -> TensorMap:
    """`x` is [pages, rows, heads, lanes] of 16-bit numbers, in rows that are aligned to 16 bytes.

    A box is so many rows and heads of one panel, and arrives swizzled as a `Tile` is.
    """
    if not x.is_cuda:
        return (0,) * 16
    cuda = library("driver")
    described = driver(
        "cuTensorMapEncodeTiled",
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        x.dim(),
        x.data_ptr(),
        [cuda.cuuint64_t(size) for size in x.shape[::-1]],
        [cuda.cuuint64_t(stride * x.itemsize) for stride in x.stride()[-2::-1]],
        [cuda.cuuint32_t(size) for size in (PANEL, heads, rows, 1)],
        [cuda.cuuint32_t(1)] * x.dim(),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return struct.unpack("16q", ctypes.string_at(described.getPtr(), 128))
