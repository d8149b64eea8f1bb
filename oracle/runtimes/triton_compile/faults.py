"""An error of Triton's compiler as a finding: its own words, and the user's line."""

import linecache
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError
from triton.runtime import JITFunction
from triton.runtime.errors import OutOfResources

from oracle.runtimes.faults import Fault
from oracle.runtimes.triton_compile.stages import CHIP

_PRINTED = re.compile(  # by MLIR, with a place in the source, or by LLVM or ptxas
    r"^(?:(.+?):(\d+):\d+: error|error|LLVM ERROR|ptxas .*?(?:error|fatal)) *: *(.+)", re.MULTILINE
)
_WRAPPED = re.compile(r"""\w+\((['"])(.*)\1\)""", re.DOTALL)  # as in ValueError('words')


def explained(error: Exception, kernel: JITFunction) -> Exception:
    """The same error, with its finding in the attribute `fault`."""
    place = kernel.fn.__code__.co_filename, _first_line(kernel)
    if isinstance(error, OutOfResources):
        unit = "bytes of shared memory" if error.name == "shared memory" else error.name
        symptom = "triton-out-of-resources"
        facts = (
            f"{kernel.__name__} ({Path(place[0]).name}:{place[1]}) needs {error.required:,} {unit},"
            f" and {CHIP} has {error.limit:,}."
        )
    else:
        words, (file, line) = _complaint(error, place)
        symptom = "triton-compile"
        facts = (
            f"Triton cannot compile {Path(file).name}:{line},"
            f" `{linecache.getline(file, line).strip()}`, for {CHIP}: {words[:400]}"
        )
    vars(error)["fault"] = Fault("exception", symptom, facts)
    return error


def _first_line(kernel: JITFunction) -> int:
    """That of `def`, below the decorators."""
    lines = enumerate(kernel.raw_src, kernel.starting_line_number)
    return next(number for number, text in lines if text.lstrip().startswith("def "))


def _complaint(error: Exception, place: tuple[str, int]) -> tuple[str, tuple[str, int]]:
    """The words of the innermost error, and the innermost line outside Triton's own library."""
    words = ""
    for each in _causes(error):
        if isinstance(each, CompilationError):
            words, place = each.error_message or words, _place(each) or place
        elif printed := _PRINTED.search("\n".join([str(each), *getattr(each, "__notes__", ())])):
            file, line, words = printed.groups()
            place = (file, int(line)) if file else place
        else:
            words = str(each) or words
    wrapped = _WRAPPED.fullmatch(words)
    words = wrapped[2].replace("\\n", " ").replace("\\'", "'") if wrapped else words
    return " ".join(words.split()) or type(error).__name__, place


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _place(error: CompilationError) -> tuple[str, int] | None:
    """The error counts lines from its function's first, which only the code generator knows."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        generator = frame.f_locals.get("self")
        if isinstance(generator, CodeGenerator) and generator.jit_fn.src == error.src:
            if generator.jit_fn.__module__.startswith("triton."):
                return None
            return generator.file_name, generator.begin_line + getattr(error.node, "lineno", 1)
    return None
