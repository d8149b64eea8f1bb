"""The definitions in FlashInfer's own package, written out as a data set.

The package holds templates. Each has a function that makes example inputs, and those give the
constant axes and the dtypes, as a real call would.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from oracle.core.case import require
from oracle.declare import UsageError, choose
from oracle.runtimes import releases
from oracle.trace import files, target
from oracle.trace.programs import Reference

_TEMPLATES = "flashinfer.trace.templates"
_DECORATED = re.compile(r"^( *)@flashinfer_api\(\s*trace=(\w+)(?s:.*?)^ *def (\w+)", re.MULTILINE)
_ROWS = 4


class Written(NamedTuple):
    template: str
    path: Path | None
    op: str | None  # the one that checks it
    refusal: str | None = None


def write(folder: Path, version: str | None, names: Collection[str] = ()) -> Iterator[Written]:
    """Of the named templates, or of all, write those that can be checked."""
    if version:
        releases.request("flashinfer", version)
    release = replace(releases.load("flashinfer"), alone=True)  # templates need only torch
    templates, apis = _templates(release), _apis(release.root)
    for name in [choose("template", each, templates) for each in names] or templates:
        variable, template = templates[name]
        try:
            data = _definition(template, apis.get(variable))
            data["tags"] += [f"release:{version}"] * bool(version)
            _, mapped = target.mapping(files.definition(data))
        except (UsageError, SyntaxError, ImportError) as error:
            yield Written(name, None, None, str(error).rpartition("cannot be checked: ")[2])
            continue
        path = folder / "definitions" / template.op_type / f"{data['name']}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(data, indent=2) + "\n")
        yield Written(name, path, mapped.op if isinstance(mapped.op, str) else mapped.op.name)


def write_reference(definition: Path, folder: Path) -> None:
    """As a solution that runs anywhere. It is a start for a real one, so none is replaced."""
    if (path := folder / "solutions" / definition.name).exists():
        return
    data = json.loads(definition.read_bytes())
    reference = Reference(files.definition(data))
    passed = ", ".join(f"{each.name}={name}" for name, each in reference.parameters.items())
    entry = f"\n\ndef solve({', '.join(data['inputs'])}):\n    return {reference.name}({passed})\n"
    spec = {"language": "python", "target_hardware": ["cpu"], "destination_passing_style": False}
    solution = {
        **{"name": "reference", "definition": data["name"], "author": "flashinfer"},
        "spec": spec | {"entry_point": "main.py::solve"},
        "sources": [{"path": "main.py", "content": data["reference"] + entry}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(solution, indent=2) + "\n")


def _templates(release: releases.Release) -> dict[str, tuple[str, Any]]:
    """Each with the name of its variable."""
    kind = release.function("TraceTemplate", "flashinfer.trace.template")
    found: dict[int, tuple[str, Any]] = {}
    for file in sorted((release.root / "trace" / "templates").glob("[!_]*.py")):
        for variable, value in vars(importlib.import_module(f"{_TEMPLATES}.{file.stem}")).items():
            if isinstance(value, kind):
                found.setdefault(id(value), (variable, value))
    return {x.lower().strip("_").removesuffix("_trace"): (x, y) for x, y in found.values()}


def _apis(root: Path) -> dict[str, str]:
    """The function or method that each template decorates."""
    found: dict[str, str] = {}
    for file in sorted([*root.glob("*.py"), *root.glob("*/*.py")]):
        module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        text = file.read_text("utf-8")
        for each in _DECORATED.finditer(text):
            owner = re.findall(r"^class (\w+)", text[: each.start()], re.M)[-1:] if each[1] else []
            found.setdefault(each[2], ".".join([module.removesuffix(".__init__"), *owner, each[3]]))
    return found


def _definition(template: Any, api: str | None) -> dict[str, Any]:
    require(template.reference, "it has no reference")
    require(template.init, "it has no example inputs to give its constant axes")
    data: dict[str, Any] = template.build_fi_trace_fn(api or "")(**_example(template))
    data["tags"] = data["tags"][not api :]
    data["reference"] = _with_helpers(data["reference"], template.reference)
    for name, each in template.inputs.items():
        data["inputs"][name] |= {"param": each.param} if each.param else {}
    for name, axis in data["axes"].items():  # those of optional inputs that the example lacks
        data["axes"][name] = axis if "value" in axis else axis | {"type": "var"}
    return {key: value for key, value in data.items() if key not in ("check", "init")}


def _example(template: Any) -> Mapping[str, object]:
    taken = inspect.signature(template.init).parameters
    sizes = {name: _ROWS for name, each in taken.items() if each.default is each.empty}
    sizes = {x: y for x, y in sizes.items() if taken[x].kind is not taken[x].VAR_KEYWORD}
    try:
        made = template.init(**sizes, device="meta")  # only shapes and dtypes are wanted
    except Exception as error:
        raise UsageError(f"its example inputs cannot be made here ({error!r:.100})") from None
    return {**made["plan"], **made["run"]} if made.keys() == {"plan", "run"} else made


def _with_helpers(source: str, function: Callable[..., object]) -> str:
    """FlashInfer leaves out some of the functions that a reference calls."""
    scope, helpers = inspect.unwrap(function).__globals__, ""
    while True:
        nodes = list(ast.walk(ast.parse(source + helpers)))
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        names = sorted({node.id for node in nodes if isinstance(node, ast.Name)} - defined)
        missing = [scope[x] for x in names if isinstance(scope.get(x), FunctionType)]
        missing = [x for x in missing if x.__module__.startswith(_TEMPLATES)]
        missing = [x for x in missing if x.__name__ not in defined]
        if not missing:
            own = inspect.getsource(function)
            return source.replace(own, helpers + own)
        helpers += "".join(f"{inspect.getsource(each)}\n\n" for each in missing)
