"""FlashInfer's top-k."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from oracle.declare import kernel
from oracle.targets.flashinfer.common import GPU, api, needs_cute_dsl, needs_hopper, refusals


@refusals()
def select(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor, tie_break: int) -> Tensor:
    transform = api("top_k_ragged_transform", "topk")
    offsets = torch.zeros_like(lengths)
    return transform(scores, offsets, lengths, k, tie_break=tie_break, row_starts=row_starts)


SCORES = GPU | {"dtypes": ["float32", "bfloat16", "float16"], "assumes": ["dense_inputs"]}
top_k = kernel("top_k", **SCORES)(functools.partial(select, tie_break=0))
# Only its filtered kernel breaks ties, and FILTERED_TOPK_MAX_K is 2,048.
top_k_first = kernel("top_k", **SCORES, ties="first", supports=lambda k: k <= 2048)(
    functools.partial(select, tie_break=1)
)


@kernel("top_k", **GPU, sizes={"k": [512]}, assumes=["dense_inputs"])
def sampled_top_k(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor) -> Tensor:
    """This kernel is chosen for 16 or more rows of whole 16 bytes, so the scores are padded."""
    needs_hopper("the sampled top-k")
    needs_cute_dsl()
    rows, columns = scores.shape
    more = 0, max(16 - rows, 0)
    scores = pad(scores, (0, -columns % 4, *more), value=torch.nan)
    return select(scores, pad(lengths, more), k, pad(row_starts, more), tie_break=0)[:rows]
