"""`oracle check --watch` shows, after each save, the verdict on the files as they are then."""

import json
import os
import py_compile
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from oracle.watch.changes import Changes, contents
from oracle.watch.files import drop_bytecode
from tests.test_cli import COMMAND, ENVIRONMENT, source

IDLE = "Watching for a save"
HELPER = "def look(q):\n    assert len(q) < {most}\n"


def save(path, text, same_time=False):
    """As editors do: by renaming a new file. Python's bytecode goes by the time and the size."""
    draft = path.with_name(".draft")
    draft.write_text(text)
    if same_time:
        os.utime(draft, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    draft.replace(path)


def until(process, words):
    shown = ""
    while words not in shown:
        line = process.stdout.readline()
        assert line, shown
        shown += line
    return shown


def test_each_save_is_checked_and_what_has_not_changed_is_kept(tmp_path):
    helper, folder = tmp_path / "helper.py", tmp_path / "kernels"
    folder.mkdir()
    helper.write_text("def look(q:\n")
    (folder / "mine.py").write_text("import helper\n" + source("mine", "helper.look(q)"))
    (folder / "other.py").write_text(source("other"))
    environment = {x: y for x, y in ENVIRONMENT.items() if x != "PYTHONDONTWRITEBYTECODE"}
    with subprocess.Popen(
        [*COMMAND, "check", "--watch", "--target", "kernels", "--jobs", "2"],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            shown = until(process, IDLE)
            assert "SyntaxError" in shown and "PASS  kernels/other.py" in shown

            save(helper, HELPER.format(most="3.0"))
            shown = until(process, IDLE)
            assert "FAIL  kernels/mine.py" in shown and shown.count("Not searched again") == 1

            save(helper, HELPER.format(most="9e9"), same_time=True)
            shown = until(process, IDLE)
            assert shown.index("GONE  mine") < shown.index("PASS") and "FAIL" not in shown
            report = json.loads((tmp_path / "reports/latest/report.json").read_text())
            assert [each["verdict"] for each in report["kernels"]] == ["pass", "pass"]

            save(helper, "import os\ndef look(q):\n    os.abort()\n")
            assert "SIGABRT" in until(process, "killed the process")

            save(helper, "import time\ndef look(q):\n    time.sleep(1000)\n")
            until(process, "Changed: helper.py")
            save(helper, HELPER.format(most="9e9"))
            (folder / "new.py").write_text(source("new"))
            assert "FAIL" not in until(process, "3 pass")
            until(process, IDLE)
            workers = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0 and workers and not psutil.wait_procs(workers, timeout=20)[1]


def test_a_file_that_was_saved_before_it_was_heard_of_has_changed(tmp_path):
    changes = Changes()
    changes.add([tmp_path], contents)
    (tmp_path / ".helper.py.swp").touch()
    assert not changes.seen()
    (tmp_path / "kernel.cu").touch()
    changes.add([tmp_path / "kernel.cu"])
    assert changes.restart() == {tmp_path, tmp_path / "kernel.cu"} and not changes.seen()


def test_tritons_hash_follows_a_constant_of_another_module(tmp_path):
    pytest.importorskip("triton")
    script = """
        import types, triton, triton.language as tl
        from oracle.runtimes.triton_hash import hash_every_constant
        hash_every_constant(triton.runtime.jit)
        sizes = types.ModuleType("sizes")
        def fill(x):
            tl.store(x, sizes.PAGE)
        keys = []
        for page in (16, 32, 16):
            sizes.PAGE = tl.constexpr(page)
            keys.append(triton.runtime.JITFunction(fill).cache_key)
        assert keys[0] == keys[2] != keys[1]
    """
    (tmp_path / "keys.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, tmp_path / "keys.py"], env=ENVIRONMENT, check=True)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_bytecode_is_dropped_wherever_python_keeps_it(tmp_path, monkeypatch, elsewhere):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "cache") if elsewhere else None)
    (helper := tmp_path / "helper.py").write_text("")
    compiled = Path(py_compile.compile(str(helper)))
    assert compiled.exists()
    drop_bytecode(helper)
    assert not compiled.exists()
