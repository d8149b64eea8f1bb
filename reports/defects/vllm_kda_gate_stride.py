"""vLLM 0.36.0: with `is_kda`, the fused delta rule reads the wrong gates after a first token.

A KDA gate has a value for each channel, but `fused_sigmoid_gating_delta_rule_update` steps to the
next token by `p_a += HV` and not by `HV * K`. Here the first of two tokens writes the value 1, and
the second token's gates keep it. The kernel takes those of the first, which erase it.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

MODULE = "vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating"
update = load(MODULE, "fused_sigmoid_gating_delta_rule_update")

keys = torch.eye(1, 16).repeat(1, 2, 1, 1).half()
decays = torch.tensor([[30.0], [-30.0]]).repeat(1, 16).half()
betas = torch.tensor([[30.0], [-30.0]]).half()
pool = {"initial_state": torch.zeros(3, 1, 16, 16), "ssm_state_indices": ints([1, 2])}
gates = torch.zeros(1), decays, betas, torch.zeros(16)

out, _ = update(*gates, keys, keys, keys, scale=1.0, cu_seqlens=ints(0, 2), is_kda=True, **pool)
verdict("the second token's output", out[0, 1, 0, 0], 1)
