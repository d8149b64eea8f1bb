"""Imports a target and finds its kernels."""

from __future__ import annotations

import base64
import contextlib
import importlib
import importlib.machinery
import importlib.util
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType

import oracle
from oracle.declare import Kernel, UsageError, choose, declaration, unknown
from oracle.engine import discovery
from oracle.engine.targets import StopLoading, Target, built_in
from oracle.runtimes import releases
from oracle.runtimes.stand_ins.device import needs_gpu
from oracle.trace import target as trace

_EXTRAS = {"triton": "triton", "jax": "pallas", "jaxlib": "pallas"}
_PLUMBING = (
    *(
        str(Path(oracle.__file__).parent / part)
        for part in ("engine", "core", "declare", "ops", "spec", "runtimes", "trace")
    ),
    *("<frozen", importlib.__file__, contextlib.__file__),
)


def load(target: Target) -> tuple[dict[str, Kernel], str | None]:
    """The target's kernels by name, and the version of the engine that it wraps."""
    kernels, version, _ = load_with_siblings(target)
    return kernels, version


def load_with_siblings(target: Target) -> tuple[dict[str, Kernel], str | None, dict[str, Kernel]]:
    """Also the kernels that the target would have if it named none."""
    try:
        if target.pickled:
            function = pickle.loads(base64.b64decode(target.pickled))
            found = declaration(function)
            assert found and target.name
            kernels = {target.name: discovery.as_called(found, function)}
            return kernels, None, kernels
        if target.release:
            releases.request(target.label.partition("@")[0], target.release)
        with discovery.witnessed():
            module = _import_file(Path(target.file)) if target.file else _import(str(target.module))
    except (Exception, SystemExit) as error:
        raise UsageError(describe_failure(error)) from None
    (kernels, siblings), version = _chosen(module, target), vars(module).get("VERSION")
    return kernels, version if isinstance(version, str) else None, siblings | kernels


def describe_failure(error: BaseException) -> str:
    """Why something could not be loaded, and where in the user's code, without a traceback."""
    frames = [frame for frame in user_frames(error) if "site-packages" not in frame.filename]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    if hint := needs_gpu(error):
        return f"when it is imported{where}, {hint}"
    if isinstance(error, UsageError):
        return f"{error}{where}"
    if isinstance(error, ModuleNotFoundError) and (package := (error.name or "").split(".")[0]):
        if package in _EXTRAS:
            extra = f"the extra kernel-oracle[{_EXTRAS[package]}]"
            return f"{package} is not installed. Install {extra}, or run: pip install {package}"
        return f"{error}{where}. Install it, or put it on PYTHONPATH"
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno}). Mend the file"
    if isinstance(error, SystemExit):
        return f'it exits when imported{where}. Put that code under `if __name__ == "__main__":`'
    return f"importing it raised {type(error).__name__}: {error}{where}"


def user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The traceback without the frames that only led to the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith(_PLUMBING)]


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        others = "or name a file, a folder or a module that can be imported"
        raise UsageError(f"{unknown('target', name, built_in())}; {others}") from None


def _import_file(path: Path) -> ModuleType:
    """Import a file as `python` would run it, or as a part of its package if it has one."""
    if path.is_dir():
        raise UsageError("the folder has no Python file; name one that has an @oracle.kernel")
    if not path.exists():
        raise UsageError(f"there is no file {path}; check the path")
    if path.suffix == ".json":
        return trace.load(path)
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if len(parts) > 1:
        sys.path.append(str(path.parent))
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_target"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with contextlib.suppress(StopLoading):  # from the source: a cached copy can be stale
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _chosen(module: ModuleType, target: Target) -> tuple[dict[str, Kernel], dict[str, Kernel]]:
    """The kernels that the target names, and those that it would have if it named none."""
    found, own = discovery.kernels_of(module)
    every = {name: found[name] for name in own or ([] if target.may_be_empty else found)}
    if target.may_be_empty:
        return {
            name: kernel for name, kernel in every.items() if target.name in (None, name)
        }, every
    inside = any(name.startswith(f"{target.name}.") for name in found)
    if target.name and target.name not in found and not inside and hasattr(module, target.name):
        raise UsageError(f"{target.name} is not a kernel; decorate it with @oracle.kernel(OP)")
    if not found:
        raise UsageError("it has no kernel; decorate a function with @oracle.kernel(OP)")
    if target.name:
        return {target.name: found[choose("kernel", target.name, found)]}, every
    return every, every
