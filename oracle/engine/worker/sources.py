"""Notes which files and packages a target is made of, so that a report can go stale with them."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from oracle.core import digests
from oracle.core.packages import SITES, Package, Site
from oracle.engine.targets import Target
from oracle.engine.worker.touched import Touched
from oracle.runtimes.releases import ENGINES, cache_folder

_NATIVE = (".cu", ".cuh", ".h", ".hpp", ".c", ".cc", ".cpp", ".ptx")
_CODE = (".py", *_NATIVE)
_SYSTEM = ("/proc", "/sys", "/dev", "/run", "/etc", "/usr", "/lib", "/lib64", "/bin", "/sbin")
_CACHE = re.compile(r"__pycache__|torchinductor.*|\.(git|triton|nv|.*cache.*)")  # folders
_CACHE_VARIABLE = re.compile(r"(CACHE_(DIR|HOME|PATH)|TORCH_EXTENSIONS_DIR)$")
_IN_SITE = re.compile(rf"(.*/(?:{'|'.join(SITES)}))/(.+)")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
# What kernels run on. A runner with a GPU has other builds of these than the gate has.
_FRAMEWORKS = {"torch", "triton", "jax", "jaxlib", "numpy", "ml_dtypes", "torch_xla", "cuda"}
_CLOCK_SLACK = 0.01  # a file's time comes from a coarser clock


class Sources:
    """What the worker opens, maps or runs from now on, and the C++ files that go with that.

    Those lie beside a file of code that counts, or under a `csrc` beside it. What the run itself
    writes does not count, nor do caches and the files of the system.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._file = Path(target.file) if target.file else None
        self._cwd = Path.cwd()
        self._roots = _project_roots(self._file, self._cwd)
        self._built_in = (target.module or "").startswith("oracle.targets.")
        self._absolute = Path(target.label).expanduser().is_absolute()
        caches = [value for name, value in os.environ.items() if _CACHE_VARIABLE.search(name)]
        folders = (sysconfig.get_path("stdlib"), str(cache_folder()), *caches)
        self._foreign = [Path(each).absolute() for each in folders if each]
        self._imported = {(target.module or "").partition(".")[0]}  # by the project's own files
        self._imported |= {engine.package for engine in ENGINES.values()}
        self._sites: dict[str, Site] = {}
        self._installed: dict[Package, set[str]] = {}  # with the names that each is imported by
        self._settled: set[tuple[str, str]] = set()  # packages whose further files tell no more
        self._seen: set[str] = set()
        self._told: set[str] = set()
        self._started = time.time()
        self._touched = Touched()

    def news(self) -> dict[str, str]:
        """A digest of all that has joined since the last call, the target's own file first."""
        with self._touched.news() as paths:
            first = [] if self._told else self._first()
            found: dict[str, str] = {}
            for path in [*first, *paths]:
                with contextlib.suppress(OSError, ValueError):  # it is gone, or never was a path
                    found.update(self._entries(path))
            found.update(self._packages())
            if not self._told:
                found[digests.MACHINE] = digests.of_machine()
        found = {name: digest for name, digest in found.items() if name not in self._told}
        self._told.update(found)
        return found

    def _first(self) -> list[str]:
        """The target's own file, and what was loaded before it, such as a package of ops."""
        modules = sys.modules.copy()
        own = self._target.file or _file_of(modules.get(self._target.module or ""))
        tops = {
            name: _file_of(module)
            for name, module in modules.items()
            if name.isidentifier() and name[0] != "_" and name not in sys.stdlib_module_names
        }
        loose = {name for name, file in tops.items() if not _IN_SITE.match(file)} - {"oracle"}
        files = [_file_of(each) for name, each in modules.items() if name.split(".")[0] in loose]
        installed = filter(_IN_SITE.match, [*tops.values(), *sorted(self._touched.mapped_before)])
        return [own, *files, *installed]

    def _entries(self, name: str) -> Iterator[tuple[str, str]]:
        if name in self._seen and name not in self._touched.written:
            return
        self._seen.add(name)
        if name != self._target.file and (in_site := _IN_SITE.match(name)):
            yield from self._of_site(*in_site.groups())
        elif name and (path := Path(name)).is_file() and (key := self._key(path)):
            changed = path.stat().st_ctime - self._started
            ours = name in self._touched.written and changed > -_CLOCK_SLACK
            new = 0 < changed < time.time() - self._started and path.suffix not in _CODE
            if path == self._file or not (ours or new):
                outside = key.startswith(digests.OUTSIDE)
                yield key, digests.of_outside(path) if outside else digests.of_file(path)
                yield from () if outside else self._companions(path)
            elif (ours or self._touched.commands) and not _is_temporary(path, self._roots):
                yield digests.WRITTEN + key, ""

    def _key(self, path: Path) -> str | None:
        """Its name among the sources, if it counts."""
        if path.is_relative_to(digests.PACKAGE):
            counts = path == self._file or path.is_relative_to(digests.PACKAGE / "targets")
            name = digests.OURS + path.relative_to(digests.PACKAGE).as_posix()
            return name if counts and path.suffix != ".pyc" else None
        name = str(path) if self._absolute else os.path.relpath(path, self._cwd)
        if path == self._file:
            return name
        root = next((each for each in self._roots if path.is_relative_to(each)), None)
        foreign = [each for each in self._foreign if not (root and root.is_relative_to(each))]
        shared = root or os.path.commonpath([path, self._file or self._cwd])
        folders = path.relative_to(shared).parts[:-1]
        if any(map(path.is_relative_to, foreign)) or any(map(_CACHE.fullmatch, folders)):
            return None
        if any(part.endswith((".egg-info", ".dist-info")) for part in folders):
            return None  # whoever looks a package up reads them all
        environment = Path(sys.prefix)
        if path.is_relative_to(environment) and not (root and root.is_relative_to(environment)):
            return None
        if root:
            return name
        if path.suffix != ".py" and (self._built_in or any(map(path.is_relative_to, _SYSTEM))):
            return None
        if any(part.startswith(".") for part in folders) or self._is_intermediate(path):
            return None
        return name if path.suffix in _CODE and not self._built_in else digests.OUTSIDE + str(path)

    def _is_intermediate(self, path: Path) -> bool:
        """Compilers leave such files in the temporary folder."""
        loose = path.parent == Path(tempfile.gettempdir()) and path.suffix in _NATIVE
        return loose or (_is_temporary(path, self._roots) and path.stat().st_ctime > self._started)

    def _companions(self, path: Path) -> Iterator[tuple[str, str]]:
        """What compilers and other programs read on its behalf, unseen by this process."""
        library = ".so" in path.suffixes
        if not (library or path.suffix in _CODE or str(path) in self._touched.commands):
            return
        near = []
        if path.suffix == ".py":
            names = _imports(path)
            self._imported |= names if not path.is_relative_to(digests.PACKAGE) else set()
            if str(path) in self._touched.commands:
                near += [path.with_name(f"{name}.py") for name in sorted(names)]
                self._touched.commands.update(map(str, near))
        for folder in [path.parent, *(self._roots if library else [])]:
            near += self._native_in(folder, beside=folder == path.parent)
        for each in near:
            yield from self._entries(str(each))

    def _native_in(self, folder: Path, beside: bool = True) -> list[Path]:
        if (mark := f"{folder}/*{beside}") in self._seen:
            return []
        self._seen.add(mark)
        files = {*(folder.glob("*") if beside else ()), *folder.glob("csrc/**/*")}
        return sorted(each for each in files if each.suffix in _NATIVE)

    def _of_site(self, folder: str, file: str) -> Iterator[tuple[str, str]]:
        top = re.split(r"[/.]", file)[0]
        if ".dist-info/" in file or file.endswith(".pyc") or top.startswith("__"):
            return
        if (folder, top) in self._settled or not Path(folder, file).is_file():
            return
        site = self._sites.get(folder) or self._sites.setdefault(folder, Site(Path(folder)))
        if package := site.owner(file):
            if package.name != "kernel-oracle":
                self._installed.setdefault(package, set()).add(top)
                if package.origin:
                    yield from self._original(package, file)
                elif package.name.replace("-", "_") == top:
                    self._settled.add((folder, top))
        elif file.endswith(".py") and top in self._imported - _FRAMEWORKS:
            yield f"{digests.OUTSIDE}{folder}/{file}", digests.of_outside(Path(folder, file))

    def _original(self, package: Package, file: str) -> Iterator[tuple[str, str]]:
        """The project's file that `pip install .` copied must still be like the copy that ran."""
        origin, copy = package.origin, package.info.parent / file
        if origin is None or not any(map(origin.is_relative_to, self._roots)):
            return
        if ".so" in copy.suffixes:
            for each in self._native_in(origin):
                yield from self._entries(str(each))
        homes = (origin / folder / file for folder in ("src", "python", "lib", ""))
        original = next(filter(Path.is_file, homes), None)
        stamped = copy.stem.strip("_") == "version"  # a build may rewrite it
        if original and not stamped and (key := self._key(original)):
            yield key, digests.of_file(copy)
            yield from self._companions(original)

    def _packages(self) -> Iterator[tuple[str, str]]:
        for package, names in self._installed.items():
            tested = bool(package.origin or names & self._imported) and not names & _FRAMEWORKS
            key = (digests.INSTALLED if tested else digests.LIBRARY) + package.name
            if key not in self._told:
                site = package.info.parent
                site = site.relative_to(self._cwd) if site.is_relative_to(self._cwd) else site
                yield key, str(package.stamp(tested, str(site)))


def _project_roots(file: Path | None, cwd: Path) -> list[Path]:
    """The repository that the target is in, its own folder, and the working folder."""
    start = file.parent if file else cwd
    marked = [
        folder
        for folder in (start, *start.parents)
        if any(os.path.lexists(folder / name) for name in (".git", "pyproject.toml", "setup.py"))
    ]
    too_wide = (Path("/"), Path("~").expanduser(), Path(tempfile.gettempdir()))
    return [each for each in dict.fromkeys([start, *marked, cwd]) if each not in too_wide]


def _is_temporary(path: Path, roots: list[Path]) -> bool:
    return path.is_relative_to(tempfile.gettempdir()) and not any(map(path.is_relative_to, roots))


def _imports(path: Path) -> set[str]:
    """The top-level names that a file imports, inside its functions too."""
    statements = _IMPORT.findall(path.read_text("utf-8", "replace"))
    parts = (part for statement in statements for part in "".join(statement).split(","))
    return {name for part in parts for name in re.findall(r"\w+", part)[:1]}


def _file_of(module: object) -> str:
    """A lazy module would load itself if it were asked."""
    with contextlib.suppress(AttributeError):
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    return ""
