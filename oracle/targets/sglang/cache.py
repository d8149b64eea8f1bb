"""SGLang's cache write, and its copy of pages."""

import torch
from torch import Tensor

from oracle.declare import Unsupported
from oracle.targets.sglang.common import CACHES, DTYPES, OPS, kernel, release

reshape_and_cache = release.entry("launch_reshape_and_cache_flash", f"{OPS}.kvcache.cache_ops")
copy_within = release.entry("copy_pages", f"{OPS}.kvcache.copy_pages")


# The launchers take dozens of arguments, so they are not set one to a line.
# fmt: off
@kernel("cache_write", dtypes=DTYPES, cache_dtypes=CACHES, assumes=["packed_heads"])
def cache_write(
    key: Tensor, value: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    k_scale_tensor: Tensor, v_scale_tensor: Tensor,
) -> None:
    scales = (k_scale_tensor, v_scale_tensor) if k_cache.itemsize == 1 else ()
    reshape_and_cache(key, value, k_cache, v_cache, slots, None, *scales)


@kernel("copy_pages", dtypes=DTYPES, cache_dtypes=CACHES, assumes=["dense_inputs"])
def copy_pages(source: Tensor, target: Tensor, pairs: Tensor) -> None:
    if source is not target:
        raise Unsupported("SGLang's copy is within one pool")
    pool = target.view(-1).view(torch.uint8)
    copy_within(pool, pairs[:, 1], pairs[:, 0], len(target), target[0].nbytes)
