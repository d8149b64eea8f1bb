"""Attention that quantises its output."""

import torch
from torch import Tensor

from oracle.tools.zoo import attention
from oracle.tools.zoo.entry import Steps


def _codes(s: Steps) -> Tensor:
    if s.output_scale is None:
        return s.output
    return (s.output.float() / s.output_scale).clamp(-448, 448).to(torch.float8_e4m3fn)


attention.PREFILL.but("output_scale").honest("quantised_output", result=_codes)
