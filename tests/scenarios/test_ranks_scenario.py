from pathlib import Path

import pytest
from typer.testing import CliRunner

import oracle
from oracle.cli import app
from oracle.core.results import Exit
from oracle.engine import shrink
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.report.files import read_case
from oracle.report.text import finding_text
from oracle.scenarios import run

KERNELS = Path(__file__).with_name("rank_kernels.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"


def on_ranks(name, ranks=2, **flags):
    report = oracle.check_ranks(f"{KERNELS}:{name}", ranks=ranks, **flags)
    assert not report.errors, report.errors[0]
    return report, report.kernels[0]


def failure(name, **flags):
    report, kernel = on_ranks(name, **flags)
    assert report.exit_code == Exit.FINDING
    return finding_text(kernel, kernel.findings[0])


@pytest.fixture(autouse=True)
def unshrunk(monkeypatch):
    monkeypatch.setattr(shrink, "SHRINK_SECONDS", 0)


def test_the_command_passes_the_example(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command would ignore Ctrl-C
    arguments = ["ranks", "--target", str(EXAMPLE), "--ranks", "3", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == Exit.PASSED
    assert result.output.startswith("PASS")
    assert (tmp_path / "report.json").exists()


@pytest.mark.parametrize("name", ["needs_even_shards", "paged", "stays_on_loopback"])
def test_a_right_kernel_passes(name):
    report, kernel = on_ranks(name)
    assert report.passed, kernel
    assert not kernel.refused


def test_a_refusal_on_one_rank_frees_the_others_and_is_reported():
    report, kernel = on_ranks("refuses_on_one_rank")
    assert report.passed
    assert list(kernel.refused) == ["no tokens"]
    assert kernel.not_reached == ["a rank without tokens"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("forgets_to_pad", ["only with uneven shards", 'assumes=["even_shards"]']),
        ("forgets_the_prefix", ["wrong on ranks 0 and 1", "only with a cached prefix"]),
        ("paged_without_mask", ["zigzag", "wrong on ranks 0 and 1"]),
        ("exits", ["Rank 1 ended the process with status 3"]),
        ("raises_when_empty", ["Rank 1 raised IndexError", "a rank without tokens"]),
    ],
)
def test_a_planted_fault_is_named(name, words):
    text = failure(name)
    assert all(each in text for each in words), text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sleeps", ["Rank 1 did not return within 2 s", "left rank 0 waiting", "in sleeps"]),
        ("leaves_early", ["Rank 0 returned without joining", "left rank 1 waiting"]),
        ("deadlocks", ["Ranks 0 and 1 waited for each other"]),
    ],
)
def test_a_stuck_rank_is_a_finding(name, words):
    text = failure(name, timeout=2)
    assert all(each in text for each in words), text


def test_a_wrong_order_is_shrunk_and_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(shrink, "SHRINK_SECONDS", 30)
    _, kernel = on_ranks("in_rank_order", out=tmp_path)
    (finding,) = kernel.findings
    assert "wrong order: row 1 holds token 3" in finding.details[0]
    assert finding.smallest.startswith("2 ranks, zigzag, 4 tokens")
    again = run.replay(read_case(tmp_path / finding.case_file), [], Settings(), Listener())
    assert again.kernels[0].findings[0].details == finding.details


def test_an_unknown_parameter_is_a_usage_error():
    report, kernel = on_ranks("misnames")
    assert report.exit_code == Exit.USAGE
    assert "Did you mean 'rank'?" in kernel.reason


@pytest.mark.parametrize("ranks", [1, 1000, "2"])
def test_a_bad_size_is_refused(ranks):
    with pytest.raises(oracle.UsageError, match="ranks must be from 2 to 16"):
        on_ranks("paged", ranks)


def test_too_few_gpus_is_not_a_pass():
    report, kernel = on_ranks("on_gpus", 16)
    assert report.exit_code == Exit.NOT_CHECKED
    assert "16 ranks need as many GPUs" in kernel.reason
