"""The `oracle` command."""

from __future__ import annotations

import signal
import sys
import traceback
from collections.abc import Callable
from typing import Annotated

import typer

import oracle
from oracle.cli import (
    audit,
    bench,
    bisect,
    capture,
    check,
    gate,
    pages,
    report,
    scenarios,
    targets,
    trace,
)
from oracle.core.results import Exit
from oracle.declare import UsageError
from oracle.report.text import printable
from oracle.tools.bisect.commits import ABORT

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: list[Callable[..., None]] = [
    *(check.check, check.replay, bisect.bisect, targets.targets, bench.bench),
    *(report.report, gate.gate, gate.workflow, capture.capture),
    *(scenarios.serving, scenarios.ranks, audit.audit, pages.pages, trace.trace),
]
for command in _COMMANDS:
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"kernel-oracle {oracle.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Is this kernel right? If not, on what smallest input, and why?"""


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # a CI job is cancelled with either
        signal.signal(stop, signal.default_int_handler)
    try:
        _run()
    except SystemExit as ended:
        if ended.code in (Exit.USAGE, Exit.OUR_ERROR) and bisect.is_step(sys.argv[1:]):
            sys.exit(ABORT)  # git would take either code for a verdict on the commit
        raise


def _run() -> None:
    try:
        app(prog_name="oracle")
    except UsageError as error:
        print(f"oracle: {printable(str(error))}", file=sys.stderr)
        sys.exit(Exit.USAGE)
    except Exception:
        print(f"oracle: an error of our own:\n{traceback.format_exc()}", file=sys.stderr)
        sys.exit(Exit.OUR_ERROR)
