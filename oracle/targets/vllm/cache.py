"""vLLM's cache write, and its copy of pages."""

import torch
from torch import Tensor

from oracle.runtimes.stand_ins.vllm import FP8
from oracle.targets.vllm.common import CONTRACT, homes, kernel, kind, launcher, release

WRITE = homes("triton_reshape_and_cache_flash")
SWAP = "vllm.v1.kv_offload.cpu.swap_blocks_triton", "vllm.v1.kv_offload.cpu.platforms.cuda"

# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
if reshape_and_cache := launcher("triton_reshape_and_cache_flash", *WRITE):

    @kernel("cache_write", **CONTRACT, assumes=["same_kv_strides", "packed_heads"])
    def cache_write(
        key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
        k_scale_tensor: Tensor, v_scale_tensor: Tensor,
    ) -> None:
        reshape_and_cache(
            key, value, k_cache, v_cache, slots, kind(k_cache), k_scale_tensor, v_scale_tensor
        )


if narrow := launcher("triton_reshape_and_cache_flash_diffkv", *WRITE, since="head_size_v"):

    @kernel(
        "cache_write", layout="nhd_fused", cache_dtypes=["auto", FP8], head_sizes=[192],
        value_sizes=[128], page_sizes=[16, 64], assumes=["packed_heads"],
    )
    def narrow_write(
        key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor, k_scale_tensor: Tensor,
        v_scale_tensor: Tensor,
    ) -> None:
        narrow(key, value, kv_cache, slots, kind(kv_cache), k_scale_tensor, v_scale_tensor)


if not release.predates("_swap_blocks_kernel", *SWAP):

    @kernel("copy_pages", **CONTRACT, assumes=["dense_inputs"])
    def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
        """The kernel of KV offloading, which is given each page's address."""
        sources, targets = (
            pool.data_ptr() + ids * pool.stride(0) * pool.itemsize
            for pool, ids in zip((source, target), pairs.T, strict=True)
        )
        sizes = torch.full_like(sources, source[0].nbytes)
        swap_blocks = release.function("_swap_blocks_kernel", *SWAP)
        swap_blocks[(min(len(pairs), 12),)](sources, targets, sizes, len(pairs), 8192)
