"""`oracle targets`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from oracle.core.results import COMPILES
from oracle.engine.finder import FoundKernel, preview
from oracle.engine.run import session
from oracle.engine.settings import Settings
from oracle.engine.targets import built_in, recorded
from oracle.report.text import printable

Names = Annotated[list[str] | None, typer.Argument(metavar="[T]...", help="Only these targets.")]


def targets(names: Names = None) -> None:
    """List the built-in targets: how each runs here, and what would enable the rest."""
    settings = Settings()
    with ThreadPoolExecutor(settings.workers) as threads, session(settings) as (report, finder):
        for name in names or built_in():
            candidates = finder.candidates([name if names else recorded(name)])
            version = candidates[0].report.version
            print(printable(f"{name} {version}" if version else name))
            for candidate, how in zip(candidates, threads.map(_how, candidates), strict=True):
                kernel = candidate.report
                what = f"{kernel.name:<25} {kernel.op:<19}" if kernel.op else "not available:"
                print(printable(f"  {what} {how}"))
    if report.errors:
        raise RuntimeError(report.errors[0])
    if report.interrupted:
        raise KeyboardInterrupt


def _how(candidate: FoundKernel) -> str:
    if not candidate.spec:
        return str(candidate.report.reason)
    interpreted, laws = preview(candidate.spec)
    mode = "interpreted" if interpreted else "compiled only" if laws == [COMPILES] else "hardware"
    better = "" if mode == "hardware" else ". An accelerator would run it on hardware"
    return f"{mode}: {candidate.report.device}{better}"
