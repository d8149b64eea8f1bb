"""`pytest --oracle-target T`: one test for each kernel and law. Without the flag it adds none."""

from __future__ import annotations

import re
from typing import Any

import pytest

from oracle.engine.settings import HELP
from oracle.pytest_plugin.items import FLAGS, SWITCHES, Kernels, LawTest
from oracle.pytest_plugin.session import Collation, HardwareTests

MARKERS = {
    "gpu": "runs a kernel on a GPU",
    "tpu": "runs a kernel on a TPU",
    "interpreted": "runs a kernel in an interpreter, which is no evidence about hardware",
    "compiled": "only compiles a kernel, and checks no value",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oracle", "kernel-oracle")
    group.addoption(
        "--oracle-target", action="append", default=[], metavar="T", help=HELP["target"]
    )
    group.addoption("--oracle-out", default="reports/latest", metavar="DIR", help=HELP["out"])
    for name, kind in FLAGS.items():
        group.addoption(f"--oracle-{name.replace('_', '-')}", type=kind, help=HELP[name])
    for name in SWITCHES:
        group.addoption(f"--oracle-{name.replace('_', '-')}", action="store_true", help=HELP[name])


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    runs_tests = not config.getoption("collectonly") and not config.getoption("setuponly", False)
    if runs_tests and not hasattr(config, "workerinput"):
        if config.getoption("oracle_target"):
            config.pluginmanager.register(Collation(config))
        if asked := re.findall(r"(?<!not )\b[gt]pu\b", config.getoption("markexpr")):
            config.pluginmanager.register(HardwareTests(asked))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Any:
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.getoption("oracle_target"):
        report.result.append(Kernels.from_parent(collector, name="oracle", nodeid="oracle"))
    if isinstance(collector, Kernels) and report.failed:
        report.oracle_refusal, report.oracle_kernels = collector.refused, collector.unloadable
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
    """pytest-xdist carries a report's attributes to the controller."""
    report = yield
    if isinstance(item, LawTest) and call.when == "call":
        report.oracle = item.part
    elif isinstance(item, LawTest) and call.when == "setup":
        report.oracle_kernels = next(item.announcement, None)
    return report
