"""`oracle gate` and `oracle workflow`."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.report import Folders
from oracle.cli.terminal import say
from oracle.core.results import Exit
from oracle.declare import UsageError
from oracle.engine import targets
from oracle.engine.known import Known
from oracle.report import runs
from oracle.report.gate import installation
from oracle.report.gate.evidence import State, judge
from oracle.report.gate.matrix import Row, read_matrix
from oracle.report.gate.places import Place
from oracle.report.gate.summary import MARK, Gate
from oracle.report.gate.workflow import workflow as workflow_text
from oracle.report.writing import Output

MatrixFile = Annotated[Path, typer.Option(metavar="FILE", help="What must have passed.")]
_MATRIX = Path("ci/matrix.toml")


def gate(
    folders: Folders,
    matrix: MatrixFile = _MATRIX,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write Markdown for a pull request.")
    ] = None,
    cpu_rows: Annotated[
        bool, typer.Option("--cpu-rows", help="Demand no row that needs a GPU or a TPU.")
    ] = False,
) -> None:
    """Exit 0 only if each required row of the matrix has passing evidence."""
    rows = read_matrix(matrix, targets.built_in()).row
    if not any(row.required for row in rows):
        raise UsageError(f"no row of {matrix} is required, so it would let anything pass")
    if cpu_rows and all(row.accelerated for row in rows if row.required):
        raise UsageError(
            f"every required row of {matrix} needs an accelerator, so --cpu-rows leaves none"
        )
    known = [_root(row.known, matrix) / row.known for row in rows if row.known]
    write = _summary_writer(summary, [matrix, *known, *folders]) if summary else None
    found = runs.find(folders)
    states = [_state(row, matrix, [*found.runs, *found.aborted]) for row in rows]
    for state in states:
        state.demanded &= not (cpu_rows and state.row.accelerated)
    outcome = Gate(states, found.unreadable)
    say(outcome.text())
    if write:
        write(outcome.markdown())
    raise typer.Exit(Exit.PASSED if outcome.passed else Exit.FINDING)


def workflow(
    matrix: MatrixFile = _MATRIX,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where it goes; by default it is printed.")
    ] = None,
) -> None:
    """Write a GitHub Actions workflow that checks each row of the matrix, and then gates."""
    path = Path(os.path.relpath(matrix)).as_posix()
    text = workflow_text(read_matrix(matrix, targets.built_in()), path)
    if installation.VARIABLE in text:
        typer.echo(installation.UNREACHABLE, err=True)
    if out:
        Output(out, r"\A(\xef\xbb\xbf)?# Written by `oracle workflow`", [matrix]).write(text)
    else:
        typer.echo(text.encode(), nl=False)


def _summary_writer(path: Path, inputs: list[Path]) -> Callable[[str], None]:
    """GitHub's summary of a step may hold what other commands wrote, so it is added to."""
    shared = os.environ.get("GITHUB_STEP_SUMMARY")
    if shared and os.path.realpath(shared) == os.path.realpath(path) and path.is_file():
        Output(path, "", inputs)
        return functools.partial(_append, path)
    return Output(path, rf"\A{MARK}\r?\n\r?\n\*\*The gate ", inputs).write


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("\n" * bool(file.tell()) + text)
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror})") from None


def _state(row: Row, matrix: Path, found: list[runs.Run]) -> State:
    root = _root(row.target, matrix)
    with contextlib.chdir(root):
        places = [Place(each, root) for each in targets.resolve(row.target)]
    known = Known(_root(row.known, matrix) / row.known) if row.known else None
    return judge(row, places, found, known.reason if known else None)


def _root(path: str, matrix: Path) -> Path:
    """A path starts at the working folder, or else at the matrix or above it."""
    roots = (Path.cwd(), *matrix.resolve().parents)
    return next((root for root in roots if os.access(root / path, os.F_OK)), roots[0])
