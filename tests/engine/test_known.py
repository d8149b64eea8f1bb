"""Known failures are shown and saved, fail nothing, and hide nothing else."""

from pathlib import Path

import pytest

from oracle.core.results import KernelReport
from oracle.declare import UsageError
from oracle.engine.known import Known
from oracle.report.text import finding_text, gone_text
from tests.engine.lighter import CASES

KERNELS = Path(__file__).with_name("scaled_kernels.py")
ENTRY = "[[known]]\ntarget = 'vllm'\ncause = 'missed-key'\nreason = 'caf\xe9'\n"
VLLM = KernelReport("vllm@0.35.0", "attend", mode="interpreted", version="0.35.0")


@pytest.fixture
def known(tmp_path):
    path = tmp_path / "known.toml"
    path.write_text(
        f"[[known]]\ntarget = '{KERNELS}'\nversion = '>=1.2'\n"
        "cause = 'raises-keyerror'\nreason = 'seven is unlucky'\nwhen = { tokens = 7 }\n"
    )
    return path


def test_a_known_failure_is_shown_and_saved_and_passes(search, known, tmp_path):
    report = search(f"{KERNELS}:raises_on_seven", tmp_path, known=known, fail_fast=True)
    (kernel,) = report.kernels
    (finding,) = kernel.findings
    assert report.passed and kernel.cases == CASES and not gone_text(report)
    text = finding_text(kernel, finding)
    assert text.startswith("KNOWN") and "seven is unlucky" in text
    assert (tmp_path / finding.case_file).exists()


def test_it_hides_no_other_fault(search, known):
    (kernel,) = search(f"{KERNELS}:two_faults", known=known).kernels
    assert kernel.verdict == "fail"
    assert sorted(bool(each.known) for each in kernel.findings) == [False, True]


def test_one_is_gone_only_if_its_case_passes(search, known, tmp_path):
    assert not gone_text(search(f"{KERNELS}:right", known=known))
    (found,) = search(f"{KERNELS}:raises_on_seven", tmp_path, fail_fast=True).kernels[0].findings
    known.write_text(f"{known.read_text()}kernel = 'right'\ncase = '{found.case_file}'")
    report = search(f"{KERNELS}:right", known=known)
    assert report.passed and "raises-keyerror" in gone_text(report)


@pytest.mark.parametrize(
    ("line", "applies"),
    [
        ("", True),
        ("version = '0.35.0'", True),
        ("version = '0.35.*'", True),
        ("version = '<0.35'", False),
        ("version = '0.3'", False),
        ("kernel = 'Attend'", True),
        ("kernel = 'write'", False),
        ("mode = 'Interpreted'", True),
        ("mode = 'hardware'", False),
    ],
)
def test_an_entry_applies_only_where_it_says(tmp_path, line, applies):
    (tmp_path / "k.toml").write_text(ENTRY + line, "utf-8")
    assert bool(Known(tmp_path / "k.toml").of(VLLM)) == applies


@pytest.mark.parametrize(
    ("target", "applies"),
    [("vLLM", True), ("vllm@0.35.0:attend", True), ("vllm@0.10.2", False), ("sglang", False)],
)
def test_a_target_is_written_as_on_the_command_line(tmp_path, target, applies):
    (tmp_path / "k.toml").write_text(ENTRY.replace("vllm", target), "utf-8")
    assert bool(Known(tmp_path / "k.toml").of(VLLM)) == applies


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_file_is_read_as_windows_saves_it(tmp_path, encoding):
    text = ENTRY.replace("missed-key", "Missed-Key").replace("\n", "\r\n")
    (tmp_path / "k.toml").write_bytes(text.encode(encoding))
    (entry,) = Known(tmp_path / "k.toml").of(VLLM)
    assert (entry.cause, entry.reason) == ("missed-key", "caf\xe9")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ENTRY + "verison = '1'", "Did you mean 'version'"),
        (ENTRY + "version = 0.35", "should be text"),
        (ENTRY + "version = 'newest'", "is no version"),
        (ENTRY.replace("caf\xe9", " "), "reason is empty"),
        (ENTRY.replace("cause", "#"), "'cause' is missing"),
        (ENTRY.replace("[[known]]", "[known]"), "should be a list"),
        (ENTRY + "when = { tokens = '>many' }", "is no condition"),
        (ENTRY + "case = 'lost.json'", "case: .*lost.json"),
        (ENTRY[:-5], "not valid TOML"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, words):
    (tmp_path / "k.toml").write_text(text, "utf-8")
    with pytest.raises(UsageError, match=f"k.toml.*{words}"):
        Known(tmp_path / "k.toml")


def test_our_own_file_loads():
    assert Known(Path(__file__).parents[2] / "ci" / "known.toml").entries
