"""What the oracle makes of compute-sanitizer's words. They are those of 2025.3 on an H100."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from oracle.core import registry
from oracle.core.results import Finding, KernelReport, Outcome, Trial
from oracle.declare import declaration
from oracle.engine import sanitizer
from oracle.engine.client import Worker, WorkerSpec
from oracle.engine.fork_server import ForkServer
from oracle.engine.listener import Listener
from oracle.engine.sanitizer.reports import complaints
from oracle.engine.sanitizer.watching import Watched
from oracle.engine.settings import Settings
from oracle.engine.verdict import CannotRun
from oracle.engine.worker import sanitized
from oracle.engine.worker.plan import Plan
from oracle.tools import zoo

PAST_THE_END = """Invalid __global__ read of size 4 bytes
    at decode+0x3c0 in decode.cu:23
    by thread (0,0,0) in block (0,2,0)
    Access to 0x7fb30680ca0c is out of bounds
    and is 1 bytes after the nearest allocation at 0x7fb30680ca00 of size 12 bytes"""
MISALIGNED = """Invalid __global__ read of size 16 bytes
    at sum_of_squares(const float *, int)+0xbb0 in rms_norm.cu:8
    Access to 0x7fb307009448 is misaligned
        Device Frame: rms_norm+0x2e0 in rms_norm.cu:22"""
RACE = """Error: Race reported between Write access at norm+0x1960 in norm.cu:22
    and Read access at norm+0x1e00 in norm.cu:31 [2228 hazards]"""
IN_A_WARP = RACE.replace("Error", "Warning")
MASK = "Barrier error detected. Invalid arguments.\n    at norm+0x1d70 in norm.cu:27"
UNWRITTEN = "Uninitialized __global__ memory read of size 4 bytes\n    at add+0x600 in k.py:12"
PLANT = RACE.replace("at norm", "at oracle_plant_racecheck")
PASSED, HUNG = Outcome("passed"), Outcome("failed", "It hung.", "hang", "hang")


def stall(_):
    time.sleep(60)


def printed(*reports):
    lines = "\n\n".join(["COMPUTE-SANITIZER", *reports]).splitlines()
    return complaints("".join(f"========= {line}\n" for line in lines))


@pytest.mark.parametrize(
    ("tool", "report", "cause", "words"),
    [
        ("memcheck", PAST_THE_END, "out-of-bounds-read", "decode (decode.cu:23) reads 4 bytes"),
        ("memcheck", MISALIGNED, "misaligned-access", "rms_norm (rms_norm.cu:8) reads 16"),
        ("memcheck", "Out-of-range shared or local address\n  at k+0x10", "sanitizer", "of k:"),
        ("racecheck", RACE, "race-shared-memory", "(norm.cu:22) and a read in norm (norm.cu:31)"),
        ("racecheck", IN_A_WARP, "race-shared-memory", "__syncwarp()"),
        ("synccheck", MASK, "divergent-barrier", "barrier in norm (norm.cu:27)"),
        ("initcheck", UNWRITTEN, "uninitialised-memory", "add (k.py:12) reads"),
    ],
)
def test_a_report_gives_a_cause_a_kernel_and_a_line(tool, report, cause, words):
    (complaint,) = printed(report)
    assert complaint.outcome(tool).symptom == cause
    assert words in complaint.outcome(tool).message


def watch(monkeypatch, tool, reports, outcome=PASSED, plain=PASSED, triton=(), follows=False):
    """The outcome of a trial during which the tool printed these reports."""
    program = SimpleNamespace(tool=tool, spent=False, until_the_plant=lambda _: printed(*reports))
    answers = {"triton_kernels": set(triton), "variation": SimpleNamespace(follows_memory=follows)}
    service = SimpleNamespace(
        plant=lambda _: None, **{x: lambda *_, y=y: y for x, y in answers.items()}
    )
    monkeypatch.setattr(Worker, "call", lambda _, request: request(service))
    monkeypatch.setattr(Worker, "run", lambda x, *_: outcome if type(x) is Watched else plain)
    return Watched(WorkerSpec(None, Settings()), program).run(Trial("under it", {}))


def test_silence_counts_only_if_the_plant_is_reported(monkeypatch):
    assert watch(monkeypatch, "racecheck", [PLANT]) == PASSED
    with pytest.raises(CannotRun, match="did not notice a planted error"):
        watch(monkeypatch, "racecheck", [])


def test_the_barriers_of_libraries_and_of_triton_are_not_judged(monkeypatch):
    torch_s = RACE.replace("at norm", "at void at::native::reduce_kernel<512>(T1)")
    assert watch(monkeypatch, "racecheck", [torch_s, PLANT]) == PASSED
    assert watch(monkeypatch, "racecheck", [RACE, PLANT], triton=["norm"]) == PASSED
    assert watch(monkeypatch, "racecheck", [torch_s, RACE], triton=["other"]).kind == "race"
    assert watch(monkeypatch, "memcheck", [PAST_THE_END], triton=["decode"]).status == "failed"


def test_an_unwritten_read_counts_only_if_the_result_follows_it(monkeypatch):
    assert watch(monkeypatch, "initcheck", [UNWRITTEN] * 1000) == PASSED
    assert watch(monkeypatch, "initcheck", [UNWRITTEN], follows=True).status == "failed"


def test_a_hang_is_the_kernel_s_only_if_it_has_it_without_the_tool(monkeypatch):
    assert watch(monkeypatch, "racecheck", [PLANT], HUNG, plain=HUNG) == HUNG
    with pytest.raises(CannotRun, match="does not run under racecheck"):
        watch(monkeypatch, "racecheck", [PLANT], HUNG)


@pytest.mark.parametrize(
    ("flag", "verdict"), [(None, "pass"), (False, "pass"), (True, "incomplete")]
)
def test_without_the_sanitizer_the_report_says_so(monkeypatch, tmp_path, flag, verdict):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    report = KernelReport("k.py", "k", mode="hardware", verdict="pass", cases=9)
    spec = WorkerSpec(None, Settings(sanitize=flag), on_cpu=False)
    with sanitizer.beside_the_search(spec, report, Listener()):
        pass
    assert report.verdict == verdict
    assert (report.reason or report.notes[0]).startswith("GPU races were not looked for")


def test_a_search_is_no_pass_if_its_sanitizer_was_interrupted(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sanitizer, "program", lambda _: "compute-sanitizer")
    monkeypatch.setattr(sanitizer.Watch, "run", interrupted)
    report = KernelReport("k.py", "k", mode="hardware", verdict="pass", cases=9)
    spec = WorkerSpec(None, Settings(), on_cpu=False)
    with pytest.raises(KeyboardInterrupt), sanitizer.beside_the_search(spec, report, Listener()):
        pass
    assert (report.verdict, report.reason) == ("incomplete", "compute-sanitizer was cut short")


def test_a_tool_that_stalls_is_given_up(monkeypatch):
    monkeypatch.setattr("oracle.engine.sanitizer.watch._STALLED_SECONDS", 0)
    with ForkServer() as fork_server:
        spec = WorkerSpec(fork_server, Settings(timeout=0.2))
        watching = sanitizer.Watch(spec)
        monkeypatch.setattr(watching, "_deal_out", lambda scout: scout.call(stall))
        watching.run()
    assert all("timed out" in each.problem for each in watching.tools)


def test_a_tool_s_words_join_a_vague_finding_of_the_search_and_no_other():
    new = Finding.of(Trial("under racecheck", {}), printed(RACE)[0].outcome("racecheck"))
    vague = Finding.of(Trial("repeated calls", {}), Outcome("failed", "So.", "wrong value", "race"))
    assert not sanitizer._same_fault(replace(vague, cause="missed-key"), new)
    assert sanitizer._same_fault(vague, new)
    joined = sanitizer._made_clearer(vague, new)
    assert (joined.cause, joined.law, joined.details) == (new.cause, "repeated calls", ["So."])


def test_even_the_short_form_has_more_rows_than_a_persistent_grid_and_many_tiles():
    def cases(kernel):
        op = registry.bind(declaration(kernel), "cuda")
        return sanitized.cases(Plan(op, "quick", 0, False), whole=False)

    assert max(case.tokens for case in cases(zoo.cuda_norm)) > 2048
    batches = [case.seq_lens for case in cases(zoo.cuda_decode)]
    assert max(map(max, batches)) > 4096
    assert max(map(len, batches)) > 1024
    assert any(len(x.seq_lens) == 1 and not x.spare_columns for x in cases(zoo.cuda_decode))
