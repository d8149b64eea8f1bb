"""The tensors in any op's inputs, and the names of their axes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

Edit = Callable[[str, Tensor], Tensor]
_NO_DATA = ("case", "placement")
_NOUNS = ("token", "head", "lane", "row", "slot", "element")
_BY_RANK = {1: ("element",), 2: ("row", "lane"), 3: ("token", "head", "lane")}


def edited(inputs: Any, edit: Edit, name: str = "") -> Any:
    """A copy in which each tensor has become `edit(name, tensor)`, by the field that holds it."""
    if isinstance(inputs, Tensor):
        return edit(name, inputs)
    if isinstance(inputs, Mapping):
        return {key: edited(each, edit, key) for key, each in inputs.items()}
    if dataclasses.is_dataclass(inputs) and not isinstance(inputs, type):
        fields = [x.name for x in dataclasses.fields(inputs) if x.init and x.name not in _NO_DATA]
        parts = {x: edited(getattr(inputs, x), edit, name or x) for x in fields}
        return dataclasses.replace(inputs, **parts)
    if isinstance(inputs, tuple) and hasattr(inputs, "_fields"):
        named = zip(inputs._fields, inputs, strict=True)
        return type(inputs)(*(edited(each, edit, field) for field, each in named))
    return [edited(each, edit, name) for each in inputs] if isinstance(inputs, list) else inputs


def named_tensors(inputs: Any) -> dict[str, Tensor]:
    """Where several have one name, as in a batch of sequences, the largest stands for them."""
    found: list[tuple[str, Tensor]] = []

    def note(name: str, tensor: Tensor) -> Tensor:
        found.append((name, tensor))
        return tensor

    edited(inputs, note)
    return dict(sorted(found, key=lambda each: each[1].numel()))


def nouns(dims: Sequence[str], rank: int) -> Iterator[str]:
    """What one index of each axis is called: "row" for `rows`, "lane" for a last axis `width`."""
    if len(dims) != rank:
        yield from _BY_RANK.get(rank) or (f"axis-{axis} position" for axis in range(rank))
        return
    for axis, dim in enumerate(dims):
        if dims.count(dim) > 1:  # as in a square matrix, whose axes must be told apart
            yield f"axis-{axis} position"
        elif dim in _NOUNS:
            yield dim
        elif len(dim) > 3 and dim.endswith("s") and not dim.endswith(("ss", "es", "is")):
            yield dim[:-1]
        elif dim.isidentifier():
            yield f"{dim} {'lane' if axis == rank - 1 and len(dim) > 1 else 'position'}"
        else:
            yield "column" if axis == rank - 1 else f"axis-{axis} position"
