"""Drives `git bisect run` in a clone, so that the user's checkout stays as it is."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from oracle.core.results import Exit
from oracle.declare import UsageError
from oracle.engine.targets import built_in_name
from oracle.tools.bisect.trying import Named, State

SKIP, ABORT = 125, 128  # exit codes that `git bisect run` knows
_SOURCE_FOLDERS = ("", "python", "src")  # in which a repository may keep its package


def step_code(state: State, old: State) -> int:
    """What `git bisect run` wants: 0 for a commit from before the change, and 1 for one after."""
    return SKIP if state == "skipped" else int(state != old)


def bisect(checkout: Path, first: str, last: str, target: Named, arguments: Sequence[str]) -> Exit:
    """`arguments` are those of `oracle bisect` that each step needs, besides its target."""
    root = Path(_git(checkout.expanduser(), "rev-parse", "--show-toplevel"))
    ends = [_commit(root, each) for each in (first, last)]
    if _git(root, "merge-base", *ends) != ends[0] or ends[0] == ends[1]:
        raise UsageError(f"--first {first} does not come before --last {last}")
    with tempfile.TemporaryDirectory(prefix="oracle-bisect-") as folder:
        clone = Path(folder, root.name)
        _git(root, "clone", "--quiet", "--shared", "--no-checkout", ".", str(clone))
        own = f"--target={_in_clone(target, root, clone).at(None)}"
        step = [sys.executable, "-P", "-m", "oracle", "bisect", own, *arguments, "--step"]
        old, new = (_code_at(clone, commit, [*step, "began"]) for commit in ends)
        if SKIP in (old, new) or old == new:
            print("The case must pass at one end and fail at the other. Move --first or --last.")
            return Exit.NOT_CHECKED
        before, after = ("passing", "failing") if new else ("failing", "passing")
        _git(clone, "bisect", "start", f"--term-old={before}", f"--term-new={after}", *ends[::-1])
        if _run(clone, ["git", "bisect", "run", *step, "began" if new else "ceased"]):
            return Exit.NOT_CHECKED  # git has listed the skipped commits that it could be
        commit = _git(clone, "log", "-1", "--format=%h %s", f"refs/bisect/{after}")
        print(f"\nThe case {'began' if new else 'ceased'} to fail in {commit}")
    return Exit.PASSED


def _commit(root: Path, name: str) -> str:
    try:
        return _git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except UsageError:
        raise UsageError(f"{root} has no commit {name}") from None


def _in_clone(target: Named, root: Path, clone: Path) -> Named:
    """The target as the clone has it. An adapter that git does not track is copied there."""
    if built_in_name(target.place):  # by its module, since the clone has a folder of its name
        return target._replace(place=f"oracle.targets.{target.place.replace('-', '_')}")
    path = Path(target.place).expanduser().resolve()
    if not path.exists():
        return target
    if path.is_relative_to(root):
        own, path = path, clone / path.relative_to(root)
        if own.is_file() and not _git(root, "ls-files", "--", str(own)):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(own, path)
    return target._replace(place=str(path))


def _code_at(clone: Path, commit: str, step: Sequence[str]) -> int:
    _git(clone, "checkout", "--quiet", "--force", "--detach", commit)
    print(_git(clone, "log", "-1", "--format=[%h] %s"), flush=True)
    if (code := _run(clone, step)) not in (0, 1, SKIP):
        raise UsageError("the case could not be replayed; see above")
    return code


def _run(clone: Path, command: Sequence[str]) -> int:
    paths = [*(str(clone / each) for each in _SOURCE_FOLDERS), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.run(command, cwd=clone, env=environment, check=False).returncode


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
    except FileNotFoundError:
        raise UsageError("--checkout needs git, which is not installed") from None
    if done.returncode:
        raise UsageError(f"git {arguments[0]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()
