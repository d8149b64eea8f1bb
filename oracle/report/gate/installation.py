"""Where a workflow's jobs get the oracle from. It is not on PyPI, so its name alone never does."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import urllib.parse
from importlib import metadata
from pathlib import Path

from oracle.core.digests import PACKAGE
from oracle.declare import UsageError
from oracle.report.gate.matrix import Workflow

_BY_NAME = re.compile(r"kernel[-_.]oracle\s*(\[[^\]]*\])?\s*([=<>~!].*)?", re.IGNORECASE)
_ONLY_THE_PROJECT = re.compile(r"""[\w .-]*pip3? install( +-[\w-]+)* +['"]?\./?(\[.*\])?['"]?""")
_NAMES_IT = re.compile(r"oracle", re.IGNORECASE)
VARIABLE = "${{ vars.ORACLE_SOURCE }}"  # of the repository, for a copy that no runner can reach
_HOW = (
    'Under [workflow], set oracle = "git+https://HOST/OWNER/kernel-oracle@COMMIT", or the path of'
    " a wheel or a folder in your repository"
)
UNREACHABLE = (
    "This copy of the oracle did not come from anywhere that a runner can reach, so the workflow"
    f" installs what the repository variable ORACLE_SOURCE names, and fails without it. {_HOW}."
)


def requirement(settings: Workflow, matrix: str) -> str | None:
    """What pip is to install. None if the matrix's own `install` command sees to it."""
    arguments = " ".join(re.findall(r"pip3? install ([^;&|\n]*)", settings.install or ""))
    words = re.findall(r"""[^\s'"]+""", arguments)
    by_name = [x for x in words if _BY_NAME.fullmatch(x)] if "@" not in words else []
    local = {"--no-index", "--index-url", "--find-links", "-i", "-f"}.intersection(words)
    if _BY_NAME.fullmatch((settings.oracle or "").strip()) or (by_name and not local):
        raise UsageError(
            f"{matrix}: the oracle is not on PyPI, so its name may install a stranger's package."
            f" {_HOW}"
        )
    if settings.oracle or _NAMES_IT.search(settings.install or ""):
        return settings.oracle
    found = of_this_copy()
    if not found and (not settings.install or _ONLY_THE_PROJECT.fullmatch(settings.install)):
        return VARIABLE
    return found


def of_this_copy() -> str | None:
    if (PACKAGE.parent / "pyproject.toml").is_file():
        return _of_path(PACKAGE.parent)
    with contextlib.suppress(metadata.PackageNotFoundError):
        return of_direct_url(metadata.distribution("kernel-oracle").read_text("direct_url.json"))
    return None


def of_direct_url(text: str | None) -> str | None:
    """`text` is pip's note of where a package came from."""
    direct = json.loads(text or "{}")
    url = urllib.parse.urlsplit(direct.get("url", ""))
    if url.scheme in ("file", ""):
        return _of_path(Path(urllib.parse.unquote(url.path))) if url.path else None
    folder = f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else ""
    if vcs := direct.get("vcs_info"):
        return f"{vcs['vcs']}+{_public(direct['url'])}@{vcs['commit_id']}{folder}"
    return f"{_public(direct['url'])}{folder}"


def _of_path(path: Path) -> str | None:
    """A path inside the user's repository, or else the commit of a clone."""
    path, here = Path(os.path.realpath(path)), Path.cwd()
    if path == here:
        return "."
    if (path / ".git").exists():
        remote, commit = _git(path, "remote", "get-url", "origin"), _git(path, "rev-parse", "HEAD")
        remote = re.sub(r"^[\w.-]+@([\w.-]+):", r"https://\1/", remote)
        reachable = commit and re.match(r"(https?|ssh|git)://", remote)
        return f"git+{_public(remote)}@{commit}" if reachable else None
    return f"./{path.relative_to(here).as_posix()}" if path.is_relative_to(here) else None


def _public(url: str) -> str:
    """Without a password or a token, since the workflow is committed."""
    return re.sub(r"^(https?://)[^/]*@", r"\1", url)


def _git(folder: Path, *arguments: str) -> str:
    with contextlib.suppress(OSError):
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
        return done.stdout.strip() if done.returncode == 0 else ""
    return ""
