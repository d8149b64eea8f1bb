"""Only whole, current and passing evidence meets a row, and every other row has its reason."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from oracle.core import digests
from oracle.core.results import NO_SHARE, ONE_LAW
from tests.report.sample import SIBLINGS, both, command, failing, finding, kernel, save

ROW = {"name": "mine", "target": "mine.py", "mode": "hardware"}
BUILT_IN = {"oracle:py.typed": digests.of_file(digests.PACKAGE / "py.typed")}
pytestmark = pytest.mark.usefixtures("project")


def write_matrix(*rows, path="matrix.toml"):
    tables = (
        "[[row]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in row.items())
        for row in rows
    )
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(tables))


@pytest.fixture
def gate(capsys):
    def run(*flags, **row):
        write_matrix(ROW | row)
        Path("out").mkdir(exist_ok=True)
        code = command("gate", "--matrix", "matrix.toml", "out", *flags)
        return code, "".join(capsys.readouterr())

    return run


def met(outcome):
    return outcome[0] == 0 and outcome[1].startswith("MET ")


def unmet(outcome, *reasons):
    assert outcome[0] == 1, outcome[1]
    assert all(reason in outcome[1] for reason in reasons), outcome[1]
    return True


def test_a_whole_pass_meets_the_row(gate):
    save("out/deep/down", both())
    outcome = gate(device="H100", effort="standard", ops=["paged_attention"])
    assert met(outcome) and "hardware on NVIDIA H100 80GB HBM3, standard effort" in outcome[1]


@pytest.mark.parametrize(
    ("of_kernel", "of_report", "reason"),
    [
        ({"verdict": "fail", "findings": [finding()]}, {}, "a finding: The last key is not"),
        ({"findings": [finding()]}, {}, "a finding"),
        ({"verdict": "fail"}, {}, "it failed"),
        ({"verdict": "incomplete", "reason": "no sinks"}, {}, "incomplete: no sinks"),
        ({"verdict": "not_run", "mode": None, "reason": "no GPU"}, {}, "not run: no GPU"),
        ({"verdict": "not_run", "mode": None, "reason": NO_SHARE}, {}, "not run"),
        ({"cases": 0}, {}, "no case was judged"),
        ({"mode": None}, {}, "no case was judged"),
        ({"mode": "interpreted"}, {}, "a weaker mode: interpreted"),
        ({"mode": "compiled only"}, {}, "a weaker mode: compiled only"),
        ({"device": "NVIDIA A100"}, {}, "another device: NVIDIA A100"),
        ({"sources": {"mine.py": "0" * 16}}, {}, "stale: mine.py has changed"),
        ({"sources": {}}, {}, "stale: the report carries no digests"),
        ({}, {"checks": "0" * 16}, "stale: the oracle's checks have changed"),
        ({}, {"interrupted": True}, "an interrupted run"),
        ({}, {"errors": ["Traceback\nKeyError: 1"]}, "the oracle's own: KeyError: 1"),
        ({}, {"effort": "quick"}, "too little effort: quick, not standard"),
        ({}, {"effort": ""}, "too little effort"),
        ({}, {"scope": "a replay"}, "only a part of a check: a replay"),
        ({}, {"shard": "2/3"}, "missing shards 1/3, 3/3"),
    ],
)
def test_each_flaw_is_named(gate, of_kernel, of_report, reason):
    save("out", [kernel(**of_kernel), kernel("norm")], **of_report)
    assert unmet(gate(device="H100", effort="standard"), reason)


def test_a_target_that_did_not_load_says_why(gate):
    broken = kernel("", op=None, mode=None, verdict="load_error", reason="no triton", siblings={})
    save("out", [broken])
    assert unmet(gate(ops=["qk_norm"]), "a load error: no triton")


def test_what_the_reports_lack_is_named(gate):
    assert unmet(gate(), "no report")
    save("out/other", both(target="other.py"))
    assert unmet(gate(), "no report")
    save("out/attend", [kernel()])
    assert unmet(gate(), "no report (norm)")
    assert unmet(gate(ops=["paged_attention", "rope"]), "no report (rope)")
    assert unmet(gate(kernels=["attend", "atend"]), "no report (atend)")
    assert unmet(gate(target="mine.py:norm"), "no report (norm)")
    assert met(gate(ops=["paged_attention"])) and met(gate(target="mine.py:attend"))
    save("out/norm", [kernel("norm")])
    assert met(gate())


@pytest.mark.parametrize(
    "run", [{}, {"effort": "quick"}, {"shard": "1/9"}, {"scope": ONE_LAW}, {"started": "2020"}]
)
def test_no_pass_hides_a_finding_in_the_same_code(gate, run):
    save("out/a", [failing()], seed=7, **run)
    save("out/b", both())
    assert unmet(gate(effort="standard"), "a finding")
    assert met(gate(kernels=["norm"]))


def test_a_finding_in_other_code_or_on_another_device_is_not_the_rows(gate):
    save("out/old", [failing()])
    Path("mine.py").write_text("# mended\n")
    assert unmet(gate(), "stale")
    save("out/new", both())
    save("out/ampere", [failing(device="NVIDIA A100")])
    assert met(gate(device="H100"))
    assert unmet(gate(), "a finding")


def test_the_run_that_comes_closest_gives_the_reason(gate):
    save("out/gpu", both(), checks="old")
    save("out/cpu", both(mode="interpreted"), started="2027")
    assert unmet(outcome := gate(), "stale") and "weaker" not in outcome[1]


def test_known_findings_are_shown_and_the_rows_file_has_the_last_word(gate):
    save("out", [kernel(findings=[finding(known="Mended upstream.")]), kernel("norm")])
    assert met(outcome := gate()) and "known finding in attend" in outcome[1]
    known = Path("known.toml")
    known.write_text('[[known]]\ntarget = "mine.py"\ncause = "missed-key"\nreason = "Soon."\n')
    assert met(gate(known="known.toml"))
    known.write_text("")
    assert unmet(gate(known="known.toml"), "a finding")


def test_shards_add_up_and_a_copy_stands_for_no_other(gate):
    save("out/1", both(), shard="1/2")
    shutil.copytree("out/1", "out/copy")
    save("out/again", both(), shard="1/2", started="2027")
    assert unmet(gate(), "missing shard 2/2")
    idle = kernel("norm", verdict="not_run", reason=NO_SHARE, mode=None, cases=0)
    save("out/2", [kernel(device="NVIDIA H100 PCIe"), idle], shard="2/2")
    assert met(gate(device="H100"))
    assert unmet(gate(device="HBM3"), "shard 2/2: another device")


@pytest.mark.parametrize(
    ("of_kernels", "of_report", "reason"),
    [
        ({}, {"seed": 1}, "of another seed"),
        ({}, {"effort": "deep"}, "missing shard"),
        ({}, {"checks": "old"}, "shard 2/2: stale"),
        ({}, {"shard": "2/3"}, "missing shard"),
        ({"mode": "interpreted"}, {}, "missing shard"),
        ({"version": "2"}, {}, "missing shard"),
        ({"verdict": "incomplete"}, {}, "shard 2/2: incomplete"),
        ({}, {"interrupted": True}, "shard 2/2: an interrupted run"),
        (
            {"verdict": "not_run", "mode": None},
            {"interrupted": True},
            "shard 2/2: an interrupted run",
        ),
    ],
)
def test_shards_of_different_runs_do_not_add_up(gate, of_kernels, of_report, reason):
    save("out/1", both(), shard="1/2")
    save("out/2", both(**of_kernels), **{"shard": "2/2"} | of_report)
    assert unmet(gate(mode="interpreted"), reason)


def test_hardware_does_for_any_mode_and_an_interpreter_does_not_compile(gate):
    save("out", both())
    assert met(gate(mode="interpreted")) and met(gate(mode="compiled only"))
    save("out", both(mode="interpreted"))
    assert unmet(gate(mode="compiled only"), "a weaker mode")
    save("out", both(mode="interpreted", compiled_for=["v5e"]))
    assert met(gate(mode="compiled only"))


@pytest.mark.parametrize(
    ("pattern", "device", "matches"),
    [
        *((each, "NVIDIA H100 80GB", True) for each in ("h100", "*H100*", "NVIDIA H[12]00*", "*")),
        *((each, "NVIDIA H200", True) for each in ("H100|H200", ".*H200.*", r"^NVIDIA H\d+$")),
        ("CPU (x86_64)", "CPU (x86_64)", True),
        ("H20", "NVIDIA H200", False),
        ("H200", "NVIDIA GH200", False),
        ("A100*", "NVIDIA A10", False),
        ("L4|H100", "NVIDIA L40S", False),
    ],
)
def test_a_device_is_matched_by_whole_words(gate, pattern, device, matches):
    save("out", both(device=device))
    assert met(gate(device=pattern)) == matches


def test_a_file_is_matched_however_it_was_spelled(gate, project):
    Path("lib").mkdir()
    for name in ("k", "helper"):
        Path(f"lib/{name}.py").write_text(f"# {name}")
    rows = ["lib/k.py", "./lib/../lib/k.py", "lib\\k.py", str(project / "lib/k.py"), "lib.k", "lib"]
    for label, folder in [
        ("./lib/k.py", "lib/"),
        ("lib.k", "lib/"),
        ("k.py", ""),
        ("../lib/k.py", "../lib/"),
        ("/another/machine/lib/k.py", "/another/machine/lib/"),
    ]:
        sources = {f"{folder}{x}.py": digests.of_file(Path(f"lib/{x}.py")) for x in ("k", "helper")}
        save("out", both(target=label, sources=sources))
        assert all(met(gate(target=row)) for row in rows)
        assert unmet(gate(), "no report")
        Path("lib/helper.py").write_text(f"# {label}")
        assert unmet(gate(target="lib/k.py"), "stale: lib/helper.py has changed")


def test_a_namesake_in_another_folder_is_no_evidence(gate):
    Path("lib").mkdir()
    shutil.copy("mine.py", "lib")
    save("out", both(target="lib/mine.py"))
    assert unmet(gate(), "no report")


def test_paths_may_start_above_the_matrix(project, monkeypatch):
    save("out", both())
    write_matrix(ROW, path="ci/matrix.toml")
    monkeypatch.chdir("out")
    assert command("gate", "--matrix", project / "ci/matrix.toml", ".") == 0


def test_every_file_of_a_folder_that_declares_a_kernel_needs_a_report(gate):
    Path("lib").mkdir()
    Path("lib/a.py").write_text("@oracle.kernel('paged_attention')\ndef attend(): ...")
    Path("lib/helper.py").write_text("def make(f):\n    return oracle.kernel('rope')(f)")
    save("out", both(target="lib/a.py"))
    assert met(gate(target="lib"))
    Path("lib/new.py").write_text("if True:\n    second = oracle.kernel('qk_norm')(f)")
    assert unmet(gate(target="lib", ops=["paged_attention"]), "saw it as it is (lib/new.py)")
    seen = digests.listing("lib/a.py", {"lib/new.py": ["qk_norm"]})
    save("out", both(target="lib/a.py", sources=kernel(target="lib/a.py").sources | seen))
    assert unmet(gate(target="lib"), "no report (lib/new.py)")
    assert unmet(gate(target="lib", ops=["qk_norm"]), "no report (lib/new.py)")
    assert met(gate(target="lib", ops=["paged_attention"]))


def test_an_engine_is_matched_by_its_version(gate):
    save("out/a", both(target="vllm", version="0.35.0+cu130", sources=BUILT_IN))
    assert met(gate(target="vllm@0.35.0")) and met(gate(target="vLLM"))
    assert unmet(gate(target="vllm@0.34.0"), "no report")
    save("out/a", [kernel(target="vllm@0.35.0", version="0.35.0", sources=BUILT_IN)])
    save("out/b", [kernel("norm", target="vllm@0.34.0", version="0.34.0", sources=BUILT_IN)])
    assert unmet(gate(target="vllm"), "no report")
    assert met(gate(target="vllm", kernels=["attend"]))


def test_a_kernel_that_exists_only_beside_a_gpu_is_demanded_only_there(gate):
    more = SIBLINGS | {"on_gpu": "rope"}
    save("out/gpu", [*both(mode="interpreted", device="CPU", siblings=more)], started="2027")
    assert unmet(gate(mode="interpreted"), "no report (on_gpu)")
    save("out/cpu", both(mode="interpreted", device="CPU"))
    assert met(gate(mode="interpreted"))


def test_a_scenario_stands_for_no_kernel_and_its_finding_counts(gate):
    save("out/serving", [kernel("norm+attend", op="serving", siblings={})])
    assert unmet(gate(), "no report")
    save("out/serving", [kernel("norm+attend", op="serving"), kernel(op="cp_attention")])
    assert unmet(gate(), "no report (attend, norm)")
    assert met(gate(ops=["serving"]))
    save("out/check", both())
    save("out/serving", [failing(name="norm+attend", op="serving")])
    assert unmet(gate(), "a finding")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"verdict"', '"verdikt"'), "unknown key 'verdikt'"),
        (lambda text: text.replace('"shard": null', '"shard": "0/0"'), "is not I/N"),
    ],
)
def test_a_report_that_cannot_be_read_closes_the_gate(gate, damage, cause):
    save("out/good", both())
    path = save("out/bad", both())
    path.write_text(damage(path.read_text()))
    assert unmet(gate("--summary", "summary.md"), "out/bad/report.json", cause)
    assert cause in Path("summary.md").read_text()


def test_a_folder_that_is_not_there_closes_the_gate_and_a_loop_ends(gate):
    save("out", both())
    Path("out/loop").symlink_to(".")
    assert met(gate())
    assert unmet(gate("outt"), "cannot read outt")


def test_rows_that_are_not_demanded_are_still_shown(capsys):
    save("out", both(mode="interpreted", device="CPU"))
    cpu = ROW | {"name": "on the CPU", "mode": "interpreted"}
    write_matrix(cpu, ROW | {"name": "on a TPU", "device": "TPU", "required": False}, ROW)
    assert command("gate", "--matrix", "matrix.toml", "out") == 1
    assert command("gate", "--matrix", "matrix.toml", "out", "--cpu-rows") == 0
    shown = capsys.readouterr().out
    assert "UNMET  on a TPU  (not required)" in shown and "mine  (not demanded here)" in shown
    write_matrix(ROW)
    assert command("gate", "--matrix", "matrix.toml", "out", "--cpu-rows") == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_matrix_works_as_people_save_it(encoding):
    save("out", both())
    text = """[[row]]\r\nname = "Zoë's\xa0row"\r\ntarget = " mine.py"\r\nmode = "Hardware"\r
ops = "Paged_Attention"\r\neffort = "STANDARD"\r\ndevice = "h100"\r\nrequired = "True"\r\n"""
    Path("matrix.toml").write_bytes(text.encode(encoding))
    assert command("gate", "--matrix", "matrix.toml", "out") == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no [[row]]"),
        ("[[rows]]", "unknown key 'rows'"),
        ("[row]", "two pairs of brackets"),
        ("row = [1]", "should be a table"),
        ("[[row]]\ntarget = 'x'", "'mode' is missing"),
        ("[[row]]\ntarget = 'x'\nmode = 'gpu'", "unknown value 'gpu'"),
        ("{row}requierd = false", "Did you mean 'required'?"),
        ("{row}required = 'perhaps'", "should be true or false"),
        ("{row}ops = []", "ops is empty"),
        ("{row}device = ''", "device is empty"),
        ("{row}device = '(H100|'", "not a valid pattern"),
        ("{row}shards = 0", "shards must be from 1"),
        ('{row}known = "ci\\new.toml"', "control character"),
        ("{row}{row}", "another row is named"),
        ("{row}effort = ", "not valid TOML"),
    ],
)
def test_a_bad_matrix_names_the_file_and_the_cause(capsys, text, cause):
    save("out", both())
    Path("matrix.toml").write_text(text.format(row="[[row]]\ntarget='mine.py'\nmode='hardware'\n"))
    assert command("gate", "--matrix", "matrix.toml", "out") == 2
    error = capsys.readouterr().err
    assert "matrix.toml" in error and cause in error


KERNEL = """
import oracle

@oracle.kernel("rms_norm", dtypes=["float32"])
def norm(x, weight, eps):
    import helper
    return helper.norm(x.double(), weight, eps).float()
"""
HELPER = "norm = lambda x, weight, eps: x * (x.square().mean(-1, True) + eps).rsqrt() * weight\n"


def test_real_shards_meet_a_row_until_a_helper_changes(gate, few_cases):
    Path("mine.py").write_text(KERNEL)
    Path("helper.py").write_text(HELPER)
    for shard in (1, 2):
        assert unmet(gate(device="CPU"), "no report" if shard == 1 else "missing shard 2/2")
        check = f"check -t ./mine.py --effort quick -j 1 --shard {shard}/2 --out out/{shard}"
        subprocess.run([sys.executable, "-m", "oracle", *check.split()], check=True)
    assert met(gate(effort="quick", device="CPU"))
    Path("helper.py").write_text(HELPER + "# changed\n")
    assert unmet(gate(device="CPU"), "stale: helper.py has changed")
