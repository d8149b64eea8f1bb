"""`oracle audit` counts, grades and exits as documented."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from oracle.cli.audit import exit_code, parse_seeds
from oracle.core.results import MATCHES, Finding, Trial
from oracle.declare import UsageError, declaration
from oracle.tools.audit import baselines, grids, table, trials
from oracle.tools.zoo import ENTRIES, KINDS

SEARCH = trials.Graded("window_one_long", "paged_attention", "window edge", False, 0, "not run")


def audit(*flags):
    command = [sys.executable, "-m", "oracle", "audit", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def graded(cause, explained=True, seq_lens=(2,), name=SEARCH.name):
    trial = Trial(MATCHES, {"seq_lens": list(seq_lens)})
    finding = Finding(cause, "wrong value", MATCHES, "", "", [], None, "", "", [], explained, trial)
    return trials.grade(SEARCH, ENTRIES[name], finding)


def test_the_command_searches_each_kernel_on_each_seed(tmp_path, few_cases):
    out = tmp_path / "new" / "audit.json"
    only = ["--only", "padding_wraps", "--only", "page_size"]
    done = audit(*only, "--seed", "3-4", "--effort", "quick", "--jobs", 1, "--out", out)
    assert done.returncode == 0, done.stderr
    results = json.loads(out.read_text())["results"]
    assert [(each["outcome"], each["seed"], each["baselines"]) for each in results] == [
        ("caught", 3, []),
        ("passed", 3, []),
        ("caught", 4, None),
        ("passed", 4, None),
    ]
    assert "| padding slot | 2/2 (100%) |" in done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernel can run here")
def test_a_kernel_that_cannot_run_is_never_caught():
    done = audit("--only", "work_on_another_stream")
    assert done.returncode == 3
    assert "- not run work_on_another_stream" in done.stdout
    assert "Caught" not in done.stdout


@pytest.mark.parametrize(
    ("cause", "explained", "named"),
    [
        ("extra-key", True, "right"),
        ("extra-key-window", True, "right"),
        ("extra-keys", True, "wrong"),
        ("missed-key", True, "wrong"),
        ("wrong-value-window", False, "none"),
    ],
)
def test_a_cause_is_right_wrong_or_not_named(cause, explained, named):
    assert graded(cause, explained).named == named


def test_the_smallest_case_has_the_fewest_sequences_and_tokens():
    smallest = [graded("extra-key", seq_lens=each).smallest for each in ([2], [3], [1, 1])]
    assert smallest == [True, False, False]


def test_a_finding_in_an_honest_kernel_is_a_false_alarm():
    assert graded("extra-key", name="rope").outcome == "false alarm"


@pytest.mark.parametrize(
    ("outcomes", "code"),
    [
        (["caught", "passed", "not run"], 0),
        (["caught", "missed", "error"], 1),
        (["passed", "false alarm"], 1),
        (["caught", "error"], 4),
        (["not run"], 3),
    ],
)
def test_exit_codes(outcomes, code):
    assert exit_code([replace(SEARCH, outcome=each) for each in outcomes]) == code


def test_one_miss_in_a_thousand_shows():
    text = table.summary([graded("extra-key")] * 999 + [replace(SEARCH, outcome="missed")])
    assert "999/1000 (99%)" in text
    assert "- missed window_one_long, seed 0" in text


def test_ci_has_one_fault_of_each_kind_and_three_honest_kernels():
    assert [each.kind for each in trials.select([], True, True, ci=True)] == [*KINDS, *[None] * 3]


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(UsageError, match="'held-out' matches no chosen kernel"):
        trials.select(["rope", "held-out"], faulty=False, honest=True, ci=False)


def test_seeds_are_numbers_or_ranges():
    assert parse_seeds(["7", "0-2", "1"]) == [7, 0, 1, 2]
    for text in ("x", "4-2", "-1", "0-99999999"):
        with pytest.raises(UsageError, match="give a number"):
            parse_seeds([text])


@pytest.mark.parametrize(
    ("name", "failed"),
    [
        ("heads_by_modulo", list(baselines.BASELINES)),
        ("write_swaps_k_and_v", list(baselines.BASELINES)),
        ("norm_cast_first", []),
        ("write_backwards_half_away", []),
        ("squares_in_16_bits", []),
    ],
)
def test_the_baselines_catch_gross_faults_and_miss_those_off_their_grid(name, failed):
    assert baselines.failed(None, name, "cpu") == failed


WITH_GRID = [
    name
    for name, entry in ENTRIES.items()
    if not entry.kind and not entry.needs_gpu and grids.has_grid(declaration(entry.declared()))
]


@pytest.mark.parametrize("name", WITH_GRID)
def test_each_grid_begins_with_a_call_on_which_an_honest_kernel_is_within_tolerance(
    name, monkeypatch
):
    monkeypatch.setattr(baselines, "grid", lambda kernel: [next(grids.grid(kernel))])
    assert baselines.FIXED not in baselines.failed(None, name, "cpu")


def test_a_kernel_without_a_grid_is_in_no_count_of_the_baselines():
    assert len(WITH_GRID) >= 43 and baselines.failed(None, "delta_stepwise", "cpu") is None
