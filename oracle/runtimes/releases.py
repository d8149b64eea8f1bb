"""Import an engine's kernels: from a named release, or from the engine that is installed."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from oracle.declare import Unsupported, UsageError
from oracle.runtimes import wheels

__all__ = ["ENGINES", "TESTED", "Release", "cache_folder", "load", "request"]

Stubs = Mapping[str, Mapping[str, object]]  # the contents of each stand-in module, by its name


@dataclass(frozen=True)
class Engine:
    """How an engine is packaged."""

    distribution: str
    package: str
    tested: tuple[str, ...]  # oldest first
    whole: bool = False  # its kernel files cannot be loaded alone
    libraries: tuple[str, ...] = ()  # how the names end of other files that are kept
    companions: tuple[str, ...] = ()  # installed beside a whole wheel
    fixed: str = ""  # why no release can be named


_VLLM = ("0.10.2", "0.13.0", "0.14.0", "0.21.0", "0.22.0", "0.25.0", "0.26.0", "0.35.0", "0.36.0")
ENGINES = {
    "vllm": Engine("vllm", "vllm", _VLLM, libraries=("vllm_flash_attn/_vllm_fa3_C.abi3.so",)),
    "sglang": Engine("sglang", "sglang", ("1.0.1",), libraries=(".cuh", ".h", ".hpp")),
    "lmdeploy": Engine("lmdeploy", "lmdeploy", ("0.18.0",)),
    "tpu-inference": Engine("tpu-inference", "tpu_inference", ("0.32.0",)),
    "flashinfer": Engine(
        *("flashinfer-python", "flashinfer", ("0.7.8",)),
        whole=True,
        companions=("apache-tvm-ffi==0.1.16",),
    ),
    "fla": Engine("fla-core", "fla", ("0.6.2",), whole=True, companions=("einops==0.8.1",)),
    "openvino": Engine("openvino", "openvino", ("2026.5.1",), whole=True),
    "jax": Engine(
        *("jax", "jax", ("0.10.2", "0.11.2", "0.12.1")),
        whole=True,
        companions=("jaxlib=={version}", "absl-py", "opt-einsum"),
    ),
    "torch": Engine(
        *("torch", "torch", ("2.11.0", "2.13.0")), whole=True, fixed="the oracle itself runs on it"
    ),
    "ipex": Engine(
        *("intel-extension-for-pytorch", "intel_extension_for_pytorch", ("2.8.0",)),
        whole=True,
        fixed="it is built for one release of torch",
    ),
}
TESTED = {name: engine.tested for name, engine in ENGINES.items()}

_requested: dict[str, str] = {}


def cache_folder() -> Path:
    """Where releases are kept: `ORACLE_CACHE`, or else a folder in the user's cache."""
    user = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ORACLE_CACHE") or f"{user}/kernel-oracle").expanduser().absolute()


def request(engine: str, version: str) -> None:
    """Make this the release that `load` gives, and download it unless it is in the cache.

    An engine that is loaded whole goes first on the path, so a plain import finds it too.
    """
    if engine not in ENGINES:
        named = ", ".join(name for name, each in ENGINES.items() if not each.fixed)
        raise UsageError(f"{engine} has no releases to name. These have: {named}")
    facts, folder = ENGINES[engine], _folder(engine, version)
    if facts.fixed:
        raise UsageError(f"{engine} cannot be named by version: {facts.fixed}. {_advice(engine)}")
    if not re.fullmatch(r"\d[\w.+]*", version):
        raise UsageError(f"{version!r} is not a version. {_advice(engine)}")
    if _requested.get(engine) == version:
        return
    if engine in _requested or (facts.whole and facts.package in sys.modules):
        used = _requested.get(engine, "as installed")
        raise UsageError(f"this process already uses {engine} {used}: start another")
    if not folder.is_dir():
        _fetch(engine, version)
    if facts.whole:
        sys.path.insert(0, str(folder))
    _requested[engine] = version


def load(engine: str, stubs: Stubs | None = None) -> "Release":
    """The release that was requested. Without one, the installed engine: nothing is downloaded."""
    facts = ENGINES[engine]
    if engine in _requested:
        root = _folder(engine, _requested[engine]) / facts.package
        return Release(engine, _requested[engine], root, stubs or {}, alone=not facts.whole)
    spec = importlib.util.find_spec(facts.package)
    if spec is None or not spec.origin:
        raise UsageError(f"{engine} is not installed. {_advice(engine)}, or install it")
    root = Path(spec.origin).parent
    # An engine that finds no accelerator switches its kernels off, so they are loaded alone.
    alone = not facts.whole and os.environ.get("TRITON_INTERPRET") == "1"
    return Release(engine, _installed_version(facts.distribution, root), root, stubs or {}, alone)


@dataclass(eq=False)
class Release:
    """One copy of an engine's package. If `alone`, none of its `__init__` files is run."""

    engine: str
    version: str
    root: Path
    stubs: Stubs
    alone: bool

    def has(self, module: str) -> bool:
        """Whether the release has this module or package, given by its full name."""
        return self._source(module).is_file()

    def mentions(self, word: str, *modules: str) -> bool:
        """Whether the source of any of these modules has this word: a test for a capability."""
        sources = map(self._source, filter(self.has, modules))
        return any(word in source.read_text("utf-8") for source in sources)

    def predates(self, word: str, *modules: str) -> bool:
        """Whether this is an old release that lacks the word. From any other it has moved."""
        released = self.version != "unknown" and "dev" not in self.version
        older = _numbers(self.version) < _numbers(TESTED[self.engine][-1])
        return released and older and not self.mentions(word, *modules)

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
            raise self._moved(name, f"{type(error).__name__}: {error}") from error

    def entry(self, name: str, *homes: str) -> Callable[..., Any]:
        """As `function`, but one that cannot be loaded refuses every call, and says why.

        Its kernel is then reported as not run, and the target's other kernels are still checked.
        """
        try:
            return self.function(name, *homes)
        except _Moved as error:
            reason = str(error)

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise Unsupported(reason)

        return refuse

    def library(self, name: str) -> Path:
        """A compiled file in the package. A named release fetches it, if its cache lacks it."""
        path = self.root / name
        if self.engine in _requested and not path.is_file():
            requirement = f"{ENGINES[self.engine].distribution}=={self.version}"
            with _fetching(self.engine, self.version), contextlib.suppress(KeyError):
                wheels.add_file(requirement, f"{self.root.name}/{name}", self.root.parent)
        if not path.is_file():
            raise self._moved(name, "there is no such file")
        return path

    def _moved(self, name: str, why: str) -> UsageError:
        where = f"{self.engine} {self.version}"
        return _Moved(f"cannot load {name} from {where} ({why}). {_advice(self.engine)}")

    def _source(self, module: str) -> Path:
        path = self._path(module)
        return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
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
                if ENGINES[self.engine].whole:
                    raise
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


class _Moved(UsageError):
    """An entry point is not where the tested releases have it."""


def _advice(engine: str) -> str:
    tested = TESTED[engine]
    if ENGINES[engine].fixed:
        return f"Pass --python with an environment that has a tested version ({', '.join(tested)})"
    return f"Name a tested version ({', '.join(tested)}), as in --target {engine}@{tested[-1]}"


def _folder(engine: str, version: str) -> Path:
    return cache_folder() / "releases" / f"{engine}-{version}"


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)]


def _installed_version(distribution: str, root: Path) -> str:
    """From the metadata beside the package or, for an editable checkout, on the path."""
    beside = importlib.metadata.distributions(name=distribution, path=[str(root.parent)])
    found = [*beside, *importlib.metadata.distributions(name=distribution)]
    return found[0].version if found else "unknown"


def _fetch(engine: str, version: str) -> None:
    facts, folder = ENGINES[engine], _folder(engine, version)
    requirement = f"{facts.distribution}=={version}"
    with _fetching(engine, version):
        if facts.whole:
            companions = [each.format(version=version) for each in facts.companions]
            wheels.install([requirement, *companions], folder)
        else:
            wheels.unpack(requirement, lambda n: n.endswith((".py", *facts.libraries)), folder)


@contextlib.contextmanager
def _fetching(engine: str, version: str) -> Iterator[None]:
    try:
        yield
    except wheels.NoPip:
        raise UsageError(
            f"downloading {engine} {version} needs pip, which this environment lacks."
            f" Add it, as with: uv pip install --python {sys.executable} pip"
        ) from None
    except wheels.PipError as error:
        raise UsageError(
            f"pip could not download {engine} {version} ({error}). {_advice(engine)}"
        ) from None
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"could not unpack {engine} {version} into {cache_folder()} ({error})."
            " Set ORACLE_CACHE to a folder that is writable and has room"
        ) from error
