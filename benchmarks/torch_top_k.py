"""`torch.topk`, for `oracle bench --against`."""

from collections.abc import Callable

import torch
from torch import Tensor

import oracle


@oracle.kernel("top_k")
def topk(scores: Tensor, lengths: Tensor, k: int) -> Callable[[], Tensor]:
    """torch has no lengths, so it is timed on whole rows, and refuses others."""
    if k > scores.shape[1] or not torch.all(lengths == scores.shape[1]):
        raise oracle.Unsupported("torch.topk takes whole rows of at least k scores")
    return lambda: scores.topk(k, sorted=False).indices.int()
