"""The search follows what a kernel shows of itself, and stays repeatable."""

import sys
from pathlib import Path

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
