"""A case: a small recipe from which an op builds the same inputs every time."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from oracle.core.buffer import POISON, VIEWS
from oracle.declare import DTYPES, UsageError, choose

MAX_ELEMENTS = 2**32
# Each byte of memory that the kernel has yet to write. A maximum drops a NaN, and keeps 0x7B7B,
# which is 61,280 in float16 and 1.3e36 in bfloat16 and float32.
LEFTOVERS = {"nan": POISON, "large": 0x7B}
_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclass(frozen=True, kw_only=True)
class Case:
    """The fields that every op has. A field added later needs a default that builds as before."""

    dtype: str
    seed: int = 0
    views: dict[str, str] = field(default_factory=dict)  # by argument; the rest are dense
    other_dtypes: dict[str, str] = field(default_factory=dict)  # by argument; "auto" is `dtype`
    leftovers: str = "nan"  # what scratch, outputs and new allocations hold
    repeated_past: int = 0  # its rows are repeated until a tensor has more elements than this

    def but(self, **changes: Any) -> Self:
        """`dataclasses.replace`, which a search would spend a tenth of its time in."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}")
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        other.__post_init__()
        return other

    def __post_init__(self) -> None:
        """Where one field follows another, a subclass sets it here."""

    @property
    def unused_elements(self) -> int:
        """How much of its pool lies before the part in use."""
        return 0

    @property
    def sparse_pool(self) -> bool:
        """Whether the pool is mostly unused, and worth mapping lazily."""
        return self.unused_elements >= 2**22

    @property
    def far_rows(self) -> bool:
        """Whether the rows of some argument are spread over gigabytes."""
        return any(view.startswith("far") for view in self.views.values())

    @property
    def huge(self) -> bool:
        """Whether any of its memory is mapped lazily, so that a copy of it may not fit."""
        return self.sparse_pool or self.gigabytes

    @property
    def gigabytes(self) -> bool:
        """Whether it takes a good part of a GPU, where nothing is lazy."""
        return self.unused_elements > 2**28 or self.far_rows or self.repeated_past > 0

    @property
    def leftover_byte(self) -> int:
        return LEFTOVERS[self.leftovers]

    def kept_in(self, name: str, usual: str = "auto") -> torch.dtype:
        """The dtype of an argument that is `usual` unless the case says otherwise."""
        dtype = self.other_dtypes.get(name, usual)
        return getattr(torch, self.dtype if dtype == "auto" else dtype)

    def validate(self) -> None:
        """Refuse a recipe that is inconsistent or beyond the size limits. Allocates nothing."""
        choose("dtype", self.dtype, DTYPES)
        for view in self.views.values():
            choose("view", view, VIEWS)
        for name, dtype in self.other_dtypes.items():
            choose(f"dtype of {name}", dtype, ("auto", *DTYPES))
        choose("kind of leftovers", self.leftovers, LEFTOVERS)
        require_range("repeated_past", self.repeated_past, 0, MAX_ELEMENTS)

    def to_json(self) -> dict[str, Any]:
        return {each.name: _plain(getattr(self, each.name)) for each in dataclasses.fields(self)}

    @classmethod
    def from_json(cls, recipe: Mapping[str, Any]) -> Self:
        hints, values = _hints(cls), {}
        for name, value in recipe.items():
            hint = hints[choose("field", name, hints)]
            try:
                values[name] = _typed(value, hint)
            except (TypeError, ValueError, OverflowError):
                expected = getattr(hint, "__name__", hint) if isinstance(hint, type) else hint
                raise UsageError(f"{name} should be {expected}, not {value!r:.60}") from None
        for each in dataclasses.fields(cls):
            required = each.default is each.default_factory is dataclasses.MISSING
            require(each.name in values or not required, f"the field {each.name!r} is missing")
        case = cls(**values)
        case.validate()
        return case


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise UsageError(complaint)


def require_range(name: str, value: float, least: float, most: float) -> None:
    require(
        least <= value <= most, f"{name} is {value:,}, outside the limits {least:,} to {most:,}"
    )


def digest(inputs: object) -> str:
    """A fingerprint of every tensor in an op's inputs."""
    state = hashlib.sha256()
    for tensor in tensors_in(inputs):
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            dense = tensor.clone(memory_format=torch.contiguous_format).flatten()
            state.update(dense.view(torch.uint8).numpy().data)
    return state.hexdigest()[:32]


def tensors_in(thing: object) -> Iterator[torch.Tensor]:
    if isinstance(thing, torch.Tensor):
        yield thing
    elif dataclasses.is_dataclass(thing) and not isinstance(thing, Case):
        yield from tensors_in([getattr(thing, each.name) for each in dataclasses.fields(thing)])
    elif isinstance(thing, list | tuple | dict):
        for each in thing.values() if isinstance(thing, dict) else thing:
            yield from tensors_in(each)


def _plain(value: Any) -> Any:
    """Strict JSON has no infinities, so they are written as text."""
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _typed(value: Any, hint: Any) -> Any:
    """A JSON value as the annotated type: a scalar, an optional, a tuple or a dict."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        exact = value is None or type(value) in inner
        return value if exact and value == value else _typed(value, inner[0])
    if origin is tuple and isinstance(value, list):
        hints = inner[:1] * len(value) if inner[-1] is Ellipsis else inner
        return tuple(_typed(*pair) for pair in zip(value, hints, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _typed(each, inner[1]) for key, each in value.items()}
    if hint is float and (type(value) in (int, float) or value in ("inf", "-inf")):
        if not math.isnan(float(value)):
            return float(value)
    elif type(value) is hint:
        return value
    raise TypeError(hint)
