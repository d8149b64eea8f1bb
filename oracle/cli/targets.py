"""`oracle targets`."""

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
                print(printable(f"  {candidate.report.op or 'not available':<17}{_how(candidate)}"))
    if report.errors:
        raise RuntimeError(report.errors[0])
    if report.interrupted:
        raise KeyboardInterrupt


def _how(candidate: Candidate) -> str:
    if not candidate.subject:
        return str(candidate.report.reason)
    interpreted, _ = preview(candidate.subject)
    if interpreted:
        return f"interpreted: {candidate.report.device}. A GPU would run it on hardware"
    return f"hardware: {candidate.report.device}"
