"""`oracle report`."""

import itertools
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
from oracle.report.writing import Output

_PAGE_MARK = r'<p class="brand">kernel-oracle</p>'
_JUNIT_MARK = r'<testsuites name="kernel-oracle"'
_TABLE_MARK = r"\A\W*Conformance\s+Written by `oracle report --conformance`"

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
    inputs = [*found.reports, *found.benchmarks]
    files = {
        Output(html, _PAGE_MARK, inputs): page,
        Output(junit or html.with_name("junit.xml"), _JUNIT_MARK, inputs): junit_xml,
    }
    if conformance:
        table = Output(conformance, _TABLE_MARK, inputs)
        files[table] = lambda found: conformance_table(found.whole_runs())
    for one, other in itertools.combinations(files, 2):
        if one.path.resolve() == other.path.resolve() and not one.path.is_char_device():
            raise UsageError(f"{one.path} is named for two outputs; give each a file of its own")
    for file, render in files.items():
        file.write(render(found))
        say(printable(f"Wrote {file.path}"))
    if found.unreadable:
        raise UsageError("\n".join(found.unreadable))
