"""`pytest --oracle-target T`: one test for each kernel and law. Without the flag it adds none."""

from __future__ import annotations

import re
from collections.abc import Generator

import pytest

from oracle.engine.settings import FLAGS, OUT, TARGET, Settings
from oracle.pytest_plugin.items import OPTIONS, Kernels, LawTest
from oracle.pytest_plugin.session import Collation, HardwareTests

MARKERS = {
    "gpu": "runs a kernel on a GPU",
    "tpu": "runs a kernel on a TPU",
    "interpreted": "runs a kernel in an interpreter, which is no evidence about hardware",
    "compiled": "only compiles a kernel, and checks no value",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oracle", "kernel-oracle")
    group.addoption("--oracle-target", action="append", default=[], metavar="T", help=TARGET.help)
    group.addoption("--oracle-out", default="reports/latest", metavar="DIR", help=OUT.help)
    for name in OPTIONS:
        (kind, flag), option = FLAGS[name], f"--oracle-{name.replace('_', '-')}"
        if kind is bool:
            default = getattr(Settings, name)
            group.addoption(option, action="store_true", default=default, help=flag.help)
            if default is None:
                off, dest = option.replace("oracle", "oracle-no"), f"oracle_{name}"
                group.addoption(off, action="store_false", dest=dest, default=None, help=flag.help)
        else:
            group.addoption(option, type=kind, help=flag.help)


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
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Session) and collector.config.getoption("oracle_target"):
        report.result.append(Kernels.from_parent(collector, name="oracle", nodeid="oracle"))
    if isinstance(collector, Kernels) and report.failed:
        vars(report).update(oracle_refusal=collector.refused, oracle_kernels=collector.unloadable)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """pytest-xdist carries a report's attributes to the controller."""
    report = yield
    if isinstance(item, LawTest) and call.when == "call":
        vars(report).update(oracle=item.part)
    elif isinstance(item, LawTest) and call.when == "setup":
        vars(report).update(oracle_kernels=next(item.announcement, None))
    return report
