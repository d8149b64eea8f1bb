"""What an op takes and gives: its reference's annotations, with the keywords of `oracle.op`."""

from __future__ import annotations

import inspect
import math
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from oracle.core.case import require
from oracle.declare import UsageError, choose, parameters
from oracle.spec.keywords import Axis, Below, Offsets, Pool
from oracle.spec.shapes import Shape, hints_of, names_in, shape_of, without_none

Value = bool | int | float | str | None
CONVENTIONS = ("weight_offset", "lse_base", "cp_mode", "ties")
_NONE: Any = inspect.Parameter.empty
MAX_SIZE = 2**31 - 1


class Scalar(NamedTuple):
    """Without `values` it is one of the conventions that any kernel can declare."""

    values: tuple[Value, ...]
    default: Value  # the first of the values, if it is `required`
    required: bool


class Ragged(NamedTuple):
    """The tensor `name` cuts the axis `rows` into `seqs` sequences. Most ops have none."""

    name: str = ""
    seqs: str = ""
    rows: str = ""
    padding: int = 0


@dataclass(frozen=True)
class Signature:
    parameters: tuple[str, ...]
    tensors: dict[str, Shape]
    scalars: dict[str, Scalar]
    axes: dict[str, Axis]  # a parameter of the same name gets its size
    results: dict[str, Shape]  # one with the name of a tensor may be written in place
    indices: dict[str, Below]
    pools: dict[str, Pool]
    single: bool  # whether the reference returns one result, rather than a tuple
    ragged: Ragged

    @property
    def size_names(self) -> list[str]:
        return [each for name, axis in self.axes.items() for each in axis.of.split() or [name]]

    @property
    def free_axes(self) -> list[str]:
        return [name for name, axis in self.axes.items() if not axis.listed]

    @property
    def features(self) -> list[str]:
        """The arguments that are drawn only for a kernel that names them."""
        scalars = [n for n, x in self.scalars.items() if x.values and not x.required]
        tensors = [n for n, x in self.tensors.items() if x.optional or n == self.ragged.name]
        return scalars + tensors


def read(reference: Callable[..., object], keywords: Mapping[str, object]) -> Signature:
    scope = inspect.unwrap(reference).__globals__
    hints, names = hints_of(reference, scope), parameters(reference)
    for name in ("out", "scratch"):
        require(
            name not in names, f"kernels get their own `{name}`; give the argument another name"
        )
    tensors = {name: shape for name in names if (shape := shape_of(name, hints.get(name)))}
    results, single = _results(hints.get("return"), scope)
    indices, ragged = _indices(tensors, keywords), _ragged(tensors, keywords)
    sized = [axis for shape in (*tensors.values(), *results.values()) for axis in shape.axes]
    sized += [axis for below in indices.values() for axis in names_in(below.limit)]
    sized += [name for name in names if isinstance(keywords.get(name), Axis)]
    sized += [choose("axis", ragged.rows, sized)] if ragged.name else []
    found = inspect.signature(reference).parameters.values()
    defaults = {each.name: each.default for each in found if each.default is not _NONE}
    axes = _axes(sized, {**defaults, **keywords})
    for name in keywords:
        choose("keyword", name, list(dict.fromkeys([*axes, *names])))
    scalars = {
        name: _scalar(name, hints.get(name), keywords.get(name), defaults.get(name, _NONE))
        for name in names
        if name not in tensors and name not in sized
    }
    for name in sized:
        require(name not in tensors, f"{name} is the name of a tensor and of an axis; rename one")
        known = name in (*names, ragged.rows) or any(name in x.axes for x in tensors.values())
        require(
            known or name in keywords or not any(name in x.axes for x in results.values()),
            f"no argument has the result's axis {name!r}. Add it as a parameter, `{name}: int`",
        )
    pools = {name: each for name, each in keywords.items() if isinstance(each, Pool)}
    for name in results.keys() & tensors.keys():
        same = replace(results[name], optional=False) == tensors[name]
        require(same, f"the result {name} is written in place, so it needs its argument's shape")
    return Signature(names, tensors, scalars, axes, results, indices, pools, single, ragged)


def _results(hint: object, scope: Mapping[str, object]) -> tuple[dict[str, Shape], bool]:
    """A tuple's results are `out`, `out2` and so on. A NamedTuple gives them names."""
    if isinstance(hint, type) and hasattr(hint, "_fields"):
        hints, single = hints_of(hint, scope), False
    else:
        single = typing.get_origin(hint) is not tuple
        listed = [hint] if single else typing.get_args(hint)
        hints = {f"out{n if n > 1 else ''}": each for n, each in enumerate(listed, 1)}
    shapes = {name: shape_of("the result", each) for name, each in hints.items()}
    shapes |= {name: Shape("int64", ()) for name, each in hints.items() if each is int}
    found = {name: shape for name, shape in shapes.items() if shape}
    require(
        found and len(found) == len(hints),
        'annotate each result with its dtype and its shape, as in -> Float[Tensor, "rows width"]',
    )
    return found, single


def _indices(tensors: Mapping[str, Shape], keywords: Mapping[str, object]) -> dict[str, Below]:
    found = {}
    for name, keyword in keywords.items():
        if isinstance(keyword, Pool):
            require(name in tensors and tensors[name].dims, f"the pool {name} must be a tensor")
            slots = tensors[name].dims[0]
            require(slots.isidentifier(), f"the first axis of the pool {name} needs a plain name")
            name, keyword = keyword.indexed_by, Below(slots, keyword.distinct)
        if isinstance(keyword, Below):
            integer = name in tensors and "int" in (tensors[name].dtype_name or "")
            require(integer, f'{name} holds indices, so annotate it as in Int64[Tensor, " rows"]')
            found[name] = keyword
        elif name in tensors and not isinstance(keyword, Offsets):
            known = "oracle.below, oracle.offsets or oracle.pool"
            raise UsageError(f"{name} is a tensor: its keyword is {known}")
    return found


def _ragged(tensors: Mapping[str, Shape], keywords: Mapping[str, object]) -> Ragged:
    found = [(name, each) for name, each in keywords.items() if isinstance(each, Offsets)]
    require(len(found) < 2, "only one tensor can be oracle.offsets; make others in a `prepare`")
    if not found:
        return Ragged()
    name, offsets = found[0]
    shape = tensors.get(name, Shape(None, ()))
    seqs = shape.axes[0] if shape.axes else ""
    fits = shape.dtype_name in ("int32", "int64") and shape.dims == (f"{seqs}+1",)
    advice = 'annotate it as in Int32[Tensor, " seqs+1"]'
    require(fits and not shape.optional, f"{name} holds offsets, so {advice}")
    for axis in (seqs, offsets.of):
        given = keywords.get(axis, Axis())
        free = isinstance(given, Axis) and not (given.listed or given.batch)
        require(free, f"{name} cuts {offsets.of} into {seqs}, so {axis} takes no list or `batch`")
    return Ragged(name, seqs, offsets.of, offsets.padding)


def _axes(sized: Collection[str], keywords: Mapping[str, object]) -> dict[str, Axis]:
    groups = {name: x for name, x in keywords.items() if isinstance(x, Axis) and x.of}
    group_of = {member: name for name, axis in groups.items() for member in axis.of.split()}
    axes = {}
    for name in dict.fromkeys(group_of.get(each, each) for each in sized):
        given = keywords.get(name, Axis())
        axis = given if isinstance(given, Axis) else Axis(sizes(name, given))
        for listed in filter(None, (axis.values, axis.usual)):
            sizes(name, listed, len(axis.of.split()))
        axes[name] = axis
    return axes


def sizes(name: str, given: object, together: int = 0) -> tuple:
    """The sizes that are listed for an axis, or the tuples for so many axes together."""
    values = tuple(tuple(x) if isinstance(x, list) else x for x in listed(name, given))
    for value in values:
        members = value if together and isinstance(value, tuple) else (value,)
        valid = all(type(each) is int and 1 <= each <= MAX_SIZE for each in members)
        wanted = f"tuples of {together} sizes" if together else "sizes"
        require(
            valid and len(members) == (together or 1),
            f"{name} is an axis, so list {wanted} from 1 to {MAX_SIZE:,}, not {value!r:.40}",
        )
    return values


def listed(name: str, given: object) -> tuple:
    """A keyword's values. One value may stand alone."""
    alone = isinstance(given, str) or not isinstance(given, Iterable)
    values = (given,) if alone else tuple(typing.cast(Iterable[object], given))
    require(values, f"{name} has an empty list; name a value")
    return tuple(sorted(values, key=str)) if isinstance(given, set | frozenset) else values


def _scalar(name: str, hint: object, given: object, default: Value) -> Scalar:
    values = () if given is None else listed(name, given)
    required = default is _NONE
    require(
        values or not required,
        f"{name} needs values to draw, as in @oracle.op({name}=[...]), or a default."
        if hint
        else f'annotate {name}: as in Float[Tensor, "rows width"], or as a scalar with values',
    )
    for value in values if required else (*values, default):
        plain = value is None or type(value) in (bool, int, float, str)
        require(
            plain and not (isinstance(value, float) and math.isnan(value)),
            f"{name} must be a number, a bool, text or None, not {value!r:.40}",
        )
    values = values or (() if name in CONVENTIONS else (default,))
    if without_none(hint)[0] is float:
        values = tuple(each if each is None else float(each) for each in values)
    return Scalar(values, values[0] if required else default, required)
