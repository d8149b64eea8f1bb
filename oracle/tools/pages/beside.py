"""What a model keeps beside its keys and values: scales, further rows, and recurrent state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oracle.models.model import Recurrence
from oracle.models.steps import Conv
from oracle.reference.page_maths import ceil_div

SCALES = ("tensor", "head", "token")  # what one scale of a quantised cache serves
# DeepSeek's packed rows: the lanes that each holds. The name gives its bytes, scales included.
PACKED_ROWS = {"ds_656": 576, "ds_584": 512, "ds_528": 512, "ds_352": 576}
_FLOAT32 = 4
_NVFP4_BLOCK, _INDEXER_BLOCK = 16, 128  # the lanes that share a scale


@dataclass(frozen=True)
class FurtherRows:
    """A cache beside K and V, with one row for every `tokens` tokens in each of `layers`."""

    name: str
    layers: int
    lanes: int
    tokens: int
    row_bytes: int
    page_bytes: int  # in all of those layers


@dataclass(frozen=True)
class State:
    """What one sequence keeps in each of `layers` recurrent layers, on one device."""

    name: str
    layers: int
    conv_bytes: int
    recurrent_bytes: int

    @property
    def seq_bytes(self) -> int:
        return self.layers * (self.conv_bytes + self.recurrent_bytes)


def scale_bytes(lanes: int, dtype: str, scales: str) -> int:
    """Of one token's K or V in one head. Scales by tensor or by head are in no page."""
    if dtype == "nvfp4":
        return ceil_div(lanes, _NVFP4_BLOCK)  # of e4m3
    return _FLOAT32 if lanes and scales == "token" else 0


def indexer_row_bytes(lanes: int) -> int:
    """Engines keep the keys of DeepSeek's indexer in e4m3, with float32 scales."""
    return lanes + _FLOAT32 * ceil_div(lanes, _INDEXER_BLOCK)


def states(
    layers: Sequence[Recurrence], conv_itemsize: int, itemsize: int, devices: int
) -> Iterator[State]:
    """Devices share the channels and the heads evenly."""
    for kind in (each for each in layers if each.steps):
        conv = sum(step.state_elements for step in kind.steps if isinstance(step, Conv))
        rest = sum(step.state_elements for step in kind.steps) - conv
        sizes = ceil_div(conv, devices) * conv_itemsize, ceil_div(rest, devices) * itemsize
        yield State(kind.name, kind.count, *sizes)
