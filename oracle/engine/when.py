"""The conditions of a failure, as the key `when` of a known failure gives them. No torch."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Mapping

from oracle.core.results import Recipe, When
from oracle.declare import UsageError, dtype_name, unknown

AXES = ("dtype", "cache_dtype", "head_size", "page_size", "heads")
_COMPARISON = re.compile(r"\s*(<=|>=|<|>)\s*(-?\d{1,20}(?:\.\d+)?(?:e-?\d+)?)\s*")
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def validate(when: When, where: str) -> None:
    for name, wanted in when.items():
        choices = wanted if isinstance(wanted, list) else [wanted]
        if not choices or not all(map(_is_term, choices)):
            raise UsageError(
                f"{where}: when: {name} = {wanted!r} is no condition. Write a value, a list of"
                ' values, true, or a range such as ">1000" or ">=16,<64"'
            )


def holds(when: When, case: Recipe, features: Collection[str]) -> bool:
    """Whether the case meets them all. `features` are its features and hazards, by name."""
    facts = facts_of(case)
    for name, wanted in when.items():
        if name not in facts and wanted is not True:
            raise UsageError(f"in `when` of a known failure: {unknown('field', name, facts)}")
        value = facts.get(name)
        if isinstance(wanted, bool):
            met = wanted == (name in features or value is True)
        else:
            met = any(_meets(each, term) for each in _each(value) for term in _each(wanted))
        if not met:
            return False
    return True


def of_case(case: Recipe) -> When:
    """For a case that has no `when` of its own: the same sizes, and lengths no smaller."""
    facts, when = facts_of(case), When()
    for axis in (axis for axis in AXES if axis in case):
        when |= among(axis, [case[axis]])
    lengths = (name for name in ("tokens", "sequences", "query_lens", "seq_lens") if name in facts)
    return when | {name: f">={size_of(facts[name])}" for name in lengths}


def traits(case: Recipe, features: Collection[str]) -> set[str]:
    """Its features, its choices and the orders of its sizes: what a second fault could turn on."""
    sizes = {name: size_of(value) for name, value in facts_of(case).items() if "seed" not in name}
    orders = (f"{name}~{size.bit_length() // 2}" for name, size in sizes.items())
    return {*features, *orders, *(f"{axis}={case.get(axis)}" for axis in AXES if axis != "heads")}


def among(axis: str, values: list) -> When:
    """The condition that an axis has one of these values."""
    if axis == "heads":
        q_heads, kv_heads = map(min, zip(*values, strict=True))
        return {"q_heads": f">={q_heads}", "kv_heads": f">={kv_heads}"}
    return {} if isinstance(values[0], list) else {axis: sorted(set(values))}


def facts_of(case: Recipe) -> Mapping[str, object]:
    facts = dict(case)
    if isinstance(heads := facts.pop("heads", None), list):
        facts |= zip(("q_heads", "kv_heads"), heads, strict=False)
    if isinstance(lengths := case.get("seq_lens"), list):
        facts["sequences"] = len(lengths)
    return facts


def size_of(value: object) -> int:
    return max((each for each in _each(value) if type(each) is int), default=0)


def _each(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _is_term(term: object) -> bool:
    if isinstance(term, str) and term.lstrip().startswith(("<", ">", "=", "!")):
        return all(map(_COMPARISON.fullmatch, term.split(",")))
    return isinstance(term, str | int | float)


def _meets(value: object, term: object) -> bool:
    if not isinstance(term, str):
        return value == term
    if ranges := _COMPARISON.findall(term):
        return isinstance(value, int | float) and all(
            _OPERATORS[sign](value, float(limit)) for sign, limit in ranges
        )
    return dtype_name(term.strip()) == str(value).lower()
