import pytest

from oracle.engine import run
from oracle.engine.finder import KernelFinder
from oracle.engine.fork_server import ForkServer
from oracle.engine.settings import Settings
from oracle.recorder import Recorder


@pytest.fixture(scope="module")
def search():
    """`oracle.check` at quick effort, on a fork server that a module's tests share."""

    def check(target, out=None, **flags):
        settings, recorder = Settings(**{"effort": "quick", "jobs": 2} | flags), Recorder(out)
        report, finder = run.new_report(settings), KernelFinder(fork_server, settings)
        candidates = finder.candidates([target])
        run.each_kernel(
            candidates,
            report,
            recorder,
            lambda each, _: run.search(each, recorder, settings.seconds),
        )
        assert not report.errors
        return report

    with ForkServer() as fork_server:
        yield check
