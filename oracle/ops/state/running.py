"""What the running bounds of recurrences share."""

from __future__ import annotations

import torch
from torch import Tensor

from oracle.core.formats import FORMATS

LONGEST_CHUNK = 256


def decayed_sums(decay: Tensor, terms: Tensor, start: Tensor | float = 0) -> Tensor:
    """y[t] = decay[t] y[t - 1] + terms[t] for all t, from y[-1] = start, in log2(tokens) steps."""
    sums, decay, step = terms.clone(), decay.clone(), 1
    sums[0] += decay[0] * start
    while step < len(sums):
        sums[step:] += decay[step:] * sums[:-step]
        decay[step:] = decay[step:] * decay[:-step]
        step *= 2
    return sums


def decay_error(log_decay: Tensor, earlier: Tensor) -> Tensor:
    """The share by which each token's decay may be off. `earlier` has the batch's rows before it.

    A chunked kernel takes it from the difference of two running sums, which are float32.
    """
    sums = window_sums(torch.cat([earlier, log_decay]).abs(), LONGEST_CHUNK)
    return 16 * FORMATS["float32"].unit * (1 + sums[len(earlier) :])


def window_sums(x: Tensor, rows: int) -> Tensor:
    """For each row, the sum of the last `rows` up to and with it."""
    sums = x.cumsum(0)
    sums[rows:] = sums[rows:] - sums[:-rows]
    return sums
