"""The path of a kernel's call: the branches that it takes, and the variants that it launches.

Python code is traced, and is never changed. Tracing stops inside compilers, which it would slow.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING

from oracle.runtimes.hooks import after_import

if TYPE_CHECKING:
    from _typeshed import TraceFunction

Line = tuple[str, int]
# These trace the kernel's Python themselves, and would trace a tracer too.
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch.fx", "jax._src")
_MOST_LINES = 300  # that are traced in one call. A launcher has fewer, and a loop repeats itself

_lines: set[Line] = set()
_variants: set[str] = set()


class Tracer:
    """Follows calls through these functions. Only the last call of a trial is kept."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        self._files = {code.co_filename for code in codes}
        self._branching: dict[tuple[str, int, str], bool] = {}
        self._on = False
        self._left = 0

    @contextlib.contextmanager
    def trial(self) -> Iterator[dict[str, bool]]:
        """Gives each branch whose test was reached, and each variant, with whether it was taken."""
        path: dict[str, bool] = {}
        self._on = sys.gettrace() is None  # otherwise a debugger or coverage has it
        _note_launches()
        _forget()
        try:
            yield path
        finally:
            self.calling(False)
            self._on = False
        for file, line in sorted(_lines):
            for body in _branches(file).get(line, ()) if file in self._files else ():
                path[f"{_short(file)}:{body}"] = (file, body) in _lines
        path |= dict.fromkeys(sorted(_variants), True)

    def calling(self, begins: bool) -> None:
        if self._on and begins:
            _forget()
            self._left = _MOST_LINES
            sys.settrace(self._on_call)
        elif sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, *_: object) -> TraceFunction | None:
        code = frame.f_code
        if code.co_filename in self._files:
            start = code.co_filename, code.co_firstlineno, code.co_name  # a code is slow to hash
            if start not in self._branching:
                self._branching[start] = _has_branches(code)
            return self._on_line if self._branching[start] else None
        if _is_compiler(code.co_filename):
            sys.settrace(None)
        return None

    def _on_line(self, frame: FrameType, *_: object) -> TraceFunction:
        _lines.add((frame.f_code.co_filename, frame.f_lineno))
        self._left -= 1
        if not self._left:
            sys.settrace(None)
        return self._on_line


def visit(file: str, line: int) -> None:
    """An interpreted Triton kernel calls this before each `if`, and in each of its branches."""
    _lines.add((file, line))


def _forget() -> None:
    _lines.clear()
    _variants.clear()


@functools.cache
def _is_compiler(file: str) -> bool:
    return any(f"/{name.replace('.', '/')}/" in file for name in _COMPILERS)


def _has_branches(code: CodeType) -> bool:
    return any(line in _branches(code.co_filename) for *_, line in code.co_lines())


@functools.cache
def _branches(file: str) -> dict[int, list[int]]:
    """For the line of each `if`, the first lines of its branches. One that raises is left out."""
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return {}
    return {
        node.test.lineno: [
            body[0].lineno
            for body in (node.body, node.orelse)
            if body
            and body[0].lineno > node.test.lineno
            and not isinstance(body[0], ast.If | ast.Global | ast.Nonlocal)
            and not isinstance(body[-1], ast.Raise)
        ]
        for node in ast.walk(tree)
        if isinstance(node, ast.If)
    }


@functools.cache
def _short(file: str) -> str:
    return "/".join(Path(file).parts[-2:])


@functools.cache
def _note_launches() -> None:
    after_import("triton.runtime.jit", _adopt)


def _adopt(jit: ModuleType) -> None:
    """Every `kernel[grid](...)` passes here: compiled, interpreted or autotuned."""
    stock = jit.KernelInterface.__getitem__

    def launcher(kernel: object, grid: object) -> Callable[..., object]:
        launch, tracer = stock(kernel, grid), sys.gettrace()
        if not isinstance(getattr(tracer, "__self__", None), Tracer):
            return launch

        def untraced(*args: object, **kwargs: object) -> object:
            before = sys.gettrace()
            sys.settrace(None)
            try:
                _variants.update(_constexprs(kernel, args, kwargs))
                return launch(*args, **kwargs)
            finally:
                sys.settrace(before)

        return untraced

    jit.KernelInterface.__getitem__ = launcher


def _constexprs(
    kernel: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[str]:
    while not hasattr(kernel, "params") and hasattr(kernel, "fn"):  # an autotuner, or heuristics
        kernel = kernel.fn
    for at, parameter in enumerate(getattr(kernel, "params", ())):
        value = args[at] if at < len(args) else kwargs.get(parameter.name)
        if parameter.is_constexpr and isinstance(value, int | str):
            yield f"{getattr(kernel, '__name__', '')} {parameter.name}={value!r}"
