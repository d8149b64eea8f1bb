"""All of a script but its calls: what it says of itself, and how it gets the kernel."""

from __future__ import annotations

import os
import re
import sys
import textwrap
from pathlib import Path

from oracle.core.op import Op
from oracle.engine.targets import Target
from oracle.engine.worker.script.linker import link
from oracle.engine.worker.script.literals import packed
from oracle.engine.worker.script.tensors import Dialect

_FILES = {"torch": ["with_torch"], "numpy": ["with_numpy"], "jax": ["with_numpy", "with_jax"]}
_PALLAS = "jax.experimental.pallas"
_USAGE = """\
# Found by kernel-oracle. Usage: python SCRIPT [FILE_OR_MODULE [KERNEL]]
# It exits with 1 while the kernel fails, with 0 once it passes, and with 2 if it cannot tell."""
# Python ends with 1 on any error, such as a missing package, and here 1 is for a failing kernel.
_GUARD = "sys.excepthook = lambda *error: (traceback.print_exception(*error), sys.exit(2))"
_REPAIR = 'importlib.import_module("oracle.runtimes.interpreters").prepare(True, lambda: None)'
_WAITED = "finished(returned() if callable(returned) else returned)"


class Setting:
    """`checked` is for a failure that only the oracle's interpreters and compiler see."""

    def __init__(
        self, op: Op, target: Target, name: str, headline: str, checked: bool, tuned: list[str]
    ) -> None:
        self._pinned = [f"pin_autotuners({tuned!r})"] if tuned else []
        self.op, self._target, self._name, self._checked = op, target, name, checked
        self.supervised = False  # whether it makes its calls in a child process
        self.built_in = (target.module or "").startswith("oracle.targets.")
        self.notes = [f"{name} ({op.name}): {headline}"]
        framework, on_cpu = op.options.framework, op.device == "cpu"
        self.interpreted = on_cpu and framework == "torch" and _has_interpreted_triton()
        self._either = self.interpreted and not checked and not op.options.device
        fixed = framework != "torch" or (on_cpu and not self._either)
        self.dialect = Dialect(framework == "torch", "" if fixed else ", device=DEVICE")
        self.device = "xla" if (op.device, framework) == ("tpu", "torch") else op.device

    def script(self, body: str, repaired: bool = True, adapter: str | None = None) -> str:
        """`adapter` defines a built-in target's kernel, which is then not loaded."""
        opening = [*["supervise()"] * self.supervised, *self._prepared(repaired), *self._pinned]
        ending = 'print("PASS", flush=True)\nos._exit(100)' if self.supervised else 'print("PASS")'
        loading = self._carried(adapter) if adapter else self._loaded()
        program = "\n".join([*opening, *loading, body, ending, ""])
        sources = self._linked(program)
        imports = [each for each in sources if each.startswith(("import ", "from "))]
        imports.sort(key=lambda line: (line[0] == "f", line))
        standard = [x for x in imports if re.split(r"[ .]", x)[1] in sys.stdlib_module_names]
        parts = [
            [*map(_comment, self.notes), _USAGE, *standard],
            [_GUARD, *(each for each in imports if each not in standard)],
            *([each] for each in sources if each not in imports),
            [program],
        ]
        return "\n\n".join(map("\n".join, parts))

    def calls_alone(self, body: str, adapter: str | None = None) -> str:
        """The script for a process that has loaded the kernel, and passes it as `adapter`."""
        program = f"DEVICE = {self.device!r}\n{adapter or ''}\nkernel = adapter\n{body}"
        return "\n".join([*self._linked(program), program])

    def _linked(self, program: str) -> list[str]:
        framework = self.op.options.framework
        rewritten = {"as_array(": "torch.as_tensor(" if framework == "torch" else "np.asarray("}
        if framework != "jax":
            rewritten["sent(arguments)"] = "arguments"
        if framework != "jax" and self.device == "cpu":
            rewritten[_WAITED] = _WAITED.removeprefix("finished(")[:-1]
        files = ["loading", "calling", "on_gpu", "tuners", *_FILES[framework]]
        return link(program, files, rewritten)

    def _prepared(self, repaired: bool) -> list[str]:
        """Where the kernel runs."""
        framework, lines = self.op.options.framework, [f"DEVICE = {self.device!r}"]
        interpret = _REPAIR if repaired else 'os.environ["TRITON_INTERPRET"] = "1"'
        why = (
            "kernel-oracle's repairs to Triton's interpreter"
            if repaired
            else "Triton's interpreter"
        )
        if self._either:
            choice = 'DEVICE = "cuda" if torch.cuda.device_count() else "cpu"'
            return [choice, f'if DEVICE == "cpu":  # it was found with {why}', f"    {interpret}"]
        if self.interpreted or self._checked:
            return [*lines, *["# This needs kernel-oracle."] * repaired, interpret]
        if self.device == "cpu" and framework == "jax":
            lines.append('jax.config.update("jax_platforms", "cpu")')
            if _PALLAS in sys.modules:
                lines.append(f"interpret_pallas(for_tpu={f'{_PALLAS}.tpu' in sys.modules})")
        return lines

    def _loaded(self) -> list[str]:
        target, name, function = self._target, self._name, self.op.kernel.function
        place, folder = target.file or target.module or target.label, str(Path.cwd())
        if target.pickled and not _is_top_level(target, function):
            import cloudpickle

            text = packed(cloudpickle.dumps(function))
            return [
                "# The kernel is not at the top of a file. This needs cloudpickle and this Python.",
                f"sys.path.append({folder!r})",
                f"pickled = zlib.decompress(base64.b64decode({text}))",
                f"kernel = load('', {name!r}, '') if sys.argv[1:] else pickle.loads(pickled)",
            ]
        place = str(Path(target.label).resolve()) if target.pickled else place
        load = "load_member" if "." in name or _is_unusual(place) else "load"
        place, folder = _in_its_package(place) or (place, folder)
        words = f"{place!r}, {name!r}, {folder!r}"
        return [
            *["# The adapter is a part of kernel-oracle, so this needs it."] * self.built_in,
            *self._release(),
            f"kernel = {load}({words})" if len(words) < 78 else f"kernel = {load}(\n    {words}\n)",
        ]

    def _carried(self, adapter: str) -> list[str]:
        loading = [*self._release(), f"importlib.import_module({self._target.module!r})"]
        return [
            'if importlib.util.find_spec("oracle"):  # without it, the installed engine is tried',
            *(f"    {line}" for line in loading),
            adapter,
            f"name = sys.argv[2] if sys.argv[2:] else {self._name!r}",
            "kernel = runpy.run_path(sys.argv[1])[name] if sys.argv[1:] else adapter",
        ]

    def _release(self) -> list[str]:
        wanted = f"{self._target.label.partition('@')[0]!r}, {self._target.release!r}"
        request = f'importlib.import_module("oracle.runtimes.releases").request({wanted})'
        return [request] if self._target.release else []


def _has_interpreted_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1" and "triton.runtime.interpreter" in sys.modules


def _is_unusual(place: str) -> bool:
    """Whether it is a file that starts a check, or that needs more than the short loader gives."""
    if not Path(place).is_file():
        return False
    signs = re.search(rb"\bcheck\(|oracle\.declare|torch\.compile", Path(place).read_bytes())
    return bool(signs) or not place.endswith(".py")


def _in_its_package(place: str) -> tuple[str, str] | None:
    """The module that a file of a package is, and the folder to import it from."""
    root, parts = Path(place).parent, [Path(place).stem]
    while place.endswith(".py") and (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return (".".join(parts).removesuffix(".__init__"), str(root)) if parts[1:] else None


def _is_top_level(target: Target, function: object) -> bool:
    """Whether importing the target's file defines the function, as in a script with no guard."""
    path, name = Path(target.label), getattr(function, "__qualname__", "")
    pattern = rf"^def {re.escape(name)}\(".encode()
    return (
        name == target.name and path.is_file() and bool(re.search(pattern, path.read_bytes(), re.M))
    )


def _comment(text: str) -> str:
    """Text that stays text: nothing in it can end the comment, or name the file's encoding."""
    plain = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    plain = re.sub(r"coding(?=[:=])", "coding ", plain)
    return textwrap.fill(plain, 100, initial_indent="# ", subsequent_indent="# ")
