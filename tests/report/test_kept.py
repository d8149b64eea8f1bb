"""The runs that are kept in reports/ open whole, and name no place of a machine."""

import re
import runpy
import sysconfig
from pathlib import Path

import pytest

from oracle.report.files import read_report
from oracle.report.runs import find

ROOT = Path(__file__).parents[2]
KEPT = [ROOT / "reports/cpu", ROOT / "reports/h100"]
keep = runpy.run_path(str(ROOT / "ci/keep.py"))["keep"]


def test_kept_runs_open_and_have_their_cases_and_no_absolute_path():
    found = find(KEPT)
    assert found.reports and not found.unreadable
    for path in found.reports:
        assert not re.findall(r'[ "]/(?:home|root|tmp|work|usr|opt)/\S*', path.read_text()), path
        for kernel in read_report(path).kernels:
            cases = [each.case_file for each in kernel.findings if each.case_file]
            assert all((path.parent / each).is_file() for each in cases), path


def test_keeping_a_run_drops_its_scripts_and_this_machines_paths(tmp_path):
    kept, run = ROOT / "reports/cpu/sglang/merge_states", tmp_path / "run"
    keep(kept, run)
    text = (run / "report.json").read_text()
    assert "- site-packages" in text and '"script_file": null' in text
    local = text.replace("- site-packages", f"- {sysconfig.get_path('purelib')}")
    (run / "report.json").write_text(local.replace('"script_file": null', '"script_file": "a.py"'))
    keep(run, tmp_path / "again")
    assert read_report(tmp_path / "again/report.json") == read_report(kept / "report.json")

    (run / "report.json").write_text(text.replace('"interrupted": false', '"interrupted": true'))
    with pytest.raises(SystemExit, match="interrupted"):
        keep(run, tmp_path / "again")
