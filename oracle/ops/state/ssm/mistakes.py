"""The likely mistakes of an `ssm` kernel. Each replaces one step of the formula."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from oracle.reference.ssm import scan, softplus
from oracle.reference.state import Scanned

Step = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Formula:
    """The op, with each step that a kernel may get wrong as a function of its own."""

    step: Step = lambda dt, dt_bias: softplus(dt + dt_bias)
    log_decay: Step = lambda a, d: a * d
    weight: Step = lambda a, d: d  # of x b^T
    group: Callable[[Tensor, int], Tensor] = lambda head, groups: head * groups // len(head)
    skipped: Step = lambda x, d: x
    activation: Callable[[Tensor], Tensor] = silu
    gates_skip: bool = True
    reads_first: bool = False

    def run(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, state: Tensor,
        dt_bias: Tensor | None, skip: Tensor | None, gate: Tensor | None,
    ) -> Scanned:  # fmt: skip
        d = self.step(dt, 0 * a if dt_bias is None else dt_bias)
        group = self.group(torch.arange(len(a)), b.shape[1])
        b, c = b[:, group], c[:, group]
        written = self.weight(a, d)[..., None] * x
        y, after = scan(self.log_decay(a, d), written, b, c.roll(-self.reads_first, 0), state)
        if self.reads_first:
            y = torch.cat([torch.einsum("hpn,thn->thp", state, c[:1]), y[:-1]])
        direct = 0 * x if skip is None else skip[:, None] * self.skipped(x, d[..., None])
        factor = 1 if gate is None else self.activation(gate)
        return Scanned(y * factor + direct * (factor if self.gates_skip else 1), after)


class Slip(NamedTuple):
    cause: str
    sentence: str
    formula: Formula


# fmt: off
SLIPS = (
    Slip("missing-softplus", "dt + dt_bias is used as the step, without the softplus.",
        Formula(step=lambda dt, dt_bias: dt + dt_bias)),
    Slip("missing-softplus", "dt + dt_bias is clamped at 0, without the softplus.",
        Formula(step=lambda dt, dt_bias: (dt + dt_bias).relu())),
    Slip("misordered-dt-bias", "dt_bias is added after the softplus, not before it.",
        Formula(step=lambda dt, dt_bias: softplus(dt) + dt_bias)),
    Slip("clamped-step", "The step is held to at least 0.001, which is only its initial range.",
        Formula(step=lambda dt, dt_bias: softplus(dt + dt_bias).clamp(min=0.001))),
    Slip("clamped-step", "The softplus stops at 20, where it should give its argument.",
        Formula(step=lambda dt, dt_bias: softplus((dt + dt_bias).clamp(max=20)))),
    Slip("ignored-decay", "The decay is ignored.", Formula(log_decay=lambda a, d: 0 * d)),
    Slip("wrong-decay", "The decay is exp(a), without the step.",
        Formula(log_decay=lambda a, d: a.expand_as(d))),
    Slip("wrong-decay", "a is taken for A_log: the decay is exp(-exp(a) d).",
        Formula(log_decay=lambda a, d: -a.exp() * d)),
    Slip("wrong-decay", "The decay is 2^(a d), not exp(a d).",
        Formula(log_decay=lambda a, d: a * d / 1.4426950408889634)),
    Slip("misordered-decay", "A token is written before the decay, and so decays at once.",
        Formula(weight=lambda a, d: d * (a * d).exp())),
    Slip("unweighted-input", "x b^T is not multiplied by the step.",
        Formula(weight=lambda a, d: torch.ones_like(d))),
    Slip("wrong-group", "Head h reads group h mod groups, not h // (heads / groups).",
        Formula(group=lambda head, groups: head % groups)),
    Slip("wrong-group", "Every head reads group 0 of b and c.",
        Formula(group=lambda head, groups: 0 * head)),
    Slip("misordered-read", "A token reads the state from before its own update.",
        Formula(reads_first=True)),
    Slip("weighted-skip", "The skip takes x after it was multiplied by the step.",
        Formula(skipped=lambda x, d: d * x)),
    Slip("misordered-skip", "The skip is added after the gate, not before it.",
        Formula(gates_skip=False)),
    Slip("wrong-activation", "The gate is sigmoid(gate), not gate sigmoid(gate).",
        Formula(activation=torch.sigmoid)),
    Slip("wrong-activation", "The gate is used as it is, without its SiLU.",
        Formula(activation=torch.clone)),
)
# fmt: on
