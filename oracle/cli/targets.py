"""`oracle targets`."""

from oracle.core.results import COMPILES
from oracle.engine.run import session
from oracle.engine.settings import Settings
from oracle.engine.survey import Candidate, preview
from oracle.engine.targets import built_in
from oracle.report.text import printable


def targets() -> None:
    """List the built-in targets: how each runs here, and what would enable the rest."""
    with session(Settings()) as (report, survey):
        for name in built_in():
            candidates = survey.candidates([name])
            version = candidates[0].report.version
            print(name, *([version] if version else []))
            for candidate in candidates:
                kernel = candidate.report
                what = f"{kernel.name:<25} {kernel.op:<19}" if kernel.op else "not available:"
                print(printable(f"  {what} {_how(candidate)}"))
    if report.errors:
        raise RuntimeError(report.errors[0])
    if report.interrupted:
        raise KeyboardInterrupt


def _how(candidate: Candidate) -> str:
    if not candidate.subject:
        return str(candidate.report.reason)
    interpreted, laws = preview(candidate.subject)
    mode = "interpreted" if interpreted else "compiled only" if laws == [COMPILES] else "hardware"
    better = "" if mode == "hardware" else ". An accelerator would run it on hardware"
    return f"{mode}: {candidate.report.device}{better}"
