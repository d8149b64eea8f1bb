import pytest

from oracle.api import Recorder
from oracle.engine import run
from oracle.engine.fork_server import ForkServer
from oracle.engine.settings import Settings
from oracle.engine.survey import Survey


@pytest.fixture(scope="module")
def search():
    """`oracle.check` at quick effort, on a fork server that a module's tests share."""

    def check(target, out=None, **flags):
        settings, recorder = Settings(**{"effort": "quick", "jobs": 2} | flags), Recorder(out)
        report, survey = run.new_report(settings), Survey(fork_server, settings)
        candidates = survey.candidates([target])
        run.each_kernel(
            candidates, report, recorder, lambda each: run.search(each, recorder, settings.seconds)
        )
        assert not report.errors
        return report

    with ForkServer() as fork_server:
        yield check
