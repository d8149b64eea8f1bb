"""SGLang's kernels for DeepSeek V3.2's rows of 656 bytes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.runtimes.forms import token_slots
from oracle.targets.sglang import attention
from oracle.targets.sglang.common import FP8, OPS, kernel, release

quantise = release.entry("quantize_k_cache", f"{OPS}.quantization.dsa_quant_k_cache")
dequantise = release.entry("dequantize_k_cache_paged_dsa", f"{OPS}.attention.dsa.dequant_k_cache")


def write_rows(key: Tensor, kv_cache: Tensor, slots: Tensor, *, ue8m0: bool) -> None:
    """`quantize_k_cache` makes the rows, and torch puts them in their slots."""
    real, page_size = slots >= 0, kv_cache.shape[1]
    if real.any():
        rows = quantise(key[real][None], scale_ue8m0=ue8m0)[0, :, 0].view(torch.uint8)
        kv_cache[slots[real] // page_size, slots[real] % page_size] = rows


writing = functools.partial(kernel, "cache_write", dtypes=["bfloat16"])
ds_656_write = writing(layout="ds_656")(functools.partial(write_rows, ue8m0=False))
ds_656_ue8m0_write = writing(layout="ds_656_ue8m0")(functools.partial(write_rows, ue8m0=True))


# fmt: off
def decode_rows(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, page_size: int, out: Tensor,
    scratch: Callable[..., Tensor], scale: float,
) -> None:
    """`dequantize_k_cache_paged_dsa` expands the batch's tokens, and the MLA decode reads those."""
    starts, slots = token_slots(block_table, page_size, seq_lens)
    rows = dequantise(kv_cache[:, :, None].view(FP8), slots)
    table = starts[:-1, None] + torch.arange(int(seq_lens.max()), device=q.device)
    attention.mla_decode(q, rows, table.int(), seq_lens, 1, out, scratch, scale, None)()


if torch.cuda.is_available():  # it has five programs for each key, which is too slow to interpret
    ds_656_decode = kernel("mla_attention", dtypes=["bfloat16"], layout="ds_656")(decode_rows)
