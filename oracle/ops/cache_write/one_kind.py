"""The write of one kind of a model's layers."""

from __future__ import annotations

from oracle.core.one_kind import OneKind
from oracle.core.workloads import Values
from oracle.ops.cache_write.case import Write, WriteCase
from oracle.ops.cache_write.op import CacheWrite


class WriteKind(OneKind[WriteCase, Write], CacheWrite):
    """A kernel of packed rows takes a latent row whole, and any other takes its two pieces."""

    def __init__(self, whole: CacheWrite, values: Values) -> None:
        values = dict(values)
        self._row = values.pop("row")
        if whole.has_rows and self._row:
            del values["value_size"]
            values |= {"heads": (1, 1), "head_size": self._row}
        super().__init__(whole, values)

    def obstacle(self) -> str | None:
        if self.has_rows and not self._row:
            return "it writes a latent row, and the layer has K and V"
        return super().obstacle()
