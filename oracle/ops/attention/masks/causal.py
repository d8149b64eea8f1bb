"""The causal rule: a query sees no key after its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from random import Random

from torch import Tensor

from oracle.core.op import Condition, Config
from oracle.core.paged.case import P
from oracle.ops.attention.masks.mask import Mask, Rule, Viewpoint
from oracle.reference.dense import visible_keys


@dataclass(frozen=True)
class Causal(Mask):
    on: bool
    replaced: bool = False  # by a custom mask

    name = "causal"
    axis = (True, True, True, False)

    def sees(self, position: Tensor, key: Tensor) -> Tensor | bool:
        return self.replaced or visible_keys(position - key, causal=self.on)

    def stop(self, position: int, keys: int) -> int:
        return position + 1 if self.on and not self.replaced else keys

    def read(self, case: P, given: Mapping[str, object]) -> P:
        return case.but(causal=bool(given.get("causal", True)))

    @classmethod
    def allows(cls, config: Config) -> bool:
        """Engines disagree on what a window or ALiBi means for later keys."""
        directed = config.get("window") or config.get("alibi_slopes")
        return config.get("causal", True) or not directed

    def draw(self, rng: Random, case: P, config: Config) -> P:
        return self.read(case, config)

    def edges(self, position: Tensor) -> list[Tensor]:
        return [position, position + 1, position - 1]

    def conditions(self, case: P) -> Iterator[Condition[P]]:
        if not self.on:
            yield Condition("causal", "causal=False", case.but(causal=True))

    def explain(self, query: Viewpoint) -> Iterator[tuple[str, str, Rule]]:
        if self.replaced:
            return
        if not self.on:
            sentence = "The mask is causal although causal=False."
            yield "ignored-causal", sentence, lambda x: x.seen_under(Causal(on=True))
            return
        sentence = "The next key, in the future, is attended."
        yield "extra-key", sentence, lambda x: x.seen | (x.key == x.position + 1)
        sentence = "The causal mask is not applied."
        yield "ignored-causal", sentence, lambda x: x.seen_under(Causal(on=False))
        sentence = (
            "The causal mask is aligned top-left: it leaves the cached prefix out of account."
        )
        yield "misordered-causal", sentence, lambda x: x.seen_from(x.index)
