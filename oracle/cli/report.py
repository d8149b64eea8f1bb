"""`oracle report`."""

from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.terminal import say
from oracle.declare import UsageError
from oracle.report import runs
from oracle.report.conformance import conformance as conformance_table
from oracle.report.junit import junit as junit_xml
from oracle.report.page import page
from oracle.report.text import printable

Folders = Annotated[
    list[Path], typer.Argument(metavar="DIR...", help="Folders to search for reports, or files.")
]


def report(
    folders: Folders,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where report.html and junit.xml go.")
    ] = Path("reports/latest"),
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the page here instead.")
    ] = None,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write JUnit XML here instead.")
    ] = None,
    conformance: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a table in Markdown.")
    ] = None,
) -> None:
    """Merge runs and timings into one HTML page, and JUnit XML."""
    found = runs.find(folders, benchmarks=True)
    if not found.reports and not found.benchmarks:
        where = ", ".join(map(str, folders))
        nothing = f"there is no {runs.REPORT} under {where}; `oracle check --out DIR` writes one"
        raise UsageError("\n".join(found.unreadable) or nothing)
    html = html or (out if out.suffix.lower() == ".html" else out / "report.html")
    files = {html: page(found), junit or html.with_name("junit.xml"): junit_xml(found)}
    if conformance:
        files[conformance] = conformance_table(found.whole_runs())
    for path, text in files.items():
        write(path, text)
        say(printable(f"Wrote {path}"))
    if found.unreadable:
        raise UsageError("\n".join(found.unreadable))


def write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}); choose another place") from None
