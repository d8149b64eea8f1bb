"""Evidence goes stale with all that a kernel is made of, and with nothing that a run leaves."""

import base64
import contextlib
import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

import oracle
from oracle.core import digests
from oracle.report.digests import stale
from tests.report.sample import command

KERNEL = """
import ctypes, importlib.util, json, os, pathlib, subprocess, sys, tempfile
import oracle as ko

here = pathlib.Path(__file__).parent
sys.path.insert(0, str(here.parent / "env/site-packages"))
import engine, mykern
spec = importlib.util.spec_from_file_location("impl", here / "_by_path.py")
spec.loader.exec_module(importlib.util.module_from_spec(spec))
json.loads((here / "tuning.json").read_text())
(here.parent.parent / "machine.json").read_text()
(here / "autotune.json").read_text()
if (here / "libouter.so").exists():
    ctypes.CDLL(str(here / "libouter.so"))
subprocess.run([sys.executable, "-SB", "_tool.py", "--table=table.txt"], cwd=here, check=True)
os.system(f"cat '{here}/shell input.txt' > {here}/made.txt; {here}/program")
(here / "made.txt").read_text()
with tempfile.NamedTemporaryFile() as scratch:
    open(scratch.name).close()
os.chdir("/")

@ko.kernel("tpu_max_seqs")
def f(max_model_len, page_size):
    (here / "kv_cache/lazy.txt").read_text()
    (here / "autotune.json").write_text(str(page_size))
    with (here / "calls.log").open("a") as log:
        log.write("called")
    return 2**17 // -(-max_model_len // page_size)
"""
READ = [
    *("lib/_by_path.py", "lib/tuning.json", "lib/kv_cache/lazy.txt", "lib/_tool.py"),
    *("lib/_part.py", "lib/table.txt", "lib/shell input.txt", "lib/program"),
    *("src/mykern/__init__.py", "../machine.json"),
]
LEFT = ["lib/autotune.json", "lib/made.txt", "lib/calls.log", "lib/unread.txt"]
SITE = Path("env/site-packages")


def put(name, text="1\n"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def install(site, name, version="1.0", text="1\n", origin=None, binary="a"):
    """As pip leaves it."""
    for old in site.glob(f"{name}-*"):
        shutil.rmtree(old)
    files = {f"{name}/__init__.py": text, f"{name}/_C.so": binary}
    lines = []
    for file, contents in files.items():
        put(site / file, contents)
        digest = base64.urlsafe_b64encode(hashlib.sha256(contents.encode()).digest()).decode()
        lines.append(f"{file},sha256={digest.rstrip('=')},{len(contents)}\r\n")
    info = site / f"{name}-{version}.dist-info"
    put(info / "RECORD", "".join(lines))
    if origin:
        put(info / "direct_url.json", json.dumps({"url": origin.as_uri(), "dir_info": {}}))


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("evidence") / "project"
    root.mkdir()
    with contextlib.chdir(root):
        for name in [*READ, *LEFT]:
            put(name)
        put("lib/kernel.py", KERNEL)
        put("lib/_tool.py", "import _part\n")
        put("lib/helper.py", "print(end='')\n")
        put("lib/program", "#!/bin/sh\n")
        Path("lib/program").chmod(0o755)
        put(".gitignore", "*.so\n")
        subprocess.run(["git", "init", "-q"], check=True)
        if shutil.which("cc"):
            build = "echo 'int f(){return 1;}' | cc -shared -fPIC -xc - -o lib/libinner.so &&"
            build += " echo 'int f(); int g(){return f();}' | cc -shared -fPIC -xc - -Llib -linner"
            subprocess.run(
                f"{build} -Wl,-rpath,'$ORIGIN' -o lib/libouter.so", shell=True, check=True
            )
        install(SITE, "mykern", origin=root)
        install(SITE, "engine", text="import support\n")
        install(SITE, "support")
        report = oracle.check("lib", effort="quick", jobs=1, out="out")
    assert report.passed
    return root, report


@pytest.fixture
def why(checked, monkeypatch):
    """Why the evidence is stale, in a project that is put back afterwards."""
    root, report = checked
    monkeypatch.chdir(root)
    kept = root.parent.with_name("kept")
    shutil.copytree(root.parent, kept)
    assert stale(report, report.kernels[0], root) is None
    yield lambda **flags: stale(report, report.kernels[0], root, **flags) or ""
    shutil.rmtree(root.parent)
    kept.rename(root.parent)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """The gate is on another machine, with this folder of packages."""
    monkeypatch.setenv("GITHUB_JOB", "another job")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", READ)
def test_each_file_that_was_opened_or_run_counts(why, name):
    put(name, "2\n")
    assert f"{Path(name).name} has changed" in why()


@pytest.mark.parametrize("name", ["lib/libouter.so", "lib/libinner.so"])
def test_a_library_and_what_it_links_count_where_they_were_built(why, program, name, monkeypatch):
    program("cc")
    put(name, "rebuilt")
    assert f"{name} has changed" in why()
    monkeypatch.setenv("GITHUB_JOB", "another job")
    assert not why()
    put(".gitignore", "")
    assert f"{name} has changed" in why()


def test_what_the_run_wrote_or_never_read_does_not_count(why):
    for name in LEFT:
        put(name, "2\n")
    assert not why()


@pytest.mark.parametrize("name", ["mykern", "engine", "support"])
def test_a_package_counts_by_its_version_and_its_record(why, name):
    install(SITE, name, version="1.1")
    assert f"{name} has changed since the run: it was 1.0, and is 1.1" in why()
    install(SITE, name, text="2\n")
    assert f"{name} has changed" in why()
    shutil.rmtree(SITE / f"{name}-1.0.dist-info")
    assert f"{name} was checked, and is no longer installed" in why()


def test_an_edit_in_place_of_a_package_under_test_counts(why):
    put(SITE / "engine/__init__.py", "2\n")
    assert "engine has changed" in why()


def test_another_machine_need_only_agree_on_the_packages_under_test(checked, why, elsewhere):
    assert "library:torch" in checked[1].kernels[0].sources
    shutil.rmtree("env")
    Path("../machine.json").unlink()
    assert not why()
    for name in ("torch", "support"):
        install(elsewhere, name, version="9.9")
    install(elsewhere, "mykern", version="1.0+cpu", binary="another build")
    assert not why()
    install(elsewhere, "engine", version="2.0")
    assert "engine has changed" in why() and not why(pinned=True)
    put("src/mykern/__init__.py", "2\n")
    assert "src/mykern/__init__.py has changed" in why(pinned=True)


def test_a_check_of_a_folder_vouches_for_its_other_files_as_they_were(why, capsys):
    put("matrix.toml", '[[row]]\ntarget = "lib"\nmode = "hardware"\ndevice = "CPU"\n')
    assert command("gate", "--matrix", "matrix.toml", "out") == 0
    put("lib/helper.py", "f = declare(g)\n")
    assert command("gate", "--matrix", "matrix.toml", "out") == 1
    assert "saw it as it is (lib/helper.py)" in capsys.readouterr().out


def test_a_change_to_the_ops_own_checks_counts(why, monkeypatch):
    monkeypatch.setattr(digests, "of_op", lambda op: "another")
    assert "checks of tpu_max_seqs have changed" in why()
