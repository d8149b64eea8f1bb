"""SGLang's merge of attention states."""

from torch import Tensor

from oracle.targets.sglang.common import DTYPES, OPS, kernel, release

merge_state = release.entry("merge_state_triton", f"{OPS}.attention.merge_state")


@kernel("merge_states", dtypes=DTYPES, assumes=["dense_inputs", "finite_unused_slots"])
def merge_states(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, ...]:
    return merge_state(out_a, lse_a, out_b, lse_b)
