"""vLLM 0.36.0: the gated delta rule cannot launch once sequences x heads passes 65,535.

`fused_sigmoid_gating_delta_rule_update` puts that product on the grid's third axis, which CUDA
limits. The packed decode beside it has been mended, but drafts and the decodes of a mixed batch go
through this one. `chunk_gated_delta_rule_fwd_h`, `fused_recurrent_kda` and Kimi's packed decode
have such grids too. Here 2,048 sequences of 32 heads each read back one value. It needs a GPU.
"""

from _verdict import verdict

import torch

from _kernel_files import load

MODULE = "vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating"
update = load(MODULE, "fused_sigmoid_gating_delta_rule_update")

SEQUENCES, HEADS = 2048, 32
keys = torch.eye(1, 16, device="cuda").repeat(1, SEQUENCES, HEADS, 1).half()
gates, zeros = torch.full((SEQUENCES, HEADS), 20.0).half(), torch.zeros(HEADS)
numbers = torch.arange(SEQUENCES + 1, dtype=torch.int32)
pool = {
    "initial_state": torch.zeros(SEQUENCES + 1, HEADS, 16, 16),
    "ssm_state_indices": numbers[1:],
}
out = 0 * keys
try:
    out, _ = update(zeros, gates, gates, zeros, *[keys] * 3, scale=1.0, cu_seqlens=numbers, **pool)
except RuntimeError as error:
    if "invalid argument" not in str(error):
        raise
    print(f"It raised: {error}")
verdict("the last sequence's output", out[0, -1, 0, 0], 1)
