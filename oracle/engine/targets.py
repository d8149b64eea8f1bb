"""What `--target` names. Nothing is imported here: a worker does that."""

from __future__ import annotations

import base64
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from oracle.declare import UsageError, declaration
from oracle.trace.files import in_folder

_BUILT_IN = "oracle.targets"
IN_WORKER = "ORACLE_WORKER"  # an environment variable
_NOT_KERNELS = ("setup.py", "conftest.py")


class StopLoading(BaseException):
    """A worker is loading a script, which has come to its own call of `oracle.check`."""


@dataclass(frozen=True)
class Target:
    """A file, a module or a pickled function, and perhaps one kernel in it."""

    label: str  # as the user would type it
    file: str | None = None
    module: str | None = None
    pickled: str | None = None
    name: str | None = None
    release: str | None = None
    may_be_empty: bool = False  # a file that was only found in a folder


def built_in() -> list[str]:
    folder = importlib.import_module(_BUILT_IN).__path__
    return [each.name.replace("_", "-") for each in pkgutil.iter_modules(folder)]


def ours() -> list[Target]:
    names = importlib.import_module(_BUILT_IN).OURS
    return [found for name in names for found in resolve(recorded(name))]


def recorded(spec: str) -> str:
    """A target as a report or a saved case has it. There a built-in name is never a folder."""
    engine = re.split("[@:]", spec)[0]
    return _module_of(engine) + spec.removeprefix(engine) if _namesake(engine) else spec


def built_in_name(place: str) -> str | None:
    """`triton` for both `triton` and `oracle.targets.triton`, and None for other places."""
    return next((name for name in built_in() if place in (name, _module_of(name))), None)


def _module_of(engine: str) -> str:
    return f"{_BUILT_IN}.{engine.replace('-', '_')}"


def _namesake(engine: str) -> str | None:
    """How to write the folder or file here that has this built-in target's name."""
    paths = (f"./{engine}", f"{engine}.py") if engine in built_in() else ()
    return next(filter(os.path.exists, paths), None)


def resolve(target: object) -> list[Target]:
    """A built-in name, a folder, `file.py[:name]`, `module[:name]` or a kernel, as targets."""
    if declaration(target):
        return [_function(target)]
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"{target!r} is not a target; decorate a function with @oracle.kernel")
    text = os.fspath(target)
    place, _, name = (
        text.rpartition(":") if ":" in text and not Path(text).exists() else (text, "", "")
    )
    engine, _, release = place.partition("@")
    path, named = Path(place).expanduser(), Target(place, name=name or None)
    if isinstance(target, os.PathLike) and path.exists():
        engine = ""
    elif path_here := _namesake(place):
        raise UsageError(
            f"{place} is both a built-in target and a path here; write {_module_of(place)} for"
            f" the built-in one, or {path_here} for yours"
        )
    if short := built_in_name(engine):
        label = f"{short}@{release}" if release else recorded(short)
        return [replace(named, label=label, module=_module_of(short), release=release or None)]
    if place and path.is_dir():
        files = [
            Target(str(f), str(f.resolve()), name=named.name, may_be_empty=True)
            for f in _files(path)
        ]
        return files or [replace(named, file=str(path.resolve()))]
    if (
        path.is_file()
        or not all(part.isidentifier() for part in place.split("."))
        or path.suffix in (".py", ".json")
    ):
        return [replace(named, file=str(path.resolve()))]
    return [replace(named, module=place)]


def _files(folder: Path) -> list[Path]:
    """The Python files of a FlashInfer Trace data set are its tests, and hold no kernels."""
    traces = in_folder(folder)
    return traces if traces and (folder / "definitions").is_dir() else [*_walk(folder), *traces]


def _walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "_")) or path.name in _NOT_KERNELS:
            continue
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _walk(path)


def _function(function: object) -> Target:
    """A kernel travels by file and name where an import would define it, and otherwise by value."""
    import cloudpickle

    module = sys.modules.get(getattr(function, "__module__", ""))
    names = [name for name, value in vars(module).items() if value is function] if module else []
    file = getattr(module, "__file__", None)
    name = names[0] if names else getattr(function, "__name__", "kernel")
    by_name = Target(os.path.relpath(file) if file else "<python>", file, name=name)
    if names and file and module is not sys.modules["__main__"]:
        return by_name
    try:
        pickled = base64.b64encode(cloudpickle.dumps(function)).decode()
    except Exception as error:
        if names and file:  # a script with a Triton kernel, say
            return by_name
        raise UsageError(
            f"{name} cannot be sent to a worker process ({error}); define it at the top of a file"
        ) from None
    return replace(by_name, file=None, pickled=pickled)
