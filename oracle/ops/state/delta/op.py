"""The signature of `delta_rule`, and how its cases are drawn for a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.explain import investigate
from oracle.core.explain.hypotheses import IN_PART
from oracle.core.op import Condition, Config, Explanation
from oracle.core.sizes import Size, chance, counted
from oracle.core.violation import Violation
from oracle.declare import Kernel
from oracle.ops.state.definition import recurrence
from oracle.ops.state.delta import probes
from oracle.ops.state.delta.bound import bounds
from oracle.ops.state.delta.case import FORMS, GATES, DeltaCase, gates, no_form
from oracle.ops.state.delta.explain import no_decay, strong_decay
from oracle.ops.state.op import StateOp
from oracle.reference import delta
from oracle.spec.keywords import Axis
from oracle.spec.magnitudes import draw_sizes

if TYPE_CHECKING:
    from jaxtyping import Float, Float32

_SIZES = (16, 16, 16, 24, 32, 32, 32, 48, 64, 64, 80, 96, 128, 128, 128, 192, 256)
_FEW_HEADS = (1, 1), (1, 1), (1, 1), (2, 1), (2, 1), (2, 2), (3, 1), (4, 1), (4, 2), (4, 2)
_HEADS = (*_FEW_HEADS * 5, (3, 3), (5, 5), (6, 2), (6, 3), (8, 2), (32, 16), (48, 16), (64, 16))


class Updated(NamedTuple):
    out: Float[Tensor, "tokens v_heads value_size"]
    state: Float[Tensor, "v_heads value_size head_size"]


@recurrence(
    heads=Axis(_HEADS, of="v_heads k_heads"),
    head_size=_SIZES,
    value_size=_SIZES,
    scale=[None, None, 1.0, 0.125, 0.046875, 0.3125],
    l2norm=[False, True],
    max_beta=[1.0, 2.0],
    min_log_decay=[None, -5.0],
)
def delta_rule(
    q: Float[Tensor, "tokens k_heads head_size"],
    k: Float[Tensor, "tokens k_heads head_size"],
    v: Float[Tensor, "tokens v_heads value_size"],
    state: Float[Tensor, "v_heads value_size head_size"],
    beta: Float[Tensor, "tokens v_heads"] | None = None,
    log_decay: Float32[Tensor, "tokens v_heads"] | None = None,
    channel_log_decay: Float32[Tensor, "tokens v_heads head_size"] | None = None,
    a_log: Float32[Tensor, " v_heads"] | None = None,
    dt_bias: Float32[Tensor, " v_heads"] | None = None,
    raw_decay: Float[Tensor, "tokens v_heads"] | None = None,
    raw_beta: Float[Tensor, "tokens v_heads"] | None = None,
    channel_dt_bias: Float32[Tensor, "v_heads head_size"] | None = None,
    channel_raw_decay: Float[Tensor, "tokens v_heads head_size"] | None = None,
    scale: float | None = None,
    l2norm: bool = False,
    max_beta: float = 1.0,
    min_log_decay: float | None = None,
) -> Updated:
    raw = a_log, dt_bias, raw_decay, raw_beta, channel_dt_bias, channel_raw_decay
    plain = gates(beta, log_decay, channel_log_decay, *raw, max_beta, min_log_decay)
    return Updated(*delta.delta_rule(q, k, v, *plain, state, scale=scale, l2norm=l2norm))


delta_rule.ordinary(probes.ordinary)
delta_rule.probe(probes.alike_keys)
delta_rule.probe(probes.sparse_keys)
delta_rule.exact(probes.dictionary)
delta_rule.bound(bounds)


@delta_rule.extend
class DeltaRule(StateOp[DeltaCase]):
    case_base = DeltaCase
    weight_names = ("a_log", "dt_bias", "channel_dt_bias")
    draw_exponents = staticmethod(draw_sizes)

    def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
        super().__init__(kernel, device)
        self._named_gates = [name for name in GATES if kernel.names(name)]

    @functools.cached_property
    def form(self) -> tuple[str, ...]:
        """The form of the gates that the kernel names."""
        fitting = [form for form in FORMS if set(self._named_gates) <= set(form)]
        require(fitting, f"{no_form(self._named_gates)}. Declare a kernel for each")
        return fitting[0]

    def validate(self) -> None:
        super().validate()
        _ = self.form

    def untested(self) -> list[str]:
        told = [*GATES, *(x for x in ("max_beta", "min_log_decay") if self.options.declares(x))]
        others = [
            x for x in ("channel_log_decay", "raw_decay", "channel_raw_decay") if x not in self.form
        ]
        return [name for name in super().untested() if name not in told] + others

    def declared_sizes(self, name: str) -> Sequence[object]:
        """`head_sizes` stands for V too, unless `value_sizes` is given."""
        own = super().declared_sizes(name)
        return own or (self.options.head_sizes if name == "value_size" else ())

    def axes(self) -> Mapping[str, Sequence[object]]:
        wide = {"float32_beta": (False, True)} if "beta" in self.form else {}
        return {**super().axes(), **wide}

    def config(self, case: DeltaCase) -> Config:
        wide = {"float32_beta": case.float32_beta} if "beta" in self.form else {}
        return {**super().config(case), **wide}

    def mismatch(self, case: DeltaCase) -> str | None:
        if case.given != self.form:
            return f"the case has the gates {', '.join(case.given)}, and the kernel takes others"
        if self.options.head_sizes and case.sizes["value_size"] not in self.axes()["value_size"]:
            return f"the case has value_size {case.sizes['value_size']}, which is not listed"
        return super().mismatch(case)

    def generate(self, rng: Random, config: Config, size: Size) -> DeltaCase:
        free = self.device == "cpu" and not self.declared_sizes("value_size")
        if free and chance(rng, 0.3):  # as in models. On an accelerator it would be compiled anew.
            config = {**config, "value_size": config["head_size"]}
        case = super().generate(rng, config, size)
        return case.but(
            given=self.form,
            float32_beta=config.get("float32_beta", False),
            exponents=case.exponents if case.scalars["l2norm"] else (0, 0),
        )

    def case_for(self, case: DeltaCase, tensors: Mapping[str, Tensor]) -> DeltaCase:
        return case.but(float32_beta="beta" in tensors and tensors["beta"].dtype == torch.float32)

    def scalars(self, case: DeltaCase) -> dict[str, object]:
        found = super().scalars(case)
        usual = case.sizes["head_size"] ** -0.5
        return found | {"scale": usual if found["scale"] is None else found["scale"]}

    def reached(self, case: DeltaCase) -> set[str]:
        return super().reached(case) | set(case.given)

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        """A formula that fits only some calls yields to an experiment on the decays."""
        found = super().explain(violation, caller)
        if found and IN_PART not in found.details:
            return found
        return investigate(self, violation, caller, no_decay, strong_decay) or found

    def conditions(self, case: DeltaCase) -> Iterator[Condition[DeltaCase]]:
        covered = [*GATES, *(() if case.raw else self._within_limits(case))]
        yield from (each for each in super().conditions(case) if each.name not in covered)
        if case.float32_beta:
            yield Condition("float32_beta", "beta in float32", case.but(float32_beta=False))

    def _within_limits(self, case: DeltaCase) -> Iterator[str]:
        """Unless the gates are raw, these two only limit the values that a kernel gets."""
        for name in ("max_beta", "min_log_decay"):
            limits = cast(list[float | None], [case.scalars[name], self.usual(name)])
            reached, taken = (abs(limit or math.inf) for limit in limits)
            yield from [name] * (reached <= taken)

    def state_in_words(self, case: DeltaCase) -> list[str]:
        v_heads, k_heads, K, V = map(
            case.sizes.get, ("v_heads", "k_heads", "head_size", "value_size")
        )
        shared = f" on {k_heads} of q and k" if k_heads != v_heads else ""
        return [f"{counted(v_heads or 0, 'head')}{shared}", f"K {K}", f"V {V}"]
