"""Renaming a checkpoint's weights by substring, prefix and suffix rules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

Weight = TypeVar("Weight")


class NameRules(NamedTuple):
    """Three tables of old -> new, applied in this order. A new of None drops the name.

    SGLang fires one rule of each table: the longest that matches, the earliest on a tie. With
    `chained`, as in vLLM, every rule is tried in turn on the name as it evolves.
    """

    substrings: Mapping[str, str | None] = {}
    prefixes: Mapping[str, str | None] = {}
    suffixes: Mapping[str, str | None] = {}
    chained: bool = False


def map_weight_name(name: str, rules: NameRules) -> str | None:
    """The new name, or None if a rule drops it. A substring is replaced where it first occurs."""
    if "" in rules.suffixes:
        raise ValueError("suffixes must not hold an empty suffix")
    tables: list[tuple[Mapping[str, str | None], Callable[[str, str], bool], Callable]] = [
        (rules.substrings, str.__contains__, str.find),
        (rules.prefixes, str.startswith, str.find),
        (rules.suffixes, str.endswith, str.rfind),
    ]
    for table, matches, find in tables:
        for old in table if rules.chained else sorted(table, key=len, reverse=True):
            if not matches(name, old):
                continue
            if (new := table[old]) is None:
                return None
            start = find(name, old)
            name = name[:start] + new + name[start + len(old) :]
            if not rules.chained:
                break
    return name


def map_weights(
    weights: Iterable[tuple[str, Weight]], rules: NameRules
) -> Iterator[tuple[str, Weight]]:
    """(new name, weight) lazily and in order, less the dropped ones.

    `dict` of it maps a state dict: where two names collide, the last weight wins.
    """
    for name, weight in weights:
        if (mapped := map_weight_name(name, rules)) is not None:
            yield mapped, weight
