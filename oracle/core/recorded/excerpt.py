"""What a case says of recorded values: their file, and which part of them it takes."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from oracle.core.case import Case, require, require_range
from oracle.core.formats import bits, limits, saturate
from oracle.core.recorded.tensors import decode
from oracle.core.results import Recipe
from oracle.core.sizes import sublists
from oracle.declare import UsageError

RECORDED = "recorded"
Tensors = dict[str, Tensor]
_PART = ("starts", "q_head_ids", "kv_head_ids")


@dataclass(frozen=True, kw_only=True)
class Excerpt(Case):
    """Every index wraps around, so a case of any size can be built from any recording."""

    probe: str = "normal"
    tensors: str = ""  # the file
    sha256: str = ""
    note: str = ""  # on where the call came from

    @property
    def recorded(self) -> bool:
        """An explanation also tries the same sizes with the op's own probes."""
        return self.probe == RECORDED

    @property
    def source(self) -> str:
        return Path(self.tensors).name.partition(".")[0] + (f" ({self.note})" if self.note else "")

    def validate(self) -> None:
        super(Excerpt, self.but(probe="normal") if self.recorded else self).validate()

    def opened(self) -> Self:
        """The case with the part that it takes, which a file leaves out."""
        return self

    def whole(self) -> Recipe:
        """The JSON of this case, for a file that holds only its own values."""
        return {key: value for key, value in self.to_json().items() if key not in _PART}


@dataclass(frozen=True, kw_only=True)
class HeadsExcerpt(Excerpt):
    """Some tokens of some heads."""

    heads: tuple[int, int]
    starts: tuple[tuple[int, int], ...] = ()  # each sequence's first row, and its first key
    q_head_ids: tuple[int, ...] = ()  # by default, the first ones
    kv_head_ids: tuple[int, ...] = ()

    def validate(self) -> None:
        super().validate()
        for index in (*self.q_head_ids, *self.kv_head_ids, *(x for y in self.starts for x in y)):
            require_range("an index into the recording", index, 0, 2**40)

    def head_ids(self, side: int) -> list[int]:
        """The recorded head behind each query head (side 0) or KV head (side 1)."""
        count, ids = self.heads[side], (self.q_head_ids, self.kv_head_ids)[side]
        return list(ids if len(ids) == count else range(count))

    def with_heads(self, q_heads: Sequence[int], kv_heads: Sequence[int]) -> Self:
        """Only these of its heads."""
        q_ids, kv_ids = self.head_ids(0), self.head_ids(1)
        return self.but(
            heads=(len(q_heads), len(kv_heads)),
            q_head_ids=tuple(q_ids[head] for head in q_heads),
            kv_head_ids=tuple(kv_ids[head] for head in kv_heads),
        )

    def fewer_heads(self) -> Iterator[Self]:
        """Fewer KV heads, each with its query heads, and then smaller groups."""
        group, spare = divmod(self.heads[0], self.heads[1])
        members, groups = list(range(group)), list(range(self.heads[1]))
        choices = [(kept, members) for kept in sublists(groups)]
        choices += [(groups, kept) for kept in sublists(members)]
        for kv_heads, kept in () if spare else choices:
            yield self.with_heads([kv * group + each for kv in kv_heads for each in kept], kv_heads)


class Summary(NamedTuple):
    """What drawing a case needs to know of a file, without reading it again."""

    axes: dict[str, int]
    peaks: dict[str, float]  # the largest magnitude in each tensor
    not_finite: dict[str, list[float]]


@functools.cache
def summary(file: str, digest: str) -> Summary:
    found = Summary({}, {}, {})
    for name, tensor in load(file, digest).items():
        values = tensor.float()
        found.axes[name], found.peaks[name] = tensor.dim(), float(values.abs().max())
        odd = values[~values.isfinite()]
        found.not_finite[name] = [float(odd.min()), float(odd.max())] if len(odd) else []
    return found


@functools.lru_cache(maxsize=4)
def load(file: str, digest: str) -> Tensors:
    name = Path(file).name
    try:
        data = Path(file).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {name} ({error.strerror})") from None
    intact = hashlib.sha256(data).hexdigest() == digest
    require(intact, f"{name} is damaged: it is cut short or altered (see sha256)")
    try:
        return decode(data)
    except ValueError as error:
        raise UsageError(f"{name} is not a safetensors file of a capture: {error}") from None


def pick(x: Tensor, *indices: Tensor | Sequence[int] | int) -> Tensor:
    """These entries of each leading axis. A number stands for the first so many."""
    for axis, index in enumerate(indices):
        if not isinstance(index, int) or index != x.shape[axis]:
            wanted = torch.arange(index) if isinstance(index, int) else torch.as_tensor(index)
            x = bits(x).index_select(axis, wanted.long() % x.shape[axis]).view(x.dtype)
    return x


def converted(x: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """The same bits or, in another dtype, x / scale. A right kernel must not overflow on it."""
    if x.dtype == dtype or not x.is_floating_point():
        return x.to(dtype)
    most = limits(dtype)[1] / (1 if dtype.itemsize == 1 else 4)
    finite = saturate((x.float() / scale).clamp(-most, most), dtype)
    return finite if dtype.itemsize == 1 else finite.masked_fill(x.float().isneginf(), -torch.inf)
