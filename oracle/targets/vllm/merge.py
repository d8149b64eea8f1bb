"""vLLM's merge of attention states."""

import functools

import torch
from torch import Tensor

from oracle.targets.vllm.common import DTYPES, homes, kernel, launcher, lazy, release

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


# Decode context parallelism. One process plays each rank in turn.
DCP = "vllm.v1.attention.ops.dcp"
across_ranks = functools.partial(
    kernel, "merge_many", head_sizes=[128, 512], heads=[(16, 16)],
    sizes={"parts": [2, 3, 4, 8]},
)  # fmt: skip

if correct := launcher("correct_attn_out", DCP):

    @across_ranks()
    def dcp_merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        """Each rank rescales its own part by all the LSEs, and a reduce-scatter sums the parts."""
        gathered = lses.contiguous()
        scaled = [correct(out.clone(), gathered, rank, None) for rank, out in enumerate(outs)]
        return torch.stack([out for out, _ in scaled]).sum(0), scaled[0][1]


if pack := launcher("_dcp_a2a_pack_send", DCP):
    combine = lazy("_dcp_a2a_unpack_combine", DCP)

    @across_ranks()
    def dcp_exchange(outs: Tensor, lses: Tensor, out: Tensor, lse: Tensor) -> None:
        """What one rank gets from an all-to-all: each part with its LSE in two more lanes."""
        parts, tokens, heads, head = outs.shape
        sizes = {"head_dim": head, "lse_pack_dim": 2}
        received = outs.new_empty(parts, 1, tokens, heads, head + 2)
        for sent in zip(outs, lses, received, strict=True):
            pack(*sent, None, None, has_mask=False, world_size=1, h_per_rank=heads, **sizes)
        combine(received[:, 0], out, lse, return_lse=True, is_lse_base_on_e=True, **sizes)
