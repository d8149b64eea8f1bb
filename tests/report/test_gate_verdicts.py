"""A green gate means checked: by the newest run, on the right device, in enough cases."""

import os
from pathlib import Path

import pytest

from oracle.core.results import KernelReport
from oracle.report import runs
from oracle.report.page import page
from tests.report.sample import both, command, finding, kernel, save
from tests.report.test_gate import BUILT_IN, ROW, gate, met, unmet, write_matrix

__all__ = ["gate"]
pytestmark = pytest.mark.usefixtures("project")
EARLIER, THEN, LATER = (f"2026-01-02T03:04:0{second}" for second in (4, 5, 6))
CPU = "CPU (x86_64)"


def unloaded(target="mine.py", name="", **fields):
    return [KernelReport(target, name, **fields)]


MISHAPS = {
    "a load error": lambda: (unloaded(verdict="load_error", reason="undefined symbol"), {}),
    "a load error elsewhere": lambda: (unloaded("/other/mine.py", verdict="load_error"), {}),
    "a load error of the module": lambda: (unloaded("mine", verdict="load_error"), {}),
    "killed while loading": lambda: (unloaded(), {"interrupted": True}),
    "killed while loading its folder": lambda: (unloaded("."), {"interrupted": True}),
    "killed before it named a target": lambda: ([], {"interrupted": True}),
    "killed in a search": lambda: (both(verdict="not_run", cases=0), {"interrupted": True}),
    "a killed shard": lambda: (unloaded(), {"interrupted": True, "shard": "1/2"}),
    "our error": lambda: (both(), {"errors": ["KeyError"]}),
    "incomplete": lambda: (both(verdict="incomplete"), {"effort": "quick"}),
    "too few judged": lambda: (both(planned=400), {}),
    "all refused": lambda: (both(verdict="not_run", mode=None, cases=0, refused={"no": 9}), {}),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_newer_run_that_went_wrong_outranks_a_pass(gate, mishap):
    kernels, fields = MISHAPS[mishap]()
    save("out/pass", both(), started=THEN)
    for started in (LATER, THEN):
        save("out/wrong", kernels, started=started, **fields)
        its_own_reason = kernels and kernels[0].cases
        assert unmet(gate(), "" if its_own_reason else "went wrong, in out/wrong/report.json")
    save("out/wrong", kernels, started=EARLIER, **fields)
    assert met(gate())


def test_a_mishap_of_something_else_outranks_nothing(gate):
    Path("lib").mkdir()
    save("out/pass", both(), started=THEN)
    no_gpu = both(verdict="not_run", mode=None, device=None, cases=0, reason="no GPU")
    for kernels, fields in [
        (unloaded("other.py", verdict="load_error"), {}),
        (unloaded("lib"), {"interrupted": True}),
        (unloaded(op="rope"), {"interrupted": True}),
        (both(device=CPU, verdict="not_run"), {"interrupted": True}),
        (both(verdict="incomplete", sources={"mine.py": "other code"}), {}),
        (both(verdict="incomplete"), {"scope": "one model"}),
        (no_gpu, {}),
    ]:
        save("out/other", kernels, started=LATER, **fields)
        assert met(gate()), kernels


def test_a_shard_that_is_run_again_makes_up_for_its_own_mishap(gate):
    for shard in (1, 2):
        save(f"out/{shard}", both(), shard=f"{shard}/2", started=EARLIER)
    save("out/killed", unloaded(), shard="2/2", started=THEN, interrupted=True)
    assert unmet(gate(), "shard 2/2: a newer run went wrong")
    save("out/again", both(), shard="2/2", started=LATER)
    assert met(gate())


def test_a_gate_that_demands_nothing_does_not_pass(gate):
    save("out", both())
    code, said = gate(required=False)
    assert code == 2 and "no row of matrix.toml is required" in said
    write_matrix(ROW, ROW | {"name": "shown", "mode": "interpreted", "required": False})
    assert command("gate", "--matrix", "matrix.toml", "out") == 0
    assert command("gate", "--matrix", "matrix.toml", "out", "--cpu-rows") == 2


def test_the_cpu_is_hardware_only_where_the_row_or_the_kernel_says_so(gate):
    save("out", both(device=CPU))
    assert unmet(gate(), "not a GPU or a TPU") and unmet(gate(device="*"))
    assert met(gate(device="CPU")) and met(gate(mode="interpreted"))
    save("out", both(device=CPU, declares_device=True))
    assert met(gate())


def test_a_run_that_only_compiled_meets_no_other_row(gate):
    save("out", both(mode="compiled only", device=CPU))
    assert met(outcome := gate(mode="compiled only")) and "no value was checked" in outcome[1]
    assert unmet(gate(mode="interpreted"), "a weaker mode") and unmet(gate(device="CPU"))
    save("out", both(mode="compiled only", device=CPU, verdict="not_run"))
    assert unmet(gate(mode="compiled only"), "not run")


def test_what_a_pass_leaves_out_is_shown_everywhere(gate):
    gaps = {"refused": {"too long": 9}, "refused_share": 0.4, "out_of_memory": 7, "planned": 120}
    gaps |= {"waived": ["dense_inputs"], "not_reached": ["over 512 keys"]}
    gaps |= {"findings": [finding(known="Soon.", failures=31)]}
    for shard in (1, 2):
        save(f"out/{shard}", [kernel(**gaps), kernel("norm")], shard=f"{shard}/2")
    outcome = gate("--summary", "summary.md")
    assert met(outcome)
    summary = Path("summary.md").read_text().replace("\\", "")
    for shown in (outcome[1], summary, page(runs.find([Path("out")]))):
        assert "200 of 240 planned cases judged" in shown and "62 of 200 cases" in shown
        assert "40% of cases refused: too long" in shown and "out of memory: 14" in shown
        assert "waived: dense_inputs" in shown and "not reached: over 512 keys" in shown


@pytest.mark.parametrize(
    "fields", [{"planned": 201}, {"out_of_memory": 352}, {"refused": {"too long": 2300}}]
)
def test_no_report_passes_with_under_half_of_its_cases_judged(gate, fields):
    save("out/1", both(**fields), shard="1/2")
    save("out/2", both(planned=200), shard="2/2")
    assert unmet(gate(), "incomplete: only 100 of")
    assert {run.kernel.verdict for run in runs.find([Path("out")]).whole_runs()} == {"incomplete"}


def test_a_row_can_limit_refusals_and_demand_features_over_all_its_shards(gate):
    save("out/1", both(refused_share=0.3, reached=["window"]), shard="1/2")
    save("out/2", both(refused_share=0.1, reached=["heads=(8, 2)"]), shard="2/2")
    assert met(gate(max_refused="20%", features=["Window", "heads=(8,2)"]))
    assert unmet(gate(max_refused=0.15), "too many cases refused: 20.0%, over 15.0%")
    assert unmet(gate(max_refused=0)) and gate(max_refused=15)[0] == 2
    assert unmet(gate(features="sinks"), "no case was judged with sinks")


def test_a_name_that_is_built_in_and_a_folder_is_refused(gate):
    save("out", both(target="triton", sources=BUILT_IN))
    Path("triton").mkdir()
    Path("triton/norm.py").write_text("@declare\ndef norm(): ...")
    code, said = gate(target="triton")
    assert code == 2 and "./triton" in said and "oracle.targets.triton" in said
    assert met(gate(target="oracle.targets.triton")) and unmet(gate(target="./triton"))


@pytest.mark.parametrize(
    "source",
    [
        "import oracle as ko\n@ko.kernel('rope')\ndef f(): ...",
        "from a import declare\n@declare\ndef f(): ...",
        "h: object = make(g)",
        "class Kernels:\n    f = declare(g)",
        "ALL = [declare(g) for g in functions]",
        "from a import table\nf = table['rope']",
        "def broken(:",
    ],
)
def test_a_folders_file_that_no_run_has_seen_closes_the_gate(gate, source):
    Path("lib").mkdir()
    Path("lib/a.py").write_text("# kernels")
    Path("lib/plain.py").write_text("'''Words.'''\nimport math\nTILE = 2**5\ndef f(x): return g(x)")
    save("out", both(target="lib/a.py"))
    assert met(gate(target="lib"))
    Path("lib/new.py").write_text(source)
    assert unmet(gate(target="lib"), "lib/new.py")


def test_the_summary_replaces_only_a_summary(gate, monkeypatch):
    report = save("out", both())
    assert met(gate("--summary", "summary.md")) and met(gate("--summary", "summary.md"))
    assert Path("summary.md").read_text().count("The gate passes") == 1
    Path("notes.md").write_text("## Kernel oracle\n\nMy notes\n")
    for name in ("notes.md", "matrix.toml", "mine.py", report):
        before = Path(name).read_bytes()
        assert gate("--summary", name)[0] == 2 and Path(name).read_bytes() == before
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", os.path.realpath("notes.md"))
    inode = Path("notes.md").stat().st_ino
    assert met(gate("--summary", "notes.md")) and Path("notes.md").stat().st_ino == inode
    assert all(each in Path("notes.md").read_text() for each in ("My notes", "The gate passes"))
