"""FlashInfer's merges of attention states."""

from torch import Tensor

from oracle.declare import kernel
from oracle.targets.flashinfer.common import GPU, HEAD_SIZES, api, refusals


# It checks that its inputs are contiguous, and multiplies an empty side's output by 0.
@kernel(
    "merge_states",
    **GPU,
    head_sizes=HEAD_SIZES,
    lse_base=2,
    supports=lambda tokens: tokens > 0,
    assumes=["dense_inputs", "finite_unused_slots"],
)
@refusals()
def merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    return api("merge_state", "cascade")(out_a, lse_a, out_b, lse_b)


# A lone part is copied, even an empty one.
@kernel(
    "merge_many",
    **GPU,
    head_sizes=HEAD_SIZES,
    lse_base=2,
    supports=lambda tokens, parts: tokens > 0 and parts > 1,
    assumes=["dense_inputs", "finite_unused_slots", "empty_is_minus_inf"],
)
@refusals()
def merge_many(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """It takes contiguous tensors that have tokens before parts."""
    return api("merge_states", "cascade")(*(x.transpose(0, 1).contiguous() for x in (outs, lses)))
