"""FlashInfer's decode step of Mamba-2."""

import torch
from torch import Tensor

from oracle.declare import Unsupported, kernel
from oracle.targets.flashinfer.common import GPU, api, refusals


# It is built for each dtype and size, so these are Nemotron-H's. It checks that heads are packed.
@kernel(
    "ssm",
    **GPU,
    dtypes=["bfloat16"],
    state_dtypes=["float32"],
    head_sizes=[64],
    state_sizes=[128],
    padding_slot=-1,
    assumes=["packed_heads"],
)
@refusals()
def ssm_decode(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, dt_bias: Tensor | None,
    skip: Tensor | None, gate: Tensor | None, state: Tensor, state_slots: Tensor, out: Tensor,
) -> None:  # fmt: skip
    """It takes a value for each lane, always a skip, and dt in the dtype of that skip."""
    if len(state) < len(x):
        raise Unsupported("it checks that the pool has as many slots as the batch has rows")
    skip = torch.zeros_like(a) if skip is None else skip
    skip, dt_bias = (y if y is None else y[:, None].expand(x.shape[1:]) for y in (skip, dt_bias))
    dt, a = dt.float()[..., None].expand(x.shape), a[:, None, None].expand(state.shape[1:])
    update = api("selective_state_update", "mamba")
    update(state, x, dt, a, b, c, skip, gate, dt_bias, True, state_slots, out=out)
