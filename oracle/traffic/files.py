"""A capture on disk: a case in JSON, and beside it the tensors that the case names. No torch."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from oracle.core.results import Recipe, SavedCase
from oracle.declare import UsageError
from oracle.report.files import read_case

SUFFIX = ".safetensors"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def checksum(op: str, case: Recipe) -> str:
    """A fingerprint of the fields, which a file keeps when it is renamed or saved anew."""
    fields = {key: value for key, value in case.items() if key not in ("tensors", "checksum")}
    plain = json.loads(json.dumps([op, fields]), parse_int=float)  # some tools save 1.0 as 1
    return sha256(json.dumps(plain, sort_keys=True).encode())[:32]


def sealed(op: str, case: Recipe, data: bytes) -> Recipe:
    """The fields of a case whose tensors are `data`, all but that file's name."""
    fields = {key: value for key, value in case.items() if key != "tensors"}
    fields["sha256"] = sha256(data)
    return fields | {"checksum": checksum(op, fields)}


def is_capture(saved: SavedCase) -> bool:
    return saved.trial.case.get("probe") == "recorded" or "tensors" in saved.trial.case


def read_capture(path: Path) -> SavedCase:
    """The envelope of a capture, with the whole path of its tensors. A worker checks the rest."""
    saved = read_case(path)
    if not is_capture(saved):
        raise UsageError(f"{path} is a case without recorded values; replay it by itself")
    case, *before = (_located(each, path) for each in (saved.trial.case, *saved.trial.before))
    return replace(saved, trial=replace(saved.trial, case=case, before=before))


def read_captures(path: Path) -> list[SavedCase]:
    """The capture in this file, or all those in and below this folder."""
    found = [read_capture(each) for each in (_walk(path) if path.is_dir() else [path])]
    if not found:
        raise UsageError(f"{path} holds no capture; record some with oracle.capture")
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """The JSON files, but for hidden ones and for what a run with --out has left there."""
    for root, folders, names in os.walk(folder):
        results = ("cases", "scripts") if "report.json" in names else ()
        folders[:] = sorted(each for each in folders if each[0] != "." and each not in results)
        for name in sorted(names):
            if name.lower().endswith(".json") and name[0] != "." and name != "report.json":
                yield Path(root, name)


def _located(case: Recipe, path: Path) -> Recipe:
    name = case.get("tensors")
    if not isinstance(name, str) or not name.isprintable():
        raise UsageError(f'{path} is damaged: "tensors" should name the {SUFFIX} file beside it')
    folder = Path(os.path.realpath(path)).parent
    file = Path(os.path.realpath(folder / name))
    if file.parent != folder or Path(name).name != name:
        raise UsageError(f"{path} names tensors outside its own folder: {name!r}. Put them there")
    if not os.path.isfile(file):  # noqa: PTH113 (a name that is too long must not raise)
        raise UsageError(f"{path} needs {name} beside it, which is missing; copy both together")
    return case | {"tensors": str(file)}
