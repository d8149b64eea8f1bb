"""What a run leaves in its folder, and what it must leave alone."""

import json
import shutil
from pathlib import Path

import pytest

import oracle
from oracle.cli import audit, bench, mutants
from oracle.core.results import MATCHES, Report, Trial
from oracle.engine.settings import Settings
from oracle.recorder import Recorder
from oracle.report.files import Folder, read_case, read_report
from oracle.report.writing import Output
from tests.report.sample import command, finding, kernel, save

pytestmark = pytest.mark.usefixtures("project")
ROOT = Path(__file__).parents[2]
ONE, TWO = Trial(MATCHES, {"tokens": 1}), Trial(MATCHES, {"tokens": 2})


def saved(trial=ONE, target="mine.py", out="out", **fields):
    found = finding(trial=trial, case_file=None, **fields)
    Folder(Path(out)).save(kernel(target=target), found)
    return found


def earlier(target, out="out", **fields):
    return Folder(Path(out)).earlier(kernel(target=str(target), **fields))


def test_a_case_belongs_to_its_file_under_any_name(project, monkeypatch):
    saved()
    Path("link.py").symlink_to("mine.py")
    for name in ("mine.py", "./mine.py", project / "mine.py", "link.py"):
        assert earlier(name) == [ONE], name
    assert earlier("mine", sources={"mine.py": ""}) == [ONE]
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("mine.py").touch()
    assert (earlier("../mine.py", "../out"), earlier("mine.py", "../out")) == ([ONE], [])
    case = read_case(Path("../out/cases/attend-missed-key.json"))
    assert case.target == f"{project / 'mine.py'}:attend"


def test_a_case_follows_a_project_that_is_copied(project, tmp_path_factory, monkeypatch):
    saved(target=str(project / "mine.py"))
    monkeypatch.chdir(shutil.copytree(project, tmp_path_factory.mktemp("copy") / "project"))
    assert earlier("mine.py") == [ONE]


def test_a_case_of_the_first_release_is_found_by_its_label():
    path = Path("out", saved().case_file)
    fields = json.loads(path.read_text())
    del fields["target_file"]
    path.write_text(json.dumps(fields))
    assert earlier("./mine.py") == [ONE]


def test_a_case_keeps_its_file_and_no_other_takes_it():
    Path("other.py").touch()
    runs = [(ONE, "mine.py"), (ONE, "other.py"), (TWO, "mine.py"), (ONE, "./mine.py")]
    names = [saved(*each).case_file.removeprefix("cases/attend-missed-key") for each in runs]
    assert names == [".json", "-2.json", "-3.json", ".json"]
    assert (earlier("mine.py"), earlier("other.py")) == ([ONE, TWO], [ONE])


@pytest.mark.parametrize("edit", [lambda text: text.replace('"tokens": 1', '"tokens": 7'), repr])
def test_a_case_that_was_edited_stays(edit):
    path = Path("out", saved().case_file)
    path.write_text(edited := edit(path.read_text()))
    assert saved().case_file == "cases/attend-missed-key-2.json" and path.read_text() == edited


def test_a_case_that_cannot_be_read_is_named(caplog):
    Path("out", saved().case_file).write_text("{")
    assert earlier("mine.py") == [] and "attend-missed-key.json" in caplog.text


def test_a_script_is_replaced_only_if_nobody_has_edited_it():
    old, new = "# kernel-oracle, old\n", "# kernel-oracle, new\n"
    path = Path("out", saved(script=old).script_file)
    assert saved(script=new).script_file == "scripts/attend-missed-key.py"
    assert path.read_text().startswith(new)
    path.write_text(edited := "breakpoint()\n" + path.read_text())
    for _ in range(2):
        assert saved(script=old).script_file == "scripts/attend-missed-key.2.py"
    assert path.read_text() == edited


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("report.json", "check -t mine.py --out u"),
        ("report.json", "replay case.json --out u"),
        ("report.json", "serving -t mine.py --out u"),
        ("report.json", "ranks -t mine.py --out u"),
        ("cases", "check -t mine.py --out u"),
        ("bench.json", "bench -t mine.py --out u"),
        ("mutants.json", "audit -t mine.py --out u"),
        ("audit.json", "audit --ci --out u/audit.json"),
        ("report.html", "report runs --out u"),
        ("junit.xml", "report runs --out u"),
        ("table.md", "report runs --out u --conformance u/table.md"),
    ],
)
def test_a_foreign_file_is_refused_before_anything_is_written(name, arguments, capsys):
    save("runs", [kernel()])
    Path("u").mkdir()
    (path := Path("u", name)).write_text('{"format": 1, "my": "data"}')
    assert command(*arguments.split()) == 2 and str(path) in capsys.readouterr().err
    assert [each.read_text() for each in Path("u").iterdir()] == ['{"format": 1, "my": "data"}']


def test_python_is_refused_a_foreign_file_too():
    Path("report.json").write_text("[]")
    with pytest.raises(oracle.UsageError, match=r"report\.json was not written by"):
        oracle.check("mine.py", out=".")


@pytest.mark.parametrize("flags", ["--html runs/report.json", "--html same --junit ./same"])
def test_a_page_replaces_neither_an_input_nor_another_output(flags):
    before = save("runs", [kernel()]).read_text()
    assert command("report", "runs", *flags.split()) == 2
    assert Path("runs/report.json").read_text() == before and not Path("same").exists()


def test_our_own_files_are_replaced_and_so_are_the_first_releases():
    shutil.copytree(ROOT / "tests/released/serving", "runs")
    shutil.copy(ROOT / "reports/conformance.md", ".")
    for _ in range(2):
        assert command("report", "runs", "--conformance", "conformance.md") == 0
    Recorder("runs").write(Report(seed=7))
    assert read_report(Path("runs/report.json")).seed == 7


def test_the_report_is_unfinished_until_the_last_write():
    path, recorder = save("out", [kernel()]), Recorder("out")
    with recorder.recording(["mine.py:attend", ".", "triton"], Settings(op="rope")):
        begun = read_report(path)
        assert begun.interrupted
        assert [(each.target, each.name, each.op, each.verdict) for each in begun.kernels] == [
            ("mine.py", "attend", "rope", "not_run"),
            (".", "", "rope", "not_run"),
            ("triton", "", "rope", "not_run"),
        ]
        recorder.finished(kernel(), report := Report(kernels=[kernel()]))
        assert read_report(path).interrupted
    recorder.write(report)
    assert read_report(path).passed and list(Path("out").iterdir()) == [path]


@pytest.mark.parametrize("listed", [False, True])
def test_a_usage_error_restores_the_older_report_only_before_the_kernels_are_known(listed):
    path, recorder = save("out", [kernel()]), Recorder("out")
    with pytest.raises(oracle.UsageError), recorder.recording(["mine.py"], Settings()):
        if listed:
            recorder.listed(Report(kernels=[kernel(verdict="not_run")]))
        raise oracle.UsageError("a typo")
    assert read_report(path).passed != listed


def test_a_run_that_judges_nothing_names_its_targets_and_sets_the_older_report_aside():
    before = save("out", [kernel()]).read_text()
    for _ in range(2):
        recorder = Recorder("out")
        with recorder.recording(["mien.py"], Settings()):
            pass
        recorder.write(Report(interrupted=True))
    assert [each.target for each in read_report(Path("out/report.json")).kernels] == ["mien.py"]
    assert Path("out/report.json.previous").read_text() == before


def test_a_second_run_in_one_folder_is_refused_while_the_first_lasts(capsys):
    first = Recorder("out")
    with first.recording(["other.py"], Settings()):
        assert command("check", "-t", "mine.py", "--out", "out") == 2
    assert "another run is writing to out" in capsys.readouterr().err
    assert read_report(Path("out/report.json")).kernels[0].target == "other.py"
    first.close()


def test_the_files_of_bench_and_audit_are_known_again():
    Output(Path(shutil.copy(ROOT / "reports/h100/bench/bench.json", ".")), bench._MARK).write("")
    for _ in range(2):
        audit._save(Output(Path("audit.json"), audit._MARK), Settings(), [])
        mutants._write(Output(Path("mutants.json"), mutants._MARK), [], Settings(), True)
    assert json.loads(Path("mutants.json").read_text())["mutants"] == []
