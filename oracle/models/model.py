"""A model, described as its kinds of layer. No torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from oracle.models.steps import Indexer, LayerNorm, Norm, Recurrent, Rope, Rows, listed

# What a layer of attention reads its keys and values from:
#   own      K and V that it wrote itself
#   latent   one row a token, whose first `value_size` lanes are also the value (MLA)
#   tied     its own K, which is also its V
#   shared   the cache of an earlier layer
#   cross    the output of an encoder
#   none     only the tokens of the same call, as an encoder does
Cache = Literal["own", "latent", "tied", "shared", "cross", "none"]


@dataclass(frozen=True)
class Attention:
    """`count` layers of softmax attention that are all alike."""

    heads: tuple[int, int]  # of queries, and of keys and values
    head_size: int
    value_size: int
    count: int = 1
    cache: Cache = "own"
    scale: float | None = None  # None is head_size^-1/2
    causal: bool = True
    window: int | None = None
    chunk: int | None = None  # a query sees only the keys in its own chunk of this length
    topk: int | None = None  # an indexer picks this many keys for each query
    compression: int | None = None  # it also sees one compressed key for so many tokens
    softcap: float | None = None
    sinks: bool = False
    alibi: bool = False
    unusual: str | None = None  # what it computes that none of these fields can say
    spans: bool = False  # the tokens of an image see each other
    window_cuts_spans: bool = False
    rope: Rope | None = Rope()  # noqa: RUF009 (it is frozen)
    qk_norm: bool | None = None  # an RMS norm on each head of q and k. None is not known
    rope_first: bool = False  # RoPE comes before that norm
    indexer: Indexer | None = None  # None too where it takes an earlier layer's choice of keys
    rows: tuple[Rows, ...] = ()

    @property
    def writes_cache(self) -> bool:
        return self.cache in ("own", "latent", "tied")

    @property
    def sizes(self) -> str:
        words = "{}/{} heads of {}".format(*self.heads, self.head_size)
        return words + (f", values of {self.value_size}" * (self.value_size != self.head_size))

    def __str__(self) -> str:
        kinds = {"latent": "latent attention", "cross": "cross attention"}
        features = {
            f"window {self.window}": self.window,
            f"chunks of {self.chunk}": self.chunk,
            f"keys compressed {self.compression} to 1": self.compression,
            f"top {self.topk}": self.topk,
            "not causal": not self.causal and self.cache != "cross",
            f"scale {self.scale or 0:.4g}": self.scale,
            f"softcap {self.softcap or 0:g}": self.softcap,
            "sinks": self.sinks,
            "ALiBi": self.alibi,
            "K is also V": self.cache == "tied",
            "an earlier layer's cache": self.cache == "shared",
            str(self.unusual): self.unusual,
        }
        return listed(f"{kinds.get(self.cache, 'attention')}, {self.sizes}", features)


@dataclass(frozen=True)
class Recurrence:
    """`count` layers that keep a state of a fixed size: linear attention, Mamba, a convolution."""

    name: str  # of its class in transformers
    count: int = 1
    steps: tuple[Recurrent, ...] = ()
    whole: bool = False  # whether those steps account for all of its state

    def __str__(self) -> str:
        return f"recurrent state ({self.name})"


@dataclass(frozen=True)
class Model:
    """A language model. A size that is None is not known."""

    name: str
    attention: tuple[Attention, ...]
    recurrences: tuple[Recurrence, ...] = ()
    hidden_size: int | None = None
    norms: tuple[Norm | LayerNorm, ...] = ()  # all but those on the heads of q and k
    max_len: int | None = None
    dtype: str | None = None
    counted: bool = True  # False if its config does not say how many layers it has
    intermediate_size: int | None = None
    vocab_size: int | None = None
    num_experts: int | None = None

    def axis_sizes(self, layer: Attention | None) -> dict[str, int]:
        """The sizes that it gives to the axes of a defined op that have these names."""
        names = ("hidden_size", "intermediate_size", "vocab_size", "num_experts")
        sizes = {name: getattr(self, name) for name in names}
        if layer:
            sizes |= {"q_heads": layer.heads[0], "kv_heads": layer.heads[1]}
            sizes |= {"head_size": layer.head_size, "value_size": layer.value_size}
        return {name: size for name, size in sizes.items() if size}


Layer = TypeVar("Layer", Attention, Recurrence)


def grouped(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """Layers that are alike as one kind, in the order of their first appearance."""
    counts: Counter[Layer] = Counter()
    for layer in layers:
        counts[replace(layer, count=1)] += layer.count
    return tuple(replace(kind, count=count) for kind, count in counts.items() if count)
