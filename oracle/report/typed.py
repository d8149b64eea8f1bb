"""Reads a JSON file into nested dataclasses, or says which field is wrong."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from oracle.declare import UsageError

T = TypeVar("T")

MAX_BYTES = 256 * 2**20
_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def read_object(path: Path) -> dict[str, Any]:
    """The one JSON object that a file holds."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: it is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is damaged: it should hold one JSON object")
    return fields


def from_json(cls: type[T], value: Any, source: str) -> T:
    """`value` as a `cls`. Keys that it does not know are ignored: a later release may add some."""
    try:
        return _typed(value, cls, "")
    except ValueError as error:
        raise UsageError(f"{source} is damaged: {error}") from None


def _typed(value: Any, hint: Any, where: str) -> Any:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # only optionals
        return None if value is None else _typed(value, inner[0], where)
    if origin is list and isinstance(value, list):
        return [_typed(each, inner[0], f"{where}[{index}]") for index, each in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _typed(each, inner[1], f"{where}[{key!r}]") for key, each in value.items()}
    if dataclasses.is_dataclass(hint) and isinstance(value, dict):
        return _instance(value, hint, where)
    if hint is float and type(value) in (int, float) and abs(value) < 1e308:
        return float(value)
    if hint is Any or (origin is Literal and value in inner):
        return value
    if type(value) is hint and (hint is not float or math.isfinite(value)):
        return value
    expected = " or ".join(map(repr, inner)) if origin is Literal else f"a {hint.__name__}"
    raise ValueError(f"{where.lstrip('.') or 'it'} should be {expected}, not {value!r:.60}")


def _instance(value: dict[str, Any], cls: Any, where: str) -> Any:
    known = {}
    for each in dataclasses.fields(cls):
        place = f"{where}.{each.name}"
        if each.name in value:
            known[each.name] = _typed(value[each.name], _hints(cls)[each.name], place)
        elif each.default is each.default_factory is dataclasses.MISSING:
            raise ValueError(f"{place.lstrip('.')} is missing")
    return cls(**known)
