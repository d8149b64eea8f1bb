"""What a definition's constraints say of its sizes: which are free, and what cuts which axis."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Collection, Mapping

from oracle.core.case import require
from oracle.declare import UsageError
from oracle.spec.shapes import names_in, size_of
from oracle.trace.files import Definition

_FUNCTIONS = {"__builtins__": {"min": min, "max": max, "abs": abs, "int": int}}
_OFFSETS = re.compile(r".*indptr|cu_seq.*|cum_seq.*")
_LAST = re.compile(r"(?:int\()?(\w+)\[-1\](?:\.item\(\))?\)?")


class Sizes:
    """Each axis of the tensors that are drawn, as an expression in the free and constant ones."""

    def __init__(self, definition: Definition, drawn: Collection[str]) -> None:
        self._definition = definition
        self.constants = {x: size for x, size in definition.axes.items() if size is not None}
        self.offsets: dict[str, str] = {}  # the axis that each such tensor cuts into sequences
        self.conditions: list[str] = []  # on sizes and scalars
        self.no_fewer: list[tuple[str, str]] = []  # an axis, and a size that it must reach
        self.on_values: list[str] = []  # the constraints that look into tensors
        self._derived: dict[str, str] = {}
        shapes = [definition.shape(name) for name in drawn]
        shapes += [each.shape or () for each in definition.outputs.values()]
        self._axes = list(dict.fromkeys(axis for shape in shapes for axis in shape))
        known = {*self._axes, *self.constants, *drawn}
        for text in definition.constraints:
            names = _names(text, definition)
            if names <= known:  # the others are about optional inputs that are left out
                self._note(text, names)
        for name in drawn:
            if _OFFSETS.fullmatch(name) and name not in self.offsets:
                self.offsets[name] = _cut_by(name, definition)
        for name in self.offsets:
            self._note_sequences(name)
        if {"qo_indptr", "kv_indptr"} <= self.offsets.keys():
            self.no_fewer.append((self.offsets["kv_indptr"], self.offsets["qo_indptr"]))
        for name in (each for each in drawn if each.endswith("state_indices")):
            pools = [shape for x in drawn if "state" in x and len(shape := definition.shape(x)) > 1]
            self.no_fewer += [(pool[0], definition.shape(name)[0]) for pool in pools[:1]]
        self.conditions += [f"{axis} >= {least}" for axis, least in self.no_fewer]

    def _note(self, text: str, names: set[str]) -> None:
        sides = [side.strip() for side in text.split("==")]
        for axis, other in (sides, sides[::-1]) if len(sides) == 2 else ():
            if axis in self._axes and (last := _LAST.fullmatch(other)):
                self.offsets[last[1]] = axis
                return
            with contextlib.suppress(UsageError):  # it is no plain arithmetic
                inner = names_in(self.expression(other))
                if axis in self.free and axis not in inner and set(inner) <= {*self.names}:
                    self._derived[axis] = other
                    return
        if any(map(self._definition.shape, names)):
            self.on_values.append(text)
        elif not (len(sides) == 2 and self._solved(sides, names)):
            self.conditions.append(text)

    def _solved(self, sides: list[str], names: set[str]) -> bool:
        """An equation that is linear in its one unknown, such as `4096 == 2 * half`."""
        unknown = list(names - self.constants.keys())
        if len(unknown) != 1 or unknown[0] not in self.free:
            return False
        with contextlib.suppress(UsageError, ArithmeticError):

            def gap(size: int) -> int:
                left, right = (size_of(x, self.constants | {unknown[0]: size}) for x in sides)
                return left - right

            if gap(size := gap(0) // (gap(0) - gap(1))) == 0 and size > 0:
                self.constants[unknown[0]] = size
                return True
        return False

    def _note_sequences(self, name: str) -> None:
        shape = self._definition.shape(name)
        require(len(shape) == 1, f"{name} holds offsets, so it should have one axis")
        if shape[0] in self.free:
            per_sequence = (
                self._definition.shape(each)
                for each in self._definition.inputs
                if re.search("last_page_len|^offsets$|seq_?lens$", each)
                and each not in self.offsets
            )
            count = next((each[0] for each in per_sequence if each), "sequences")
            require(count != shape[0], f"{name} should have one entry more than there are {count}")
            self._axes += [count] * (count not in self._axes)
            self._derived[shape[0]] = f"{count}+1"
        self.no_fewer.append((self.offsets[name], f"{shape[0]} - 1"))

    @property
    def free(self) -> list[str]:
        return [x for x in self._axes if x not in self.constants and x not in self._derived]

    @property
    def names(self) -> list[str]:
        return [*self.free, *self.constants]

    def expression(self, text: str) -> str:
        """The same size, in free and constant axes alone."""

        def expanded(name: re.Match[str]) -> str:
            return (
                f"({self.expression(self._derived[name[0]])})"
                if name[0] in self._derived
                else name[0]
            )

        return re.sub(r"\w+", expanded, text).replace(" ", "")

    def holds(self, constraint: str, values: Mapping[str, object]) -> bool:
        known = {**self.constants, **values}
        derived = {x: eval(self.expression(x), dict(_FUNCTIONS), known) for x in self._derived}
        return bool(eval(constraint, {**_FUNCTIONS, **known, **derived}))


def _names(constraint: str, definition: Definition) -> set[str]:
    try:
        tree = ast.parse(constraint.strip(), mode="eval")
    except SyntaxError:
        raise UsageError(f"the constraint {constraint!r} is not a Python expression") from None
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names -= _FUNCTIONS["__builtins__"].keys()
    unknown = sorted(names - {*definition.axes, *definition.inputs})
    require(
        not unknown, f"the constraint {constraint!r} names {', '.join(unknown)}: no axis or input"
    )
    return names


def _cut_by(name: str, definition: Definition) -> str:
    """Where no constraint says: a list of pages, the keys, or else the rows of the first input."""
    keys = [name.replace("indptr", "indices"), "k"] if re.search("k|page", name) else []
    for each in keys or definition.inputs:
        if each != name and (shape := definition.shape(each)) and not definition.axes[shape[0]]:
            return shape[0]
    raise UsageError(f"no constraint says where {name} ends, as in `total == {name}[-1].item()`")
