"""vLLM's merge of attention states."""

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.vllm.common import DTYPES, homes, launcher, release

MERGE = homes("triton_merge_attn_states")

if merge_attn_states := launcher("merge_attn_states", *MERGE):
    DENSE_LSE = not release.mentions("prefix_lse_head_stride", *MERGE)

    @kernel("merge_states", dtypes=DTYPES, assumes=["dense_inputs", "finite_unused_slots"])
    def merge_states(
        out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The Triton `merge_attn_states`, whose LSEs are [heads, tokens]."""
        lse_a, lse_b = (x.T.contiguous() if DENSE_LSE else x.T for x in (lse_a, lse_b))
        lse = torch.empty_like(lse_a)
        merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)
        return out, lse.T
