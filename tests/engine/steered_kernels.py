"""Kernels with branches, for the tests of steering."""

import torch
from jaxtyping import Float

import oracle

_PLANNED = set()
SMALL = {"device": "cpu", "dtypes": ["float32"], "assumes": ["small_tensors"]}


@oracle.op
def doubled(x: Float[torch.Tensor, " n"]) -> Float[torch.Tensor, " n"]:
    return 2 * x


@oracle.kernel(doubled, **SMALL)
def with_branches(x):
    if len(x) not in _PLANNED and len(x) > 2000:
        _PLANNED.add(len(x))
    if len(x) == 333:
        return x + x  # rare
    if x.is_cuda:
        return x  # never
    if x.dim() != 1:
        raise ValueError("not a vector")
    return 2 * x
