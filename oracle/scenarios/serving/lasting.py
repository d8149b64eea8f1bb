"""Memory in which a pool outlives the calls that are made on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from oracle.core.buffer import POISON, Buffer
from oracle.core.caller import Caller, Launch
from oracle.core.compare import Score
from oracle.core.formats import bits
from oracle.core.memory import Memory
from oracle.core.op import Op, Outputs


class LastingMemory(Memory):
    """What is laid out before `keep` stays, with all that kernels may and do write to it.

    Other arguments keep their addresses while their shapes last, as an engine's buffers do.
    """

    def __init__(self, device: torch.device, kept: dict[str, Buffer]) -> None:
        self._lasting: dict[str, Buffer] = {}
        self._earlier: dict[str, Buffer] = {}
        self._lasting_labels: list[tuple[str, Tensor, Sequence[str]]] = []
        super().__init__(device, kept)

    def keep(self, prefix: str = "") -> None:
        """What was laid out since `begin` lasts, with `prefix` before each of its names."""
        new = {name: each for name, each in self.buffers.items() if name not in self._lasting}
        self._lasting |= {prefix + name: each for name, each in new.items()}
        self._lasting_labels, self.buffers = list(self.labels), {}

    def alias(self, argument: str, name: str) -> Tensor:
        """For this call, offer a lasting tensor under another name too."""
        self.buffers[argument] = self._lasting[name]
        return self.tensors.setdefault(argument, self.tensors[name])

    def begin(self, views: Mapping[str, str], leftover: int = POISON) -> None:
        self._earlier |= self.buffers
        super().begin(views, leftover)
        self.reuse(self._earlier)
        self.buffers |= self._lasting
        self.labels += self._lasting_labels
        self.tensors |= {name: buffer.tensor for name, buffer in self._lasting.items()}

    def harvest(self) -> dict[str, Tensor]:
        """As ever, but what was written is left there."""
        regions = self.regions.values()
        written = [(view, index, bits(view)[index].clone()) for view, index, _ in regions]
        outputs = super().harvest()
        for view, index, values in written:
            bits(view)[index] = values
        return outputs

    def call(
        self, caller: Caller, inputs: object, pack: Callable[[], Mapping[str, object]]
    ) -> tuple[Outputs, Score]:
        """Call and judge as the op does, but with `pack` in place of the op's own pool."""
        attached = Caller(cast(Op, _Attached(caller.op, pack)), caller.runner)
        return Launch(attached, inputs, self).run(), attached.score


class _Attached:
    def __init__(self, op: Op, pack: Callable[[], Mapping[str, object]]) -> None:
        self._op = op
        self.pack = lambda inputs, memory: pack()

    def __getattr__(self, name: str) -> object:
        return getattr(self._op, name)
