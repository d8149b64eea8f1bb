"""The search follows what a kernel shows of itself, and stays repeatable."""

import sys
from pathlib import Path

from oracle.core.results import MATCHES
from oracle.report.text import verdict_text
from oracle.runtimes import paths

KERNELS = Path(__file__).with_name("steered_kernels.py")


def line_of(file, comment):
    lines = Path(file).read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}"))
    return f"engine/{Path(file).name}:{number}"


def test_a_rare_branch_gets_more_cases_whatever_the_workers_and_an_untaken_one_is_named(search):
    one, two = (search(str(KERNELS), jobs=jobs).kernels[0] for jobs in (1, 2))
    assert one.verdict == "pass" and one.constants == [2000, 333]
    assert one.rare_paths == two.rare_paths == [line_of(KERNELS, "rare")]
    assert f"Branches not seen taken: {line_of(KERNELS, 'never')}\n" in verdict_text(one) + "\n"


def test_a_failure_that_steering_meets_on_its_way_is_a_finding(search, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import oracle, torch\nfrom tests.engine.steered_kernels import SMALL, doubled\n"
        "earlier = []\n"
        "@oracle.kernel(doubled, **SMALL)\ndef mine(x):\n"
        "    if len(x) == 333:\n"
        "        earlier.append(x.clone())\n"
        "        return 2 * x + any(torch.equal(x, each) for each in earlier[:-1])\n"
        "    return 2 * x\n"
    )
    (kernel,) = search(tmp_path / "mine.py", law=MATCHES, fail_fast=True, jobs=1).kernels
    assert [each.cause for each in kernel.findings] == ["previous-call"]


def test_a_debugger_keeps_its_tracer():
    def debugger(*_):
        return None

    tracer, before = paths.Tracer(()), sys.gettrace()
    sys.settrace(debugger)
    try:
        with tracer.trial():
            tracer.calling(True)
            assert sys.gettrace() is debugger
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
