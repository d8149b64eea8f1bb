"""The short causal convolution before a recurrent layer. Its state is its last inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from oracle.reference._checks import at_least, has_shape
from oracle.reference.state import Scanned

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor


def causal_conv(
    x: Float[Tensor, "tokens channels"],
    weight: Float[Tensor, "channels width"],
    state: Float[Tensor, "channels width-1"],
    *,
    bias: Float[Tensor, " channels"] | None = None,
    silu: bool = False,
) -> Scanned:
    """One sequence. With h the state's columns, oldest first, followed by the rows of x:

        y[t] = bias + sum_j weight[:, j] h[t + j];   out = y sigmoid(y) if silu, else y

    The new state is the last width - 1 of h.
    """
    has_shape((None, None), x=x)
    tokens, channels = x.shape
    has_shape((channels, None), weight=weight)
    at_least(2, width=(width := weight.shape[1]))
    has_shape((channels, width - 1), state=state)
    has_shape((channels,), bias=bias)
    h = torch.cat([state.T.double(), x.double()])
    y = torch.zeros_like(h[:tokens])
    for j in range(width):
        y.addcmul_(weight[:, j].double(), h[j : j + tokens])
    if bias is not None:
        y += bias
    return Scanned(y * y.sigmoid() if silu else y, h[tokens:].T.contiguous())
