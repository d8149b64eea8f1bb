"""The steps of a layer other than attention itself, each with its sizes and features. No torch.

`unusual` says what a step computes that none of its other fields can say.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


def listed(start: str, phrases: Mapping[str, object]) -> str:
    """`start`, and those of the phrases that apply."""
    return ", ".join([start, *(phrase for phrase, applies in phrases.items() if applies)])


@dataclass(frozen=True)
class Rope:
    """A rotation of q and k. What is None is not known, or is absent."""

    size: int | None = None  # the lanes that turn
    last: bool = False  # they are a head's last, and not its first
    interleaved: bool | None = None  # a pair is two neighbouring lanes
    sections: tuple[int, int, int] | None = None  # the pairs that follow time, height and width
    section_style: str | None = None
    axis_map: tuple[int, ...] | None = None  # the axis of each pair, where no style gives it
    unusual: str | None = None

    def __str__(self) -> str:
        phrases = {
            "in neighbouring pairs": self.interleaved,
            f"sections {self.sections} {self.section_style}": self.sections,
            "a map of three axes": self.axis_map,
        }
        return listed(f"{self.size or 'any number of'} lanes", phrases)


@dataclass(frozen=True)
class Norm:
    """An RMS norm. A width of 0 is not known."""

    width: int
    activation: str | None = None  # of its gate, if it has one
    gate_first: bool = False
    group_size: int | None = None
    unusual: str | None = None

    part = "RMS norm"

    def __str__(self) -> str:
        phrases = {
            f"groups of {self.group_size}": self.group_size,
            f"a {self.activation} gate {'before' if self.gate_first else 'after'}": self.activation,
        }
        return listed(f"RMS norms of width {self.width}" if self.width else "RMS norms", phrases)


@dataclass(frozen=True)
class LayerNorm(Norm):
    """One that takes each row's mean off first."""

    bias: bool = False

    part = "layer norm"

    def __str__(self) -> str:
        return listed(f"layer norms of width {self.width}", {"a bias": self.bias})


@dataclass(frozen=True)
class Indexer:
    """Scores the keys of a sparse layer: a weighted sum over its heads of max(0, q.k)."""

    heads: int
    head_size: int
    rope: Rope | None = None
    unusual: str | None = None

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.head_size}"


@dataclass(frozen=True)
class Rows:
    """A further cache of a layer: one row of so many lanes for every `tokens` tokens."""

    of_indexer: bool  # otherwise the rows are compressed keys
    lanes: int
    tokens: int = 1


@dataclass(frozen=True)
class Conv:
    """A short causal convolution of each channel."""

    channels: int
    width: int
    bias: bool
    silu: bool
    dilation: int = 1
    unusual: str | None = None

    part = "convolution"

    @property
    def state_elements(self) -> int:
        return self.channels * (self.width - 1) * self.dilation

    def __str__(self) -> str:
        phrases = {"a bias": self.bias, "SiLU": self.silu}
        return listed(f"{self.channels} channels, width {self.width}", phrases)


@dataclass(frozen=True)
class DeltaRule:
    k_heads: int
    v_heads: int
    k_size: int
    v_size: int
    l2norm: bool
    by_channel: bool  # each lane of K has a decay of its own (KDA)
    max_beta: int = 1
    min_log_decay: float | None = None
    unusual: str | None = None

    part = "delta rule"

    @property
    def state_elements(self) -> int:
        return self.v_heads * self.v_size * self.k_size

    def __str__(self) -> str:
        phrases = {
            f"values of {self.v_size}": self.v_size != self.k_size,
            "L2 norm": self.l2norm,
            "decay by channel": self.by_channel,
            f"beta up to {self.max_beta}": self.max_beta != 1,
            f"log decay from {self.min_log_decay}": self.min_log_decay,
        }
        return listed(f"{self.k_heads}/{self.v_heads} heads of {self.k_size}", phrases)


@dataclass(frozen=True)
class Scan:
    """The selective scan of Mamba-2."""

    heads: int
    head_size: int
    groups: int
    state_size: int
    dt_bias: bool
    skip: bool
    gate: bool
    unusual: str | None = None

    part = "scan"

    @property
    def state_elements(self) -> int:
        return self.heads * self.head_size * self.state_size

    def __str__(self) -> str:
        sizes = f"{self.heads} heads of {self.head_size}, state {self.state_size}"
        return listed(sizes, {f"{self.groups} groups": self.groups > 1, "a gate": self.gate})


Recurrent = Conv | DeltaRule | Scan
