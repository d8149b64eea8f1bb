"""Import an engine's kernel files: from a named release, or from the engine that is installed."""

import fcntl
import importlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from oracle.declare import UsageError

__all__ = ["TESTED", "Release", "cache_folder", "load", "request"]

# By the name of the distribution, oldest first.
TESTED = {"vllm": ("0.10.2", "0.13.0", "0.14.0", "0.21.0", "0.22.0", "0.25.0", "0.26.0", "0.35.0")}

Stubs = Mapping[str, Mapping[str, Any]]  # the contents of each stand-in module, by its name

_requested: dict[str, str] = {}


def cache_folder() -> Path:
    """Where releases are kept: `ORACLE_CACHE`, or else a folder in the user's cache."""
    user = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ORACLE_CACHE") or f"{user}/kernel-oracle").expanduser().absolute()


def request(engine: str, version: str) -> None:
    """Make this the release that `load` gives, and download it unless it is in the cache."""
    if engine not in TESTED:
        raise UsageError(f"{engine} has no releases to name. These have: {', '.join(TESTED)}")
    if not re.fullmatch(r"\d[\w.+]*", version):
        raise UsageError(f"{version!r} is not a version. {_advice(engine)}")
    if _requested.get(engine, version) != version:
        raise UsageError(f"this process already uses {engine} {_requested[engine]}: start another")
    try:
        if not _folder(engine, version).is_dir():
            _fetch(engine, version)
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"could not unpack {engine} {version} into {cache_folder()} ({error})."
            " Set ORACLE_CACHE to a folder that is writable and has room"
        ) from error
    _requested[engine] = version


def load(engine: str, stubs: Stubs) -> "Release":
    """The release that was requested. Without one, the installed engine: nothing is downloaded."""
    package = engine.replace("-", "_")
    if engine in _requested:
        version = _requested[engine]
        return Release(engine, version, _folder(engine, version) / package, stubs, alone=True)
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.origin:
        raise UsageError(f"{engine} is not installed. {_advice(engine)}, or install it")
    root = Path(spec.origin).parent
    # An engine that finds no GPU switches Triton off, so interpreted kernels are loaded alone.
    alone = os.environ.get("TRITON_INTERPRET") == "1"
    return Release(engine, _installed_version(engine, root), root, stubs, alone)


@dataclass(eq=False)
class Release:
    """One copy of an engine's package. If `alone`, none of its `__init__` files is run."""

    engine: str
    version: str
    root: Path
    stubs: Stubs
    alone: bool

    def has(self, module: str) -> bool:
        """Whether the release has this module, given by its full name."""
        return self._path(module).with_suffix(".py").is_file()

    def mentions(self, word: str, *modules: str) -> bool:
        """Whether the source of any of these modules has this word: a test for a capability."""
        sources = (self._path(each).with_suffix(".py") for each in filter(self.has, modules))
        return any(word in source.read_text("utf-8") for source in sources)

    def function(self, name: str, *homes: str) -> Any:
        """The function `name`, from the first of the modules `homes` that this release has."""
        home = next(filter(self.has, homes), None)
        try:
            if home is None:
                raise ModuleNotFoundError(f"there is no module {' or '.join(homes)}")
            return getattr(self._import(home), name)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"cannot load {name} from {self.engine} {self.version}"
                f" ({type(error).__name__}: {error}). {_advice(self.engine)}"
            ) from error

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As a finder: each folder of the release is an empty package."""
        if name.partition(".")[0] != self.root.name or not self._path(name).is_dir():
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(self._path(name))]
        return spec

    def _path(self, module: str) -> Path:
        return self.root.parent.joinpath(*module.split("."))

    def _import(self, module: str) -> ModuleType:
        if not self.alone:
            try:
                return importlib.import_module(module)
            except (ImportError, OSError):  # a dependency or a compiled library is missing
                self.alone = True
        if self not in sys.meta_path:
            self._isolate()
        return importlib.import_module(module)

    def _isolate(self) -> None:
        for name in [each for each in sys.modules if each.partition(".")[0] == self.root.name]:
            del sys.modules[name]
        sys.meta_path.insert(0, self)
        for name, contents in self.stubs.items():
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(contents)


def _advice(engine: str) -> str:
    tested = TESTED[engine]
    return f"Name a tested version ({', '.join(tested)}), as in --target {engine}@{tested[-1]}"


def _folder(engine: str, version: str) -> Path:
    return cache_folder() / "releases" / f"{engine}-{version}"


def _installed_version(engine: str, root: Path) -> str:
    """From the metadata beside the package or, for an editable checkout, on the path."""
    beside = importlib.metadata.distributions(name=engine, path=[str(root.parent)])
    found = [*beside, *importlib.metadata.distributions(name=engine)]
    return found[0].version if found else "unknown"


def _fetch(engine: str, version: str) -> None:
    """Keep the wheel's Python files. One process downloads, and the folder appears whole."""
    folder = _folder(engine, version)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{engine}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.is_dir():
            return
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as name:
            work = Path(name)
            with zipfile.ZipFile(_download(engine, version, work)) as wheel:
                sources = [each for each in wheel.namelist() if each.endswith(".py")]
                wheel.extractall(work / "sources", sources)
            (work / "sources").rename(folder)


def _download(engine: str, version: str, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", f"{engine}=={version}", f"--dest={folder}"]
    # Wheels only: pip would run the build script of a source distribution.
    command += ["--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--no-input"]
    command += ["--no-cache-dir", "--disable-pip-version-check", "--quiet"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
        raise UsageError(f"pip could not download {engine} {version} ({reason}). {_advice(engine)}")
    return next(folder.glob("*.whl"))
