"""A skip is no pass. The run says what did not run, and CI fails on a skip that is not listed."""

import collections
import os
import re

import pytest

IN_CI = bool(os.environ.get("ORACLE_NEEDS_TOOLS"))
NO_LIBTPU = "the TPU compile tests need libtpu; `make test-tpu` installs it and runs them"
NO_NVRTC = "the CUDA compile tests need NVRTC; `make test-cuda` installs it and runs them"
# The reasons for which CI may skip a test.
EXPECTED = [
    r"no GPU|needs a (GPU|CUDA device)",
    # What only a machine without an accelerator can show.
    r"needs a machine without a GPU|for a machine without a card|JAX has an accelerator",
    r"a GPU would run it|the kernel can run here|Triton is interpreted only without a GPU",
    # Optional compilers, and environments of their own.
    re.escape(NO_LIBTPU),
    re.escape(NO_NVRTC),
    r"needs IPEX_PYTHON|torch_xla is here",
    r"takes minutes; set ORACLE_SLOW=1",
]


def reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def judged(report):
    unlisted = report.skipped and not hasattr(report, "wasxfail")
    if IN_CI and unlisted and not re.fullmatch("|".join(EXPECTED), reason(report)):
        report.outcome = "failed"
        report.longrepr = f"CI may not skip this (see tests/skips.py): {reason(report)}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return judged((yield))


def pytest_terminal_summary(terminalreporter):
    skipped = collections.Counter(map(reason, terminalreporter.stats.get("skipped", [])))
    for why, count in sorted(skipped.items()):
        terminalreporter.write_line(f"NOT RUN ({count}): {why}", yellow=True)
