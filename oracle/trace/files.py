"""Reads the definitions and solutions of FlashInfer Trace, and finds them in a data set."""

from __future__ import annotations

import json
import keyword
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TypeVar

from oracle.declare import UsageError

NOT_RUN = "so it cannot be run here"  # ends the reason for a kernel that has no fault
T = TypeVar("T")
Json = Mapping[str, object]
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number", bool: "a boolean"}


class Argument(NamedTuple):
    """An input or an output. A scalar has no shape."""

    shape: tuple[str, ...] | None
    dtype: str
    optional: bool = False
    param: str = ""  # its name in FlashInfer's function, if that is another


@dataclass(frozen=True)
class Definition:
    name: str
    axes: dict[str, int | None]  # None for one that varies
    inputs: dict[str, Argument]
    outputs: dict[str, Argument]
    reference: str
    constraints: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()

    def tag(self, key: str) -> str | None:
        return next((x.partition(":")[2] for x in self.tags if x.startswith(f"{key}:")), None)

    def shape(self, name: str) -> tuple[str, ...]:
        """The axes of an input. There are none if it is a scalar, or absent."""
        return (self.inputs[name].shape or ()) if name in self.inputs else ()


@dataclass(frozen=True)
class Solution:
    name: str
    definition: str
    language: str
    entry_file: str
    entry_function: str
    sources: dict[str, str]
    takes_outputs: bool | None  # destination-passing style, if the file says


def identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"trace_{name}"


def read(path: Path) -> Definition | Solution:
    data = _json(path)
    if _is_solution(data):
        return _solution(data)
    if "axes" in data or "op_type" in data:
        return definition(data)
    raise UsageError(
        f"{path.name} is neither a FlashInfer Trace solution, which has `definition`, `spec` and"
        " `sources`, nor a definition, which has `axes`, `inputs`, `outputs` and `reference`"
    )


def _is_solution(data: Json) -> bool:
    return "definition" in data and ("spec" in data or "sources" in data)


def _json(path: Path) -> Json:
    try:
        data = json.loads(path.read_bytes())  # from bytes, a byte order mark is understood
    except FileNotFoundError:
        raise UsageError(f"there is no file {path}; check the path") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path.name} cannot be read as JSON: {error}") from None
    return data if isinstance(data, dict) else {}


def _field(holder: object, key: str, kind: type[T], owner: str, default: T | None = None) -> T:
    value = holder.get(key) if isinstance(holder, Mapping) else None
    value = default if value is None else value
    if not isinstance(value, kind):
        raise UsageError(f"{owner} needs `{key}`, as {_KINDS[kind]}")
    return value


def definition(data: Json) -> Definition:
    name = _field(data, "name", str, "the definition")
    owner = f"the definition {name}"
    axes = {x: _axis(x, axis) for x, axis in _field(data, "axes", dict, owner).items()}
    inputs, outputs = (
        {x: _argument(x, each, axes) for x, each in _field(data, side, dict, owner).items()}
        for side in ("inputs", "outputs")
    )
    if not inputs or not outputs:
        raise UsageError(f"{owner} needs an input and an output")
    constraints, tags = (
        tuple(map(str, _field(data, key, list, owner, []))) for key in ("constraints", "tags")
    )
    reference = _field(data, "reference", str, owner)
    return Definition(name, axes, inputs, outputs, reference, constraints, tags)


def _axis(name: str, axis: object) -> int | None:
    kind = _field(axis, "type", str, f"the axis {name}")
    if kind not in ("const", "var") or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"the axis {name!r} needs a plain name, and the type const or var")
    if kind == "var":
        return None
    if (size := _field(axis, "value", int, f"the constant axis {name}")) < 1:
        raise UsageError(f"the constant axis {name} needs a value of 1 or more")
    return size


def _argument(name: str, given: object, axes: Json) -> Argument:
    dtype = _field(given, "dtype", str, name)
    assert isinstance(given, Mapping)
    if not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} cannot be the name of an argument")
    shape = None
    if given.get("shape") is not None:
        shape = tuple(map(str, _field(given, "shape", list, name)))
    for axis in shape or ():
        if axis not in axes:
            raise UsageError(f"{name} has the axis {axis!r}, which `axes` does not list")
    return Argument(shape, dtype, bool(given.get("optional")), str(given.get("param") or ""))


def _solution(data: Json) -> Solution:
    name = _field(data, "name", str, "the solution")
    spec = _field(data, "spec", dict, "the solution")
    sources: dict[str, str] = {}
    for source in _field(data, "sources", list, "the solution"):
        path = _inside(_field(source, "path", str, "each source"))
        if path in sources:
            raise UsageError(f"the solution has two sources with the path {path!r}")
        sources[path] = _field(source, "content", str, f"the source {path}")
    entry = _field(spec, "entry_point", str, "`spec`")
    file, _, function = entry.partition("::")
    if not function or (file := _inside(file)) not in sources:
        among = ", ".join(sources) or "its sources"
        raise UsageError(f"the entry point {entry!r} should be FILE::FUNCTION, in one of {among}")
    style = "destination_passing_style"
    takes_outputs = None if spec.get(style) is None else _field(spec, style, bool, "`spec`")
    language = _field(spec, "language", str, "`spec`").lower()
    solved = _field(data, "definition", str, "the solution")
    return Solution(name, solved, language, file, function, sources, takes_outputs)


def _inside(text: str) -> str:
    """A path below the solution's folder, whichever way its slashes lean."""
    path = PureWindowsPath(text)
    if path.anchor or ".." in path.parts or not path.parts or not text.isprintable():
        raise UsageError(f"the source path {text!r} must be relative, and have no `..`")
    return path.as_posix()


def definition_of(solution: Solution, path: Path) -> Definition:
    """The one with that name: beside the solution, or in the nearest `definitions` above it."""
    folders = [each / "definitions" for each in path.parents]
    places = [sorted(path.parent.glob("*.json")), *(sorted(x.rglob("*.json")) for x in folders)]
    for files in places:
        # Each file that is opened joins the report's sources, so the likely ones go first.
        named = [each for each in files if each.stem == solution.definition and each != path]
        for file in named:
            if (data := _json(file)).get("name") == solution.definition and "axes" in data:
                return definition(data)
    for file in (each for files in places for each in files):
        if (data := _peek(file)).get("name") == solution.definition and "axes" in data:
            return definition(data)
    raise UsageError(
        f"its definition {solution.definition} is neither beside it nor in a folder `definitions`"
        " above it. `oracle trace FOLDER` writes the definitions that FlashInfer has"
    )


def _peek(path: Path) -> Json:
    try:
        return _json(path)
    except UsageError:
        return {}


def in_folder(folder: Path) -> list[Path]:
    """The solutions under a folder or, if it has none, the definitions."""
    solutions, definitions = [], []
    for path in _json_files(folder):
        data, above = _peek(path), path.resolve().parents
        # A file in a data set's `solutions` that cannot be read must not pass unnoticed.
        listed = any(x.name == "solutions" and x.with_name("definitions").is_dir() for x in above)
        if _is_solution(data) or listed:
            solutions.append(path)
        elif {"axes", "inputs", "outputs"} <= data.keys():
            definitions.append(path)
    return solutions or definitions


def _json_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "node_modules":
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _json_files(path)
        elif path.suffix == ".json" and path.is_file():
            yield path
