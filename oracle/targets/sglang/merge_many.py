"""SGLang's merge of the ranks' results in a context-parallel decode."""

from torch import Tensor

from oracle.targets.sglang.common import DTYPES, OPS, kernel, release

combine = release.entry("dcp_lse_combine_triton", f"{OPS}.attention.dcp_kernels")


@kernel(
    "merge_many", dtypes=DTYPES, head_sizes=[32, 64, 128, 256, 512], assumes=["finite_unused_slots"]
)
def merge_many(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return combine(outs, lses, return_lse=True)
