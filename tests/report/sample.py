"""Reports as a check would write them, for kernels in files that are never imported."""

import json
from pathlib import Path

import pytest

from oracle.cli import main
from oracle.core import digests
from oracle.core.results import MATCHES, SECOND_CALL, Finding, KernelReport, Report, Trial

H100 = "NVIDIA H100 80GB HBM3"
HOSTILE = (
    """</pre><img src=//localhost:9/x onerror=alert(1)> ]]> "'&amp; | `x` *y* [a](b) \x00\x1b"""
)
SIBLINGS = {"attend": "paged_attention", "norm": "qk_norm"}


def finding(**fields):
    usual = {
        "cause": "missed-key",
        "kind": "wrong value",
        "law": MATCHES,
        "headline": "The last key is not attended.",
        "smallest": "1 sequence",
        "details": [],
        "remedy": None,
        "traceback": "",
        "symptom": "wrong-value",
        "needs": [],
        "explained": True,
        "trial": Trial(MATCHES, {}),
        "case_file": "cases/attend.json",
    }
    return Finding(**usual | fields)


def kernel(name="attend", target="mine.py", **fields):
    """It passed on an H100, as its file is now."""
    usual = {
        "op": SIBLINGS.get(name, "rope"),
        "mode": "hardware",
        "device": H100,
        "verdict": "pass",
        "cases": 100,
        "laws": {MATCHES: 90, SECOND_CALL: 10},
        "siblings": SIBLINGS,
    }
    if "sources" not in fields and Path(target).is_file():
        usual["sources"] = {target: digests.of_file(Path(target))}
    made = KernelReport(target, name, **usual | fields)
    if made.sources and made.op:
        made.sources = made.sources | {digests.OP + made.op: digests.of_op(made.op)}
    return made


def failing(**fields):
    return kernel(verdict="fail", findings=[finding()], **fields)


def both(**fields):
    return [kernel(name, **fields) for name in SIBLINGS]


def save(folder, kernels, **fields):
    usual = {"effort": "standard", "checks": digests.of_checks(), "started": "2026-01-02T03:04:05"}
    path = Path(folder, "report.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(Report(kernels=kernels, **usual | fields).to_json()))
    return path


def command(*arguments):
    """The exit code of `oracle`, run in this process."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exited:
        patch.setattr("sys.argv", ["oracle", *map(str, arguments)])
        patch.setattr("signal.signal", lambda *_: None)
        main()
    return exited.value.code
