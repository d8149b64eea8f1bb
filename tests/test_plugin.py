"""The exit code of pytest, and the report that it leaves, however the run goes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oracle.core.results import MATCHES, Report
from oracle.pytest_plugin.items import failure_text
from oracle.report.files import read_report
from tests.report.sample import finding, kernel, save

ROOT = Path(__file__).parents[1]
KERNELS = """
import oracle
from oracle.runtimes import compiled

@oracle.kernel("tpu_max_seqs")
def rare(max_model_len, page_size):
    wrong = (max_model_len, page_size) == (77777, 3)
    return 0 if wrong else 2**17 // -(-max_model_len // page_size)

@oracle.kernel("rms_norm", device="cuda")
def on_gpu(x, weight, eps):
    return x

@oracle.kernel("qk_norm", head_sizes=[32])
def compiles(q, k, q_weight, k_weight):
    compiled.launch_skipped()
"""
OWN_TESTS = """
import pytest

def test_plain(): pass

@pytest.mark.skip
def test_later(): pass

@pytest.mark.gpu
@pytest.mark.skip
def test_on_gpu(): pass
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, few_cases):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("mine.py").write_text(KERNELS)
    Path("test_own.py").write_text(OWN_TESTS)


def run(*flags):
    command = [sys.executable, "-m", "pytest", "-p", "oracle.pytest_plugin", "--oracle-out=out"]
    done = subprocess.run(
        [*command, "--oracle-effort=quick", *flags], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "code"),
    [(["-m", "gpu"], 1), (["-k", "later or gpu"], 0), (["-k", "later", "-m", "not gpu"], 0)],
)
def test_without_a_target_only_skipped_gpu_tests_change_the_exit_code(flags, code):
    assert run(*flags)[0] == code and not Path("out").exists()


def test_no_value_checked_is_no_pass_under_xdist_and_beside_tests_that_pass():
    targets = ["--oracle-target=mine.py:on_gpu", "--oracle-target=mine.py:compiles"]
    code, printed = run("-p", "xdist", "-n1", *targets)
    assert code == 1 and "1 passed, 4 skipped" in printed and "no value of any" in printed, printed


def test_compiling_passes_if_that_is_asked_for():
    code, printed = run("--oracle-target=mine.py:compiles", "--oracle-compile-only")
    assert code == 0 and read_report(Path("out/report.json")).passed, printed


def test_a_saved_case_runs_first_under_another_spelling_of_its_target():
    case = {"format": 1, "op": "tpu_max_seqs", "target": "mine.py", "kernel": "rare"}
    case |= {
        "law": MATCHES,
        "dtype": "int64",
        "max_seqs": 1,
        "max_model_len": 77777,
        "page_size": 3,
    }
    case |= {"kv_heads": 1, "head_size": 1, "bits": 32}
    Path("out/cases").mkdir(parents=True)
    Path("out/cases/mine.json").write_text(json.dumps(case))
    code, printed = run("--oracle-target=./mine.py:rare")
    assert code == 1 and "77777" in printed.replace(",", ""), printed
    assert read_report(Path("out/report.json")).kernels[0].verdict == "fail"


def test_a_run_that_is_killed_in_its_first_test_leaves_no_older_pass():
    path = save("out", [kernel("rare")])
    Path("conftest.py").write_text("import os\ndef pytest_runtest_call(): os.kill(os.getpid(), 9)")
    assert run("--oracle-target=mine.py:rare", "-k", "rare")[0] == -9
    report = read_report(path)
    assert report.interrupted
    assert [(each.name, each.verdict) for each in report.kernels] == [("rare", "not_run")]


def test_a_load_error_is_recorded_and_a_mistyped_flag_is_not():
    path = save("out", [kernel("rare")])
    assert run("--oracle-target=mine.py", "--oracle-known=typo")[0] == 2
    assert read_report(path).passed
    Path("mine.py").write_text("raise ImportError('after an upgrade')")
    assert run("--oracle-target=mine.py")[0] == 2
    assert read_report(path).kernels[0].verdict == "load_error"


def test_a_foreign_report_is_refused():
    Path("out").mkdir()
    Path("out/report.json").write_text("{}")
    code, printed = run("--oracle-target=mine.py")
    assert code == 2 and "out/report.json was not written by" in printed


@pytest.mark.parametrize(
    ("verdict", "new", "word"), [("fail", [finding()], "FAIL"), ("incomplete", [], "INCOMPLETE")]
)
def test_a_failure_begins_with_what_is_new(verdict, new, word):
    failed = kernel(verdict=verdict, findings=[finding(known="It is old."), *new])
    assert failure_text(failed, Report(), Path("out")).startswith(word)
