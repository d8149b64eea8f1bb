"""Stands in for the recurrent kernels that transformers' classes call, and notes what they take.

Their plain torch takes gigabytes at a real model's sizes, so each stand-in just returns ones. The
arguments have transformers' names, after the module that makes the call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from oracle.models.model import Recurrence
from oracle.models.steps import Conv, DeltaRule, Recurrent, Scan

_GATE = 1 / (1 + math.exp(-1))  # the sigmoid of what a projection gives here


@dataclass
class Recurring:
    """What one layer was seen to do."""

    name: str
    steps: list[Recurrent] = field(default_factory=list)
    states: int = 0  # that it wrote to the cache
    recurs: bool = False  # its class is known to keep more than a convolution's last inputs

    def described(self) -> Recurrence:
        """Each state must be that of a step which was read."""
        convolves = all(isinstance(step, Conv) for step in self.steps)
        whole = len(self.steps) >= self.states and not (self.recurs and convolves)
        return Recurrence(self.name, steps=tuple(self.steps), whole=whole)


def _conv(
    module: nn.Module,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> tuple[Conv, Tensor]:
    (channels, width), silu = weight.shape, activation in ("silu", "swish")
    odd = {"a dilation": dilation != 1, f"the activation {activation}": activation and not silu}
    step = Conv(channels, width, bias is not None, silu, dilation, _first(odd))
    return step, torch.ones(hidden_states.shape)


def _delta_rule(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[DeltaRule, object]:
    attributes = (each for part in module.modules() for each in vars(part).items())
    floors = (floor for name, floor in attributes if name.endswith("lower_bound"))
    most = round(float(beta.max()) / _GATE, 3)
    step = DeltaRule(
        k_heads=key.shape[2],
        v_heads=value.shape[2],
        k_size=key.shape[3],
        v_size=value.shape[3],
        l2norm=use_qk_l2norm_in_kernel,
        by_channel=g.dim() == 4,
        max_beta=2 if most == 2 else 1,
        min_log_decay=next(floors, None),
        unusual=None if most in (1, 2) else "a beta that is no sigmoid",
    )
    return step, (torch.ones(value.shape), torch.ones(1, 1))


def _scan(
    module: nn.Module,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    dt_limit: tuple[float, float] | None = None,
    **named: object,
) -> tuple[Scan, object]:
    (heads, head_size), (groups, state_size) = x.shape[2:], b.shape[2:]
    dt_bias, skip, gate = (named.get(name) is not None for name in ("dt_bias", "D", "z"))
    low, high = dt_limit or (0, math.inf)
    odd = {"no softplus": not named.get("dt_softplus"), "clamped steps": low > 0 or high < math.inf}
    step = Scan(heads, head_size, groups, state_size, dt_bias, skip, gate, _first(odd))
    out = torch.ones(x.shape)
    return step, (out, torch.ones(1, 1)) if named.get("return_final_states") else out


def _scan_by_lane(
    module: nn.Module, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **named: object
) -> tuple[Scan, object]:
    """Mamba-1 has heads of one lane."""
    (channels, state_size), out = a.shape, torch.ones(x.shape)
    dt_bias, skip, gate = (named.get(name) is not None for name in ("delta_bias", "D", "z"))
    step = Scan(channels, 1, 1, state_size, dt_bias, skip, gate, "a decay for each state (Mamba-1)")
    return step, (out, torch.ones(1, *a.shape)) if named.get("return_last_state") else out


def _first(oddities: Mapping[str, object]) -> str | None:
    return next((words for words, found in oddities.items() if found), None)


# By the name that each has in the module of a family's classes.
READERS: dict[str, Callable[..., tuple[Recurrent, object]]] = {
    "causal_conv1d_fn": _conv,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _scan,
    "mamba_selective_scan": _scan_by_lane,
}
