"""The delta rule for one kind of a model's layers."""

from __future__ import annotations

import math

from oracle.core.workloads import Values
from oracle.ops.state.delta.case import BY_CHANNEL, RAW_BY_CHANNEL, DeltaCase
from oracle.ops.state.delta.op import DeltaRule
from oracle.spec.one_kind import DefinedKind


class DeltaKind(DefinedKind[DeltaCase], DeltaRule):
    """A kernel that is handed finished gates serves any layer whose gates lie in its ranges."""

    def __init__(self, whole: DeltaRule, values: Values) -> None:
        if "a_log" not in whole.form:
            within = {
                "max_beta": _at_most(values["max_beta"], whole.usual("max_beta")),
                "min_log_decay": _at_most(whole.usual("min_log_decay"), values["min_log_decay"]),
            }
            values = {name: value for name, value in values.items() if not within.get(name)}
        if whole.form is RAW_BY_CHANNEL:
            values = {x.replace("channel_log", "channel_raw"): y for x, y in values.items()}
        super().__init__(whole, values)

    def obstacle(self) -> str | None:
        by_channel = self.layer.get("channel_log_decay") or self.layer.get("channel_raw_decay")
        if self.form in (BY_CHANNEL, RAW_BY_CHANNEL) and not by_channel:
            return "it takes a decay for each channel, and the model has one for each head"
        return super().obstacle()


def _at_most(low: object, high: object) -> bool:
    """None stands for minus infinity."""
    low, high = (each if isinstance(each, int | float) else -math.inf for each in (low, high))
    return low <= high
