"""The workflow runs what the matrix demands, and a matrix's words stay words in it."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from oracle.report.gate.matrix import read_matrix
from oracle.report.gate.workflow import workflow
from tests.report.sample import command

ROOT = Path(__file__).parents[2]
NAME = """it's "${{ secrets.TOKEN }}": #1 $(touch hit) `touch hit`; é 🔥"""
MATRIX = f"""
[workflow]
install = "pip install ./oracle.whl"

[[row]]
name = {json.dumps(NAME, ensure_ascii=False)}
target = {json.dumps(NAME + ".py", ensure_ascii=False)}
mode = "interpreted"
ops = ["qk_norm", "rope"]
known = "my known.toml"
shards = 3
install = '''
pip install triton
echo "done: yes"
'''

[[row]]
name = "Gate"
target = "mine.py"
kernels = ["a", "b"]
mode = "hardware"
effort = "deep"

[[row]]
name = "gate!"
target = "mine.py"
mode = "hardware"
device = "TPU v5*"
required = false

[[row]]
name = "日本"
target = "mine.py"
mode = "hardware"
device = "CPU"
runner = ["big: '${{{{ x }}}}' #"]
"""


@pytest.fixture
def jobs(project):
    Path("my matrix.toml").write_text(MATRIX)
    assert command("workflow", "--matrix", "my matrix.toml", "--out", "flows/oracle.yml") == 0
    return list(yaml.safe_load(Path("flows/oracle.yml").read_text())["jobs"].items())


def evaluated(text):
    """As GitHub reads it. The only expression allowed is the one that stands for a dollar sign."""
    pieces = text.replace("${{ matrix.shard }}", "2").split("${{ '$' }}")
    assert not any("${{" in piece for piece in pieces)
    return "$".join(pieces)


def calls(job):
    """The arguments that a real shell gives `oracle` in each step."""
    for step in job["steps"]:
        if step.get("name") in ("Check", "Gate"):
            variables = {key: evaluated(value) for key, value in step.get("env", {}).items()}
            script = 'oracle() { printf "%s\\n" "$@"; }\n' + evaluated(step["run"])
            environment = os.environ | variables | {"GITHUB_STEP_SUMMARY": "summary"}
            said = subprocess.check_output(["bash", "-euc", script], env=environment, text=True)
            yield said.splitlines()


def test_each_row_is_checked_as_it_demands(jobs):
    first, gpu, *_, gate = (job for _, job in jobs)
    assert evaluated(first["name"]) == NAME
    assert first["strategy"]["matrix"] == {"shard": [1, 2, 3]}
    check = ["check", "--target", f"{NAME}.py", "--known", "my known.toml"]
    assert list(calls(first)) == [
        [*check, "--op", op, "--out", f"oracle-reports/{number}", "--shard", "2/3"]
        for number, op in enumerate(["qk_norm", "rope"], 1)
    ]
    assert [shlex.join(call) for call in (*calls(gpu), *calls(gate))] == [
        "check --target mine.py:a --target mine.py:b --effort deep --require-hardware"
        " --out oracle-reports",
        "gate --matrix 'my matrix.toml' --summary summary oracle-reports",
    ]
    assert not Path("hit").exists()
    installs = [step["run"] for step in first["steps"] if "Install" in step.get("name", "")]
    assert installs == ["pip install ./oracle.whl", 'pip install triton\necho "done: yes"']


def test_accelerators_get_labelled_runners_and_the_gate_waits_for_all(jobs):
    hosted, gpu, tpu, named, gate = (job for _, job in jobs)
    assert hosted["runs-on"] == gate["runs-on"] == "ubuntu-latest"
    labels = [
        json.loads(job["runs-on"][len("${{ fromJSON('") : -len("') }}")].replace("''", "'"))
        for job in (gpu, tpu, named)
    ]
    assert labels == [["self-hosted", "gpu"], ["self-hosted", "tpu"], ["big: '${{ x }}' #"]]
    assert "full_name == github.repository" in gpu["if"] and named["if"] == gpu["if"]
    assert "if" not in hosted and tpu["if"] == "inputs.optional" and tpu["continue-on-error"]
    assert gate["needs"] == [name for name, _ in jobs[:-1]] and gate["if"] == "always()"


def test_ours_is_what_the_matrix_gives():
    generated = workflow(read_matrix(ROOT / "ci/matrix.toml", ()), "ci/matrix.toml")
    assert (ROOT / "ci/workflow.yml").read_text() == generated


@pytest.mark.usefixtures("jobs")
def test_actionlint_finds_nothing(program):
    files = [ROOT / "ci/workflow.yml", "flows/oracle.yml"]
    done = subprocess.run([program("actionlint"), *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
