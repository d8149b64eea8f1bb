"""A saved case builds the same bits on every machine and in every release. Only ever add lines."""

import json
from pathlib import Path

import pytest

from oracle.core import registry
from oracle.core.case import digest
from oracle.report.files import read_case

LINES = Path(__file__).with_name("saved_cases.jsonl").read_text().splitlines()


@pytest.mark.parametrize("line", LINES, ids=lambda line: json.loads(line)["op"])
def test_a_saved_case_builds_its_digest(line, tmp_path):
    (tmp_path / "case.json").write_text(line, encoding="utf-8-sig")
    saved = read_case(tmp_path / "case.json")
    op = registry.unbound(saved.op)
    assert digest(op.build(op.parse(saved.trial.case))) == saved.digest


def test_every_op_has_a_saved_case():
    assert {json.loads(line)["op"] for line in LINES} == set(registry.ops())
