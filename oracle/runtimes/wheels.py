"""Put wheels into a folder with pip. One process works at a time, and a folder appears whole."""

import contextlib
import fcntl
import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

__all__ = ["NoPip", "PipError", "add_file", "install", "unpack", "versions"]

# Wheels only: pip would run the build script of a source distribution.
_FLAGS = ("--only-binary=:all:", "--no-cache-dir", "--no-input", "--disable-pip-version-check")


class PipError(Exception):
    """pip failed. The message is its last line."""


class NoPip(Exception):
    """Neither the environment nor its Python has pip."""


def unpack(requirement: str, keep: Callable[[str], bool], folder: Path) -> None:
    """Keep some of a wheel's files."""
    with _workplace(folder) as work:
        if not folder.is_dir():
            with _download(requirement, work) as wheel:
                wheel.extractall(work / "files", [each for each in wheel.namelist() if keep(each)])
            (work / "files").rename(folder)


def add_file(requirement: str, name: str, folder: Path) -> None:
    """Add one of a wheel's files to what `unpack` kept. KeyError if the wheel has no such file."""
    with _workplace(folder) as work:
        if not (folder / name).is_file():
            with _download(requirement, work) as wheel:
                extracted = Path(wheel.extract(name, work / "files"))
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            extracted.rename(folder / name)


def install(requirements: Sequence[str], folder: Path) -> None:
    """Install whole wheels, without their dependencies."""
    with _workplace(folder) as work:
        if not folder.is_dir():
            _pip(
                "install", "--no-deps", *requirements, f"--target={work / 'files'}", "--no-compile"
            )
            (work / "files").rename(folder)


def versions(distribution: str) -> list[str]:
    """The final releases that have a wheel for this machine, newest first."""
    listing = _pip("index", "versions", distribution, "--ignore-requires-python")
    return listing.partition("Available versions: ")[2].partition("\n")[0].split(", ")


@contextlib.contextmanager
def _workplace(folder: Path) -> Iterator[Path]:
    """An empty folder beside `folder`, while no other process works on the same engine."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / f"{folder.name.rpartition('-')[0]}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as name:
            yield Path(name)


def _download(requirement: str, folder: Path) -> zipfile.ZipFile:
    _pip("download", "--no-deps", requirement, f"--dest={folder}", "--ignore-requires-python")
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def _pip_program() -> list[str]:
    """The environment's pip. `uv venv` makes none, but Python keeps a wheel of it that can run."""
    if importlib.util.find_spec("pip"):
        return ["-m", "pip"]
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for wheel in Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled).glob("pip-*.whl"):
        return [str(wheel / "pip")]
    raise NoPip


def _pip(*arguments: str) -> str:
    command = [sys.executable, *_pip_program(), *arguments, *_FLAGS]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise PipError(result.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: "))
    return result.stdout
