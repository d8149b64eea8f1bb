"""`oracle gate` and `oracle workflow`."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.report import Folders, write
from oracle.cli.terminal import say
from oracle.core.results import Exit
from oracle.declare import UsageError
from oracle.engine import targets
from oracle.engine.known import Known
from oracle.report import runs
from oracle.report.gate.evidence import State, judge
from oracle.report.gate.matrix import Row, read_matrix
from oracle.report.gate.places import Place
from oracle.report.gate.summary import Gate
from oracle.report.gate.workflow import workflow as workflow_text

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
    if cpu_rows and all(row.accelerated for row in rows):
        raise UsageError(f"every row of {matrix} needs an accelerator, so --cpu-rows leaves none")
    found = runs.find(folders)
    states = [_state(row, matrix, found.runs) for row in rows]
    for state in states:
        state.demanded &= not (cpu_rows and state.row.accelerated)
    outcome = Gate(states, found.unreadable)
    say(outcome.text())
    if summary:
        write(summary, outcome.markdown())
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
    if out:
        write(out, text)
    else:
        typer.echo(text.encode(), nl=False)


def _state(row: Row, matrix: Path, found: list[runs.Run]) -> State:
    root = _root(row.target, matrix)
    with contextlib.chdir(root):
        places = [Place(each, root) for each in targets.resolve(row.target)]
    known = Known(_root(row.known, matrix) / row.known) if row.known else None
    return judge(row, places, found, known.reasons if known else None)


def _root(path: str, matrix: Path) -> Path:
    """A path starts at the working folder, or else at the matrix or above it."""
    roots = (Path.cwd(), *matrix.resolve().parents)
    return next((root for root in roots if os.access(root / path, os.F_OK)), roots[0])
