"""A case of `delta_rule`, and the four forms in which a kernel can take its gates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oracle.core.case import require
from oracle.ops.state.case import StateCase
from oracle.reference import delta

# Each form lists its gates in the order of the signature, as a recorded call does.
BY_HEAD = ("beta", "log_decay")
BY_CHANNEL = ("beta", "channel_log_decay")
RAW = ("a_log", "dt_bias", "raw_decay", "raw_beta")
RAW_BY_CHANNEL = ("a_log", "raw_beta", "channel_dt_bias", "channel_raw_decay")
FORMS = (BY_HEAD, BY_CHANNEL, RAW, RAW_BY_CHANNEL)
GATES = tuple(dict.fromkeys(name for form in FORMS for name in form))


def gates(
    beta: Tensor | None,
    log_decay: Tensor | None,
    channel_log_decay: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    raw_decay: Tensor | None,
    raw_beta: Tensor | None,
    channel_dt_bias: Tensor | None,
    channel_raw_decay: Tensor | None,
    max_beta: float,
    min_log_decay: float | None,
) -> tuple[Tensor, Tensor]:
    """beta and the log decays, from whichever form is given."""
    if a_log is None:
        return given(beta), given(log_decay, channel_log_decay)
    raw = given(dt_bias, channel_dt_bias), given(raw_decay, channel_raw_decay), given(raw_beta)
    return delta.delta_gates(a_log, *raw, max_beta=max_beta, min_log_decay=min_log_decay)


def given(*forms: Tensor | None) -> Tensor:
    """The one that is there."""
    return next(each for each in forms if each is not None)


@dataclass(frozen=True, kw_only=True)
class DeltaCase(StateCase):
    """`exponents` are those of the lengths of q and k under `l2norm`."""

    given: tuple[str, ...] = BY_HEAD
    float32_beta: bool = False

    @property
    def raw(self) -> bool:
        return self.given in (RAW, RAW_BY_CHANNEL)

    @property
    def by_channel(self) -> bool:
        return self.given in (BY_CHANNEL, RAW_BY_CHANNEL)

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if name == "beta" and self.float32_beta else super().dtype_of(name)

    def validate(self) -> None:
        require(self.given in FORMS, no_form(self.given))
        super().validate()
        v_heads, k_heads = self.sizes["v_heads"], self.sizes["k_heads"]
        require(v_heads % k_heads == 0, f"{k_heads} k_heads do not divide {v_heads} v_heads")


def no_form(names: Sequence[str]) -> str:
    forms = "; or ".join(", ".join(form) for form in FORMS)
    return (
        f"the gates of delta_rule are {forms}. These are no such set: {', '.join(names) or 'none'}"
    )
