# mypy: ignore-errors
"""Loads the kernel, and turns the outcome into an exit status."""

import contextlib
import faulthandler
import importlib
import os
import pickle
import re
import sys
import traceback
import types
from pathlib import Path

from .data import Failure


class Loaded(BaseException):
    """The kernel's file has come to its own call of `oracle.check`."""


def stand_in_for_oracle():
    def stop(*args, **kwargs):
        raise Loaded

    try:
        from oracle import Unsupported  # noqa: F401
    except ImportError:
        oracle = sys.modules["oracle"] = sys.modules["oracle.declare"] = types.ModuleType("oracle")
        oracle.kernel = lambda op, **options: lambda function: function
        oracle.Unsupported = type("Unsupported", (Exception,), {})
        oracle.UsageError = type("UsageError", (ValueError,), {})
    sys.modules["oracle"].check = stop


def load(place, name, folder):
    """The kernel from a file or a module: the one on the command line, if there is one."""
    place = sys.argv[1] if sys.argv[1:] else place
    name = sys.argv[2] if sys.argv[2:] else name
    sys.path.append(folder)
    if isinstance(place, bytes):
        return pickle.loads(place)
    if not Path(place).is_file() and not place.endswith(".py"):
        return member(importlib.import_module(place), name)
    path = Path(place).resolve()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = [str(root)]
    sys.path.append(str(path.parent))
    if len(parts) > 1:
        return member(importlib.import_module(".".join(parts).removesuffix(".__init__")), name)
    alias = "_target" if path.stem in sys.modules else path.stem
    module = sys.modules[alias] = types.ModuleType(alias)
    module.__file__ = str(path)
    with contextlib.suppress(Loaded):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return member(module, name)


def member(holder, name):
    """What a name such as `norm`, `Backend.norm` or `VARIANTS.0` stands for."""
    for part in name.split("."):
        if isinstance(holder, dict):
            by_place = {f"item{index}": each for index, each in enumerate(holder.values())}
            by_key = {re.sub(r"\W+", "_", str(key)).strip("_"): holder[key] for key in holder}
            holder = (by_place | by_key)[part]
        else:
            holder = holder[int(part)] if part.isdigit() else getattr(holder, part)
    return holder


def request_release(engine, version):
    importlib.import_module("oracle.runtimes.releases").request(engine, version)


def interpreters():
    return importlib.import_module("oracle.runtimes.interpreters")


def under_checks(test):
    def checked_test(caller):
        with interpreters().watch({}):
            test(caller)

    return checked_test


def verdict(prepare, test):
    """0 if the kernel passes, 1 if it fails, and 2 if this script cannot tell."""
    faulthandler.enable()
    try:
        stand_in_for_oracle()
        kernel = prepare()
    except (Exception, SystemExit) as error:
        print(f"NOT RUN: {error!r}. See the notes at the top of this script.")
        return 2
    try:
        test(kernel)
    except Failure as failure:
        print(f"FAIL: {failure}")
    except sys.modules["oracle"].Unsupported as refusal:
        print(f"NOT RUN: the kernel refuses this input: {refusal}")
        return 2
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        print(f"FAIL: the kernel raised {error!r}")
    else:
        print("PASS")
        return 0
    return 1


def supervised(prepare, test, seconds):
    """The verdict of a child process, which may crash or hang."""

    def timed(kernel):
        fire = kernel.fire

        def fire_in_time():
            faulthandler.dump_traceback_later(seconds, exit=True)
            return fire()

        kernel.fire = fire_in_time
        test(kernel)

    if not (child := os.fork()):
        status = verdict(prepare, timed)
        sys.stdout.flush()
        os._exit(100 + status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status in (100, 101, 102):
        return status - 100
    how = f"signal {-status}" if status < 0 else f"status {status}"
    print(f"FAIL: the kernel crashed, or hung for {seconds} s: its process ended with {how}")
    return 1
