"""What a model did between one attention and the next, and what that says of the second."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor, nn

from oracle.declare import UsageError
from oracle.models.model import Attention
from oracle.models.steps import Indexer, Norm, Rope, Rows

TOKENS = 5  # that the model is run on


class Normed(NamedTuple):
    """One call of an RMS norm."""

    norm: Norm
    caller: nn.Module
    dims: int  # of what it took
    turned: bool  # whether RoPE came before it


@dataclass
class Block:
    written: tuple[Tensor, Tensor] | None = None  # to the cache
    again: bool = False  # an earlier pass of a loop wrote to the same place
    kept: int | None = None  # tokens, by a cache that forgets
    norms: list[Normed] = field(default_factory=list)
    ropes: dict[bool, Rope | None] = field(default_factory=dict)  # by whether it is the indexer's
    rows: list[Rows] = field(default_factory=list)
    rectified: bool = False  # an indexer took max(0, x)

    def around(
        self, layer: Attention, module: nn.Module, k: Tensor | None
    ) -> tuple[Attention, list[Norm]]:
        """The layer with its RoPE, QK norm and indexer, and the norms that are not part of it."""
        head = Norm(layer.head_size)
        on_heads = [x for x in self.norms if (x.norm, x.caller, x.dims) == (head, module, 4)]
        expected = 2 if self.written else 1  # a layer that writes no K has only q's
        qk = on_heads[:expected] if len(on_heads) >= expected else []
        layer = replace(
            layer,
            rope=self._rope(k) if k is not None and layer.cache != "cross" else None,
            qk_norm=bool(qk),
            rope_first=bool(qk) and qk[0].turned,
            indexer=self._indexer(module),
            rows=tuple(self.rows),
        )
        layer = layer if layer.cache == "cross" else _as_cached(layer, self.written)
        own = {id(each) for each in qk if layer.qk_norm}
        return layer, [each.norm for each in self.norms if id(each) not in own]

    def _rope(self, k: Tensor) -> Rope | None:
        """Every token has the same key before RoPE, so the lanes that differ are turned ones."""
        head, called = k[0, 0, :TOKENS].double(), self.ropes.get(False)
        if not head.any():  # a norm took the mean away
            return called or Rope()
        moved = (head - head[0]).abs().amax(0) > 1e-5 * head.abs().max()
        if not (lanes := moved.nonzero().flatten().tolist()):
            return None
        return Rope(len(lanes), lanes[0] > 0, called.interleaved if called else None)

    def _indexer(self, attention: nn.Module) -> Indexer | None:
        if not (module := next(filter(is_an_indexer, attention.modules()), None)):
            return None
        weights = [each for name, each in module.named_modules() if name.endswith("weights_proj")]
        keys = next((each for each in self.rows if each.of_indexer), None)
        if not (weights and keys and self.rectified):
            return Indexer(0, 0, unusual="a formula of its own")
        unusual = "compressed keys" if keys.tokens > 1 else None
        return Indexer(weights[0].out_features, keys.lanes, self.ropes.get(True), unusual)


def is_an_indexer(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Indexer")


def _as_cached(layer: Attention, written: tuple[Tensor, Tensor] | None) -> Attention:
    """Engines attend to what is cached: a latent row as it is, and K and V before any repeat."""
    if not written:
        return layer
    (kv_heads, k_size), v_size = written[0].shape[1::2], written[1].shape[3]
    if (k_size, v_size) == (layer.head_size, layer.value_size):
        return replace(layer, heads=(layer.heads[0], kv_heads))
    if kv_heads != 1 or (layer.rope and layer.rope.size != v_size):
        raise UsageError(f"a layer of {layer.sizes} caches {kv_heads} of {k_size} and of {v_size}")
    if layer.cache == "shared":
        raise UsageError("its layers of latent attention write over each other's cache")
    return replace(
        layer,
        cache="latent",
        heads=(layer.heads[0], 1),
        head_size=k_size + v_size,
        value_size=k_size,
        scale=layer.scale or 1 / math.sqrt(layer.head_size),
        qk_norm=False,
    )
