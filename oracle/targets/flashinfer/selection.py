"""FlashInfer's top-k."""

import functools

import torch
from torch import Tensor

from oracle.declare import kernel
from oracle.targets.flashinfer.common import GPU, api, refusals


@refusals()
def select(scores: Tensor, lengths: Tensor, k: int, row_starts: Tensor, tie_break: int) -> Tensor:
    transform = api("top_k_ragged_transform", "topk")
    offsets = torch.zeros_like(lengths)
    return transform(scores, offsets, lengths, k, tie_break=tie_break, row_starts=row_starts)


SCORES = GPU | {"assumes": ["dense_inputs"]}
DTYPES = ["float32", "bfloat16", "float16"]
top_k = kernel("top_k", **SCORES, dtypes=DTYPES)(functools.partial(select, tie_break=0))
top_k_first = kernel("top_k", **SCORES, dtypes=DTYPES, ties="first")(
    functools.partial(select, tie_break=1)
)
# On Hopper these sizes have a kernel that guesses the k-th score from a sample.
sampled_top_k = kernel("top_k", **SCORES, sizes={"k": [512]}, supports=lambda rows: rows >= 16)(
    functools.partial(select, tie_break=0)
)
