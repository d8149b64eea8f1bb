"""`oracle trace`."""

from pathlib import Path
from typing import Annotated

import typer

from oracle.declare import UsageError
from oracle.report.text import printable


def trace(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="The data set to write to.")],
    templates: Annotated[
        list[str] | None, typer.Argument(metavar="[TEMPLATE]...", help="By default all of them.")
    ] = None,
    release: Annotated[
        str | None, typer.Option(metavar="VERSION", help="By default the installed FlashInfer.")
    ] = None,
    references: Annotated[
        bool, typer.Option("--references", help="Also write each reference as a solution.")
    ] = False,
) -> None:
    """Write FlashInfer's own Trace definitions, and say why the others cannot be checked."""
    from oracle.trace import wheel

    written = total = 0
    try:
        for each in wheel.write(folder, release, templates or ()):
            words = f"{each.path}, op: {each.op}" if each.path else f"refused: {each.refusal}"
            print(printable(f"{each.template}: {words}"), flush=True)
            if each.path and references:
                wheel.write_reference(each.path, folder)
            written, total = written + bool(each.path), total + 1
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error}") from None
    print(f"{written} of {total} definitions were written.")
    if templates and written < total:
        raise UsageError("a template that was named is refused")
