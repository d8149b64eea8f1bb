"""SGLang's list of slots for FlashInfer and for its own Triton kernels."""

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.sglang.common import OPS, release

NAME, HOME = "create_flashinfer_kv_indices_triton", f"{OPS}.attention.kv_indices"


@kernel("key_slots")
def key_slots(
    block_table: Tensor, kv_indptr: Tensor, page_size: int, first_key: Tensor | None, out: Tensor
) -> None:
    """The kernel has no launcher. It reaches the table's rows through the requests' numbers."""
    requests = torch.arange(len(block_table), device=out.device)
    release.function(NAME, HOME)[(len(requests),)](
        block_table, requests, kv_indptr.diff(), kv_indptr, first_key, out, block_table.stride(0),
        ENTRY_PAGE_SIZE=page_size,
    )  # fmt: skip
