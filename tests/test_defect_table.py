"""The table of defects, and each count of them, follow from the data."""

import dataclasses
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
table = SimpleNamespace(**runpy.run_path(str(ROOT / "ci/defect_table.py")))
DEFECTS = table.defects()


def test_the_page_is_what_the_data_gives():
    assert table.PAGE.read_text("utf-8") == table.page(DEFECTS), "run ci/defect_table.py"


def test_each_script_has_one_row():
    assert sorted(each.script for each in DEFECTS) == sorted(table.FOLDER.glob("[a-z]*.py"))


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.script.stem)
def test_a_defect_has_a_short_script_a_paragraph_and_a_grade(defect):
    assert len(defect.script.read_text("utf-8").splitlines()) < 60
    assert len(defect.text) > 1 and defect.reach and defect.ran_on
    assert defect.found_by in ("search", "reading") and isinstance(defect.reachable, bool)


def test_the_headline_counts_only_what_is_reachable_and_confirmed():
    one = dataclasses.replace(DEFECTS[0], reachable=True, interpreted=False, found_by="reading")
    others = [dataclasses.replace(one, reachable=False), dataclasses.replace(one, interpreted=True)]
    assert re.findall(r"\d+", table.headline([one, *others]))[:3] == ["1", "0", "1"]


def test_known_failures_name_only_scripts_that_exist():
    named = re.findall(r"reports/defects/\w+\.py", (ROOT / "ci/known.toml").read_text("utf-8"))
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


def test_the_readme_has_the_headline_count():
    stated = re.search(r"a served model can meet \| (\d+)", (ROOT / "README.md").read_text("utf-8"))
    assert stated and int(stated[1]) == sum(each.counts for each in DEFECTS)
