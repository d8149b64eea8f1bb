"""Reads JSON and TOML as people save them, into dataclasses. Every error names the file."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import tomllib
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from oracle.declare import UsageError, unknown

T = TypeVar("T")
MAX_BYTES = 64 * 2**20
_NOUNS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with its mark, or Windows-1252, with any line ends."""
    from bs4 import UnicodeDammit  # not at the top: a worker under --python may lack it

    text = UnicodeDammit(_read_bytes(path), user_encodings=["utf-8", "cp1252"]).unicode_markup
    return (text or "").replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        fields = tomllib.loads(text)
        repr(fields)  # a number may be short enough in hexadecimal, and too long to print
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {_cause(error)}") from None
    return fields


def read_json(path: Path, noun: str) -> dict[str, Any]:
    """The one object that a person's file holds. `noun` says what it should be: "a config"."""
    return _json_object(read_text(path), path, noun)


def read_record(path: Path, noun: str) -> dict[str, Any]:
    """As `read_json`, for a file that the oracle wrote. It takes JSON's own encodings."""
    return _json_object(_read_bytes(path), path, noun)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path} ({error.strerror}); check the path") from None
    if len(raw) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB")
    return raw


def _json_object(text: str | bytes, path: Path, noun: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is damaged or cut short: it is not valid JSON ({_cause(error)}); save it again"
        ) from None
    if not isinstance(fields, dict):
        raise UsageError(f"{path} is not {noun}: it should hold one JSON object")
    return fields


def _cause(error: Exception) -> str:
    """Without Python's advice to programmers on numbers of thousands of digits."""
    return str(error).partition("; use sys.")[0]


def check_format(fields: dict[str, Any], newest: int, path: Path, noun: str) -> None:
    version = fields.get("format")
    if type(version) is not int or version < 1:
        raise UsageError(f'{path} is not {noun}: it needs a "format", such as {newest}')
    if version > newest:
        raise UsageError(
            f"{path} has format {version}, and this release reads {newest}; upgrade kernel-oracle"
        )


def structure(kind: type[T], value: Any, where: str) -> T:
    """Plain data as the annotated type. `where` starts each message, so it names the file.

    A `Literal` is matched in any letter case. Unknown and missing keys are errors.
    """
    return _convert(kind, value, where)


def _convert(hint: Any, value: Any, where: str) -> Any:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return _either(inner, value, where)
    if origin is Literal:
        return _choice(inner, value, where)
    if dataclasses.is_dataclass(hint):
        return _record(hint, _expect(dict, value, where), where)
    if origin in (list, tuple):
        items = _expect(list, value, where)
        hints = inner if origin is tuple and ... not in inner else inner[:1] * len(items)
        if len(hints) != len(items):
            raise UsageError(f"{where} should have {len(hints)} items, not {len(items)}")
        pairs = enumerate(zip(hints, items, strict=True), 1)
        return origin(_convert(*pair, f"{where} {number}") for number, pair in pairs)
    if origin is dict:
        entries = _expect(dict, value, where).items()
        return {key: _convert(inner[1], each, f"{where}: {key}") for key, each in entries}
    if hint is float and type(value) in (int, float) and abs(value) < math.inf:
        return value
    return _expect(hint, str(value) if hint is float else value, where)


def _expect(kind: type, value: Any, where: str) -> Any:
    if type(value) is not kind:
        noun = _NOUNS.get(kind, "a list" if kind is list else "a table of keys and values")
        raise UsageError(f"{where} should be {noun}, not {value!r:.60}")
    return value


def _either(hints: tuple[Any, ...], value: Any, where: str) -> Any:
    if value is None and type(None) in hints:
        return None
    errors = []
    for hint in hints:
        try:
            return _convert(hint, value, where)
        except UsageError as error:
            errors.append(error)
    raise errors[0]


def _choice(names: tuple[Any, ...], value: Any, where: str) -> Any:
    def plain(name: Any) -> str:
        return " ".join(str(name).lower().replace("_", " ").replace("-", " ").split())

    for name in names:
        if plain(name) == plain(value):
            return name
    raise UsageError(f"{where}: {unknown('value', value, list(map(str, names)))}")


def _record(kind: Any, given: dict[str, Any], where: str) -> Any:
    fields = {each.name: each for each in dataclasses.fields(kind) if each.init}
    for key in given:
        if key not in fields:
            raise UsageError(f"{where}: {unknown('key', key, fields)}")
    for name, each in fields.items():
        if name not in given and each.default is each.default_factory is dataclasses.MISSING:
            raise UsageError(f"{where}: the key {name!r} is missing")
    hints = _hints(kind)
    return kind(**{key: _convert(hints[key], given[key], f"{where}: {key}") for key in given})
