"""A failure as a script that runs without the oracle. docs/scripts.md describes the result."""

from __future__ import annotations

import os
import re
import sys
import textwrap
from pathlib import Path

from oracle.core.op import Op
from oracle.core.results import Trial
from oracle.core.violation import Violation
from oracle.engine.targets import Target
from oracle.engine.worker.runner import out_of_memory
from oracle.engine.worker.script.calls import Calls
from oracle.engine.worker.script.linker import link
from oracle.engine.worker.script.literals import packed

MAX_CHARACTERS = 64 * 2**20
_FILES = {"torch": ["with_torch"], "numpy": ["with_numpy"], "jax": ["with_numpy", "with_jax"]}
_PALLAS = "jax.experimental.pallas"
_PATIENCE = 600  # seconds for a call, unless the finding is a hang that names its own
_COMPILING = 120
_USAGE = '''"""Reproduces a finding of kernel-oracle. Usage: python SCRIPT [FILE_OR_MODULE [KERNEL]]

It exits with 1 while the kernel fails, with 0 once it passes, and with 2 if it cannot tell.
The inputs and the expected values are at the end.
"""'''
# Python ends with 1 on any error, such as a missing package, and here 1 is for a failing kernel.
_GUARD = """import sys

sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))"""


def standalone(
    op: Op, trial: Trial, violation: Violation | None, target: Target, name: str, headline: str
) -> str | None:
    """`violation` is None for a crash or a hang, which cannot be shown again in this process.

    There is no script for a case that is too large to write down.
    """
    if trial.case.get("repeated_past") or "scratch" in trial.case.get("views", ()):
        return None
    try:
        calls = Calls(op, trial, violation)
    except Exception as error:
        if out_of_memory(error):
            return None
        raise
    if sum(map(len, calls.data)) > MAX_CHARACTERS:
        return None
    setting = _Setting(op, target, name, violation)
    if trial.autotune:
        setting.lines.insert(-1, f"pin_autotuners({trial.autotune!r})")
    ending = f"verdict(prepare, {'under_checks(test)' if _is_race(violation) else 'test'})"
    if violation is None:
        waited = re.search(r"did not return within ([\d.]+) s", headline)
        seconds = float(waited[1]) + _COMPILING * (op.device != "cpu") if waited else _PATIENCE
        ending = f"supervised(prepare, test, seconds={seconds:g})"
    program = "\n\n\n".join(
        [
            f"DEVICE = {setting.device}",
            *calls.data,
            _function("prepare()", setting.lines),
            _function("test(caller)", calls.lines),
            f'if __name__ == "__main__":\n    sys.exit({ending})\n',
        ]
    )
    files = ["data", "calling", "running", "triton_on_cpu", "tuners", *_FILES[op.options.framework]]
    imports, definitions = link(program, files)
    notes = "\n#\n".join(map(_comment, [f"{name} ({op.name}): {headline}", *setting.notes]))
    return f"{_USAGE}\n\n{notes}\n\n{_GUARD}\n\n{imports}\n\n\n{definitions}\n\n\n{program}"


class _Setting:
    """Where the script runs the kernel, how it gets it, and what its reader must know of that."""

    def __init__(self, op: Op, target: Target, name: str, violation: Violation | None) -> None:
        self.device = repr(
            "xla" if (op.device, op.options.framework) == ("tpu", "torch") else op.device
        )
        self.lines: list[str] = []
        self.notes = [f"It ran on the device {op.device!r}, with {op.options.framework} arguments."]
        if op.device == "cpu" and op.options.framework == "torch" and _has_interpreted_triton():
            self._triton(op, always=violation is not None and violation.kind == "out of bounds")
        if op.device == "cpu" and op.options.framework == "jax":
            self.lines.append('jax.config.update("jax_platforms", "cpu")')
        if _is_race(violation):
            self.notes.append("It changes no value, so this script needs kernel-oracle to see it.")
            self.lines.append("interpreters().prepare(True, lambda: None)")
        elif op.device == "cpu" and op.options.framework == "jax" and _PALLAS in sys.modules:
            self.notes.append("Pallas calls run in their interpreter.")
            self.lines.append(f"interpret_pallas(for_tpu={f'{_PALLAS}.tpu' in sys.modules})")
        place = self._place(op, target)
        self.lines.append(f"return Caller(load({place}, {name!r}, {str(Path.cwd())!r}))")

    def _triton(self, op: Op, always: bool) -> None:
        """Only an interpreter sees an access that is out of bounds and changes no value."""
        self.notes.append("The kernel ran in Triton's interpreter, with repairs.")
        if always or op.options.device:
            self.lines.append("interpret_triton()")
        else:
            self.notes[-1] += " This script uses a GPU if there is one."
            self.device = '"cuda" if torch.cuda.device_count() else "cpu"'
            self.lines += ['if DEVICE == "cpu":', "    interpret_triton()"]

    def _place(self, op: Op, target: Target) -> str:
        function = op.kernel.function
        if target.pickled:
            import cloudpickle

            if "<" not in getattr(function, "__qualname__", "<") and _is_top_level(
                target, function
            ):
                return repr(str(Path(target.label).resolve()))
            self.notes.append(
                "The kernel was not at the top of a file, so it is pickled here: that needs"
                " cloudpickle and the same Python. Name a file to run another version of it."
            )
            return packed(cloudpickle.dumps(function))
        if (target.module or "").startswith("oracle.targets."):
            self.notes.append(
                f"The adapter of {target.label} is the module {target.module}, so this script needs"
                " kernel-oracle installed. That module shows how the arguments reach the kernel."
            )
        if target.release:
            engine = target.label.partition("@")[0]
            self.notes.append("To try the installed release, remove the call of request_release.")
            self.lines.append(f"request_release({engine!r}, {target.release!r})")
        return repr(target.file or target.module)


def _is_race(violation: Violation | None) -> bool:
    """Whether it is one that Pallas's TPU interpreter found."""
    return violation is not None and violation.kind == "race"


def _has_interpreted_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and "triton.runtime.interpreter" in sys.modules


def _is_top_level(target: Target, function: object) -> bool:
    """Whether importing the target's file defines the function, as in a script with no guard."""
    path, name = Path(target.label), getattr(function, "__name__", "")
    pattern = rf"^def {re.escape(name)}\(".encode()
    return (
        name == target.name and path.is_file() and bool(re.search(pattern, path.read_bytes(), re.M))
    )


def _function(signature: str, lines: list[str]) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(lines), "    ")


def _comment(text: str) -> str:
    """Text that stays text: nothing in it can end the comment."""
    plain = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return textwrap.fill(plain, 100, initial_indent="# ", subsequent_indent="# ")
