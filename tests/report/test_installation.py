"""A generated workflow installs the oracle from where it really is, and guards other runners."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from oracle.report.gate import installation
from tests.report.sample import command

pytestmark = pytest.mark.usefixtures("project")
SOURCE = "git+https://example.org/us/kernel-oracle@0123abc"
ROW = '[[row]]\ntarget = "mine.py"\nmode = "interpreted"\n'


def generate(settings="", row=ROW, out="flow.yml"):
    Path("matrix.toml").write_text(f"[workflow]\n{settings}\n{row}")
    return command("workflow", "--matrix", "matrix.toml", "--out", out)


def jobs():
    return list(yaml.safe_load(Path("flow.yml").read_text())["jobs"].values())


def installs(job):
    """What a real shell gives pip."""
    for step in job["steps"]:
        if step.get("name", "").startswith("Install"):
            script = 'pip() { echo "$@"; }\n' + step["run"]
            environment = os.environ | step.get("env", {})
            said = subprocess.check_output(["bash", "-euc", script], env=environment, text=True)
            yield from said.splitlines()


def test_each_job_installs_the_oracle_and_a_row_also_the_users_package(monkeypatch):
    monkeypatch.setattr(installation, "of_this_copy", lambda: SOURCE)
    Path("pyproject.toml").write_text("[tool.ruff]\n")
    assert generate() == 0
    row, gate = jobs()
    assert list(installs(row)) == list(installs(gate)) == [f"install {SOURCE}"]
    Path("pyproject.toml").write_text("[project]\n")
    assert list(installs(row)) == [f"install {SOURCE}", "install ."]
    assert generate('oracle = "wheels/o.whl"\ninstall = "pip install -e ."') == 0
    assert list(installs(jobs()[0])) == ["install wheels/o.whl", "install -e ."]
    assert "merge_group" in yaml.safe_load(Path("flow.yml").read_text())[True]  # YAML's `on`


@pytest.mark.parametrize(
    "settings",
    [
        'oracle = "kernel-oracle"',
        'oracle = "Kernel_Oracle[triton]==0.1"',
        'install = "pip install . kernel-oracle"',
    ],
)
def test_a_workflow_that_would_not_install_this_oracle_is_refused(monkeypatch, capsys, settings):
    monkeypatch.setattr(installation, "of_this_copy", lambda: None)
    assert generate(settings) == 2 and not Path("flow.yml").exists()
    assert 'set oracle = "git+https' in capsys.readouterr().err


@pytest.mark.parametrize("settings", ["", "install = \"pip install -e '.[dev]'\""])
def test_a_copy_that_no_runner_can_reach_is_named_by_a_variable(monkeypatch, capsys, settings):
    monkeypatch.setattr(installation, "of_this_copy", lambda: None)
    assert generate(settings) == 0 and "ORACLE_SOURCE" in capsys.readouterr().err
    (step,) = [step for step in jobs()[0]["steps"] if step.get("name") == "Install the oracle"]
    assert step["env"] == {"ORACLE_SOURCE": "${{ vars.ORACLE_SOURCE }}"}
    given = step | {"env": {"ORACLE_SOURCE": SOURCE}}
    assert list(installs({"steps": [given]})) == [f"install {SOURCE}"]
    with pytest.raises(subprocess.CalledProcessError):
        list(installs({"steps": [step | {"env": {"ORACLE_SOURCE": ""}}]}))


def test_the_source_is_what_pip_noted_without_its_secrets(project, tmp_path_factory):
    def source(url, **fields):
        return installation.of_direct_url(json.dumps({"url": url, **fields}))

    commit = {"vcs": "git", "commit_id": "0123abc", "requested_revision": "main"}
    assert source("https://me:token@example.org/us/kernel-oracle", vcs_info=commit) == SOURCE
    assert source("https://example.org/o.whl", archive_info={}) == "https://example.org/o.whl"
    assert source((project / "my wheels/o.whl").as_uri()) == "./my wheels/o.whl"
    assert installation.of_direct_url(None) is None
    clone = tmp_path_factory.mktemp("clone")

    def git(line):
        return subprocess.check_output(["git", *line.split()], cwd=clone, text=True).strip()

    assert source(clone.as_uri()) is None
    git("init -q")
    git("-c user.name=a -c user.email=a@example.org commit -q --allow-empty -m first")
    git("remote add origin /a/folder")
    assert source(clone.as_uri()) is None
    git("remote set-url origin git@example.org:us/kernel-oracle")
    assert source(clone.as_uri()) == SOURCE.replace("0123abc", git("rev-parse HEAD"))


@pytest.mark.parametrize(
    ("labels", "guarded"),
    [
        (["our-big-box"], True),
        (["ubuntu-big-box"], True),
        (["ubuntu-latest", "gpu"], True),
        (["ubuntu-24.04-arm"], False),
    ],
)
def test_every_runner_that_is_not_githubs_is_kept_from_forks(labels, guarded):
    assert generate('oracle = "."', f"{ROW}runner = {json.dumps(labels)}") == 0
    assert ("head.repo.full_name == github.repository" in jobs()[0].get("if", "")) == guarded


def test_a_row_that_only_compiles_asks_for_just_that():
    assert generate('oracle = "."', ROW.replace("interpreted", "compiled only")) == 0
    assert "--compile-only" in Path("flow.yml").read_text()


def test_a_workflow_replaces_only_a_generated_one():
    assert generate('oracle = "."') == generate('oracle = "./other"') == 0
    assert "./other" in Path("flow.yml").read_text()
    Path("flow.yml").write_text("name: mine\n")
    assert generate('oracle = "."') == 2 and Path("flow.yml").read_text() == "name: mine\n"
    assert generate('oracle = "."', out="matrix.toml") == 2
    assert ROW in Path("matrix.toml").read_text()
