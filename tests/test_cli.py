"""The command, as a user meets it: words, files and exit codes."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from oracle.cli import targets

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "oracle"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT}/tests/few_cases"}
NORM = """
import oracle

def norm(x, weight, eps):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

@oracle.kernel("qk_norm", head_sizes=[32], heads=[(2, 1)])
def {name}(q, k, q_weight, k_weight, eps):
    {first}
    return norm(q, q_weight, eps), norm(k, k_weight, eps)
"""


def source(name="normalise", first="pass"):
    return NORM.format(name=name, first=first)


def oracle(folder, *arguments):
    done = subprocess.run(
        [*COMMAND, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert "oracle/engine" not in done.stdout + done.stderr, "a traceback of ours"
    return done


def report_in(folder):
    return json.loads((folder / "reports/latest/report.json").read_text())


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """A folder in which a wrong kernel, with an awkward name and message, has been checked."""
    folder = tmp_path_factory.mktemp("user")
    (folder / "right.py").write_text(source())
    wrong = 'if len(q) > 4 and eps > 1e-4: raise ValueError("[red]\\x1b[2J")'
    (folder / "my kernel.py").write_text(source(first=wrong))
    done = oracle(folder, "check", "--target", "my kernel.py", "--effort", "quick", "--fail-fast")
    return folder, done


def test_help_imports_no_torch():
    code = "import sys, oracle, oracle.cli, oracle.pytest_plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT).returncode == 0


def test_a_finding_is_printed_as_plain_text_and_saved(found):
    folder, done = found
    assert done.returncode == 1
    assert "\x1b" not in done.stdout and r"[red]\x1b[2J" in done.stdout
    report = report_in(folder)
    (kernel,) = report["kernels"]
    assert report["format"] == 1
    assert (kernel["target"], kernel["name"], kernel["op"]) == (
        "my kernel.py",
        "normalise",
        "qk_norm",
    )
    assert (kernel["verdict"], kernel["mode"]) == ("fail", "hardware")
    case = json.loads((folder / "reports/latest" / kernel["findings"][0]["case_file"]).read_text())
    assert (case["format"], case["tokens"]) == (1, 5) and case["eps"] > 1e-4


def test_the_printed_command_replays_the_case_on_any_target(found):
    folder, done = found
    line = next(line for line in done.stdout.splitlines() if "Replay:" in line)
    _, _, replay, case = shlex.split(line)
    assert oracle(folder / "reports", replay, str(folder / case)).returncode == 1
    (folder / "mended.py").write_text(source() + source("other", first="1 / 0"))
    assert oracle(folder, replay, case, "--target", "mended.py").returncode == 0


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda case: json.dumps(case)[:50], "not valid JSON"),
        (lambda case: "[]", "not a case"),
        (lambda case: json.dumps(case | {"format": 2}), "upgrade"),
        (lambda case: json.dumps(case | {"op": "qknorm"}), "Did you mean 'qk_norm'?"),
        (lambda case: json.dumps(case | {"tokens": "five"}), "tokens should be int"),
        (lambda case: json.dumps(case | {"tokens": 6}), "no longer builds"),
        (lambda case: json.dumps(case | {"tokens": 10**12}), "outside the limits"),
    ],
)
def test_a_damaged_case_is_refused(found, tmp_path, damage, words):
    (saved,) = (found[0] / "reports/latest/cases").iterdir()
    (tmp_path / "case.json").write_text(damage(json.loads(saved.read_text())))
    done = oracle(found[0], "replay", str(tmp_path / "case.json"))
    assert done.returncode == 2
    assert words in done.stderr and "case.json" in done.stderr


BROKEN = {
    "syntax.py": ("def (", "SyntaxError"),
    "raises.py": ("1 / 0", "ZeroDivisionError"),
    "exits.py": ("raise SystemExit(0)", "exits when imported"),
    "dies.py": ("import os; os.abort()", "SIGABRT"),
    "empty.py": ("", "no kernel"),
    "extra.py": ("raise ModuleNotFoundError(name='jax')", "kernel-oracle[pallas]"),
    "op.py": (source().replace('"qk_norm"', '"qk_nrom"'), "Did you mean 'qk_norm'?"),
    "parameter.py": (source().replace("k_weight, eps):", "k_weight, esp):"), "Did you mean 'eps'?"),
    "kwargs.py": (source().replace("k_weight, eps):", "k_weight, **eps):"), "**eps"),
    "dtype.py": (
        source().replace("heads=", "dtypes=['float61'], heads="),
        "Did you mean 'float16'?",
    ),
    "layout.py": (source().replace("heads=", "layout='nhdd', heads="), "Did you mean 'nhd'?"),
    "size.py": (source().replace("[32]", "[10**9]"), "outside the limits"),
}


def test_each_target_that_does_not_load_says_why_and_stops_no_other(tmp_path):
    for name, (text, _) in {**BROKEN, "right.py": (source(), "")}.items():
        (tmp_path / name).write_text(text)
    names = [*BROKEN, "absent.py", "tirton", "right.py:normalize", "right.py"]
    done = oracle(tmp_path, "check", "--effort", "quick", *(f"--target={name}" for name in names))
    assert done.returncode == 2
    *broken, right = report_in(tmp_path)["kernels"]
    words = [words for _, words in BROKEN.values()] + ["no file", "'triton'?", "'normalise'?"]
    for kernel, expected in zip(broken, words, strict=True):
        assert kernel["verdict"] == "load_error"
        assert expected in kernel["reason"] and expected in done.stdout
    assert right["verdict"] == "pass"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--effort", "fast"], "quick, standard, deep"),
        (["--op", "attention"], "Did you mean"),
        (["--op", "cache_write"], "they have: qk_norm"),
        (["--jobs", "0"], "jobs must be"),
        (["--timeout", "0"], "timeout must be"),
        (["--out", "right.py/report"], "cannot write"),
    ],
)
def test_a_bad_flag_is_a_usage_error(found, flags, words):
    done = oracle(found[0], "check", "--target", "right.py", *flags)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_neither_the_cpu_nor_an_interpreter_stands_in_for_required_hardware(tmp_path):
    (tmp_path / "right.py").write_text(source())
    both = "--target", "right.py", "--target", "triton:qk_norm"
    done = oracle(tmp_path, "check", *both, "--require-hardware")
    assert done.returncode == 3
    assert {(k["verdict"], k["cases"]) for k in report_in(tmp_path)["kernels"]} == {("not_run", 0)}


def test_a_folder_and_a_module_are_targets(tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack/one.py").write_text(source("one"))
    (tmp_path / "pack/helper.py").write_text("from one import one")
    (tmp_path / "two.py").write_text(source("two"))
    done = oracle(tmp_path, "check", "--effort", "quick", "--target", "pack", "--target", "two:two")
    assert done.returncode == 0
    assert [kernel["name"] for kernel in report_in(tmp_path)["kernels"]] == ["one", "two"]


def test_a_script_can_check_its_own_kernel(tmp_path):
    script = source(first="q = q + 1") + "print(oracle.check(normalise, fail_fast=True).exit_code)"
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True
    )
    assert done.stdout == b"1\n"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_a_report_and_no_worker(tmp_path, stop):
    stall = "if len(q) == 9: open('stalled', 'w'); __import__('time').sleep(1000)"
    beside = source("beside", first=stall)
    (tmp_path / "slow.py").write_text(source(first=stall) + beside + source("never_reached"))
    arguments = [*COMMAND, "check", "--target", "slow.py", "--jobs", "2"]
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.DEVNULL
    ) as process:
        while not (tmp_path / "stalled").exists() and process.poll() is None:
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(stop)
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert workers and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    if stop == signal.SIGINT:
        report = report_in(tmp_path)
        assert process.returncode == 130 and report["interrupted"]
        verdicts = [kernel["verdict"] for kernel in report["kernels"]]
        assert verdicts == ["incomplete", "incomplete", "not_run"] and not report["errors"]


def test_a_terminal_gets_a_progress_bar(found):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "check", "--target", "right.py", "--effort", "quick", "--out", "tty"]
    environment = ENVIRONMENT | {"TERM": "xterm"}
    with subprocess.Popen(arguments, cwd=found[0], env=environment, stdout=theirs):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # the terminal closes with the command
            while chunk := os.read(ours, 4096):
                shown += chunk
    assert b"/48" in shown and b"PASS" in shown


def test_targets_says_how_each_runs_and_what_would_enable_the_rest(tmp_path):
    pytest.importorskip("triton")
    listing = oracle(tmp_path, "targets", "triton:qk_norm", "xla").stdout
    assert ("hardware" if torch.cuda.is_available() else "interpreted") in listing
    assert "ci/xla-env.sh" in listing


def test_targets_lists_every_built_in_one(monkeypatch, capsys):
    monkeypatch.setattr(targets, "preview", lambda spec: (True, []))
    targets.targets()
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[0] != " "]
    assert {"triton", "cuda", "pallas", "xla", "vllm", "sglang", "torch", "ipex"} <= set(listed)


def test_the_plugin_makes_a_test_of_each_law_only_when_asked(found):
    def pytest_in(*flags):
        plugin = ["-p", "no:oracle", "-p", "oracle.pytest_plugin", "-p", "no:cacheprovider"]
        command = [sys.executable, "-m", "pytest", *plugin, "-v", "--oracle-out=plugin", *flags]
        alone = ENVIRONMENT | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=found[0], env=alone, capture_output=True, text=True)

    assert pytest_in().returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    done = pytest_in(
        "--oracle-target=right.py", "--oracle-target=my kernel.py", "--oracle-effort=quick"
    )
    assert "right.py:normalise[second call] PASSED" in done.stdout
    assert "my kernel.py:normalise[matches the reference] FAILED" in done.stdout
    assert "Smallest case: 5 tokens" in done.stdout
    assert "no file" in pytest_in("--oracle-target=absent.py").stdout
