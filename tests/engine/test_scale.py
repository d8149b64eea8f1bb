"""A run may be split, prolonged, resumed or moved to another environment, and says the same."""

import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from dataclasses import replace
from pathlib import Path
from threading import Barrier, Thread

import pytest

import oracle
from oracle.core import digests
from oracle.core.results import MATCHES, STREAM_ORDER, KernelReport
from oracle.engine import run
from oracle.engine.excuses import Excuses
from oracle.engine.finder import KernelFinder
from oracle.engine.fork_server import ForkServer
from oracle.engine.listener import Listener
from oracle.engine.settings import Settings
from oracle.engine.worker import hygiene
from oracle.engine.worker.turns import shares_of
from oracle.engine.worker_pool import WorkerPool, in_order
from oracle.report.digests import stale
from oracle.report.files import read_report
from oracle.report.merge import merged
from tests.engine.lighter import CASES

KERNELS = Path(__file__).with_name("scaled_kernels.py")
ROOT = KERNELS.parents[2]
GATEWAY = """
import socket, sys
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
socketserver.startserver(socket.socket(fileno=int(sys.argv[1])), loop=False)
"""


def essence(report):
    """All but times, where the files went, and the packages, whose place is a relative path."""
    (kernel,) = report.kernels
    findings = [(f.cause, f.trial, f.headline, f.known) for f in kernel.findings]
    sources, reached = digests.files(kernel.sources), sorted(kernel.reached)
    return replace(kernel, seconds=0, findings=findings, reached=reached, sources=sources)


@pytest.mark.parametrize("name", ["needs_dense", "raises_on_seven", "only_compiles"])
def test_shards_add_up_to_the_whole(search, name):
    whole = search(f"{KERNELS}:{name}")
    shards = [search(f"{KERNELS}:{name}", shard=f"{i}/3") for i in (1, 2, 3)]
    assert [each.shard for each in shards] == ["1/3", "2/3", "3/3"]
    assert all(0 < each.kernels[0].cases < whole.kernels[0].cases for each in shards)
    assert essence(merged(shards)) == essence(whole)


def test_what_no_shard_judged_stays_in_the_merged_report():
    counts = {"laws": {MATCHES: 9, STREAM_ORDER: 0}, "configurations": {"a": 9, "b": 0}}
    kernel = KernelReport("mine.py", "mine", cases=9, **counts)
    (whole,) = merged([replace(run.new_report(Settings()), kernels=[kernel])] * 2).kernels
    assert whole.laws == {MATCHES: 18, STREAM_ORDER: 0}
    assert whole.configurations == {"a": 18, "b": 0}


def test_a_shard_without_cases_is_no_pass(search):
    assert search(f"{KERNELS}:right", shard="900/900").kernels[0].verdict == "not_run"


def test_pytest_on_workers_behind_sockets_gives_the_whole_report(search, tmp_path):
    target = f"{KERNELS}:raises_on_seven"
    known = tmp_path / "known.toml"
    entry = "cause = 'raises-keyerror'\nwhen = { tokens = 7 }\nreason = 'why'"
    known.write_text(f"[[known]]\ntarget = '{KERNELS}'\n{entry}")
    with contextlib.ExitStack() as stack:
        gateways, environment = [], {**os.environ, "PYTHONPATH": str(ROOT)}
        for _ in range(2):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [sys.executable, "-c", GATEWAY, str(listener.fileno())]
            server = subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment)
            stack.callback(server.wait)
            stack.callback(server.kill)
            gateways += ["--tx", f"socket=127.0.0.1:{listener.getsockname()[1]}//chdir={tmp_path}"]
        flags = [f"--oracle-target={target}", "--oracle-effort=quick", f"--oracle-known={known}"]
        flags += [f"--oracle-out={tmp_path}"]
        command = [sys.executable, "-m", "pytest", "--dist", "load", *gateways, *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "xfailed" in done.stdout, done.stdout + done.stderr
    report = read_report(tmp_path / "report.json")
    assert report.scope is None
    assert essence(report) == essence(search(target, known=known))
    assert (tmp_path / report.kernels[0].findings[0].case_file).exists()


def test_time_goes_on_past_the_plan_with_new_cases(search):
    assert search(f"{KERNELS}:right", time=0.001).kernels[0].cases == CASES
    with ForkServer() as fork_server:
        (kernel,) = KernelFinder(fork_server, Settings(effort="quick")).candidates(
            [f"{KERNELS}:right"]
        )

        def draws(worker):
            for index in (100 + lap * CASES for lap in (0, 1, 2, 1)):
                yield worker.ask.draw(index)

        first, second, third, again = in_order(kernel.spec, iter([draws]), 1)
    assert first != second != third and second == again


def test_a_timed_search_ends_at_its_first_finding_past_the_plan(search, tmp_path):
    (tmp_path / "late.py").write_text(
        "from tests.engine.scaled_kernels import norm_kernel, right\n"
        "@norm_kernel\ndef late(q, k, q_weight, k_weight):\n"
        "    with open(__file__ + '.calls', 'a') as calls:\n"
        f"        assert calls.write('.') + calls.tell() < {3 * CASES}\n"
        "    return right(q, k, q_weight, k_weight)\n"
    )
    (kernel,) = search(tmp_path / "late.py", jobs=1, time="1h", fail_fast=True).kernels
    assert kernel.verdict == "fail" and kernel.cases > CASES


def test_saved_failures_run_first_and_change_no_count(search, tmp_path):
    target, out = tmp_path / "mine.py", tmp_path / "out"
    target.write_text("from tests.engine.scaled_kernels import raises_on_seven as mine")
    first = search(target, out, fail_fast=True).kernels[0]
    (out / "cases" / "torn.json").write_text("{")
    second = search(target, out, fail_fast=True, seed=5).kernels[0]
    assert first.cases > second.cases == 1
    assert second.findings[0].trial == first.findings[0].trial
    target.write_text("from tests.engine.scaled_kernels import right as mine")
    mended = search(target, out).kernels[0]
    assert (mended.verdict, mended.cases) == ("pass", CASES)


def test_workers_are_dealt_out_over_the_gpus():
    together = Barrier(4)

    def gpu(worker):
        together.wait()
        yield worker.run(worker.ask.draw(0)).message

    with ForkServer() as fork_server:
        (kernel,) = KernelFinder(fork_server, Settings(jobs=4)).candidates(
            [f"{KERNELS}:names_its_gpu"]
        )
        seen = in_order(replace(kernel.spec, gpus=("2", "5")), iter([gpu] * 4), 4)
        assert sorted(seen) == ["2", "2", "5", "5"]


@pytest.mark.parametrize(("rocm", "gpus"), [("6.4", ["2", "5"]), (None, ["0", "1"])])
def test_on_rocm_the_gpus_are_those_that_hip_names(monkeypatch, rocm, gpus):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,5")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr("torch.version.hip", rocm)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "one model")
    assert hygiene.same_gpus() == gpus
    assert os.environ[hygiene.visible_devices()] == ",".join(gpus)


@pytest.mark.parametrize(("name", "copes"), [("needs_dense", False), ("takes_any_strides", True)])
def test_what_is_waived_is_measured_and_is_no_finding(search, name, copes):
    (kernel,) = search(f"{KERNELS}:{name}").kernels
    assert (kernel.verdict, kernel.tolerates) == ("pass", {"dense_inputs": copes})


def test_a_kernel_that_is_only_compiled_says_so_and_can_fail(search, tmp_path):
    unasked = search(f"{KERNELS}:only_compiles")
    assert unasked.exit_code == 3 and "--compile-only" in unasked.kernels[0].reason
    (kernel,) = search(f"{KERNELS}:only_compiles", compile_only=True).kernels
    assert (kernel.verdict, kernel.mode, kernel.compiled_for) == (
        "pass",
        "compiled only",
        ["sm_90"],
    )
    assert list(kernel.laws) == ["compiles"]
    (broken,) = search(f"{KERNELS}:does_not_compile", tmp_path).kernels
    assert (broken.verdict, broken.mode) == ("fail", "compiled only")
    (again,) = oracle.replay(tmp_path / broken.findings[0].case_file).kernels
    assert (again.verdict, again.mode) == ("fail", "compiled only")


@pytest.mark.parametrize("edited", ["mine.py", "helper.py", "lazy.py", "cuda/k.cu", "cuda/k.cuh"])
def test_a_report_goes_stale_with_any_file_of_the_kernel(search, tmp_path, edited):
    files = {
        "mine.py": "import helper\nfrom tests.engine.scaled_kernels import norm_kernel, right\n"
        "@norm_kernel\ndef mine(q, k, q_weight, k_weight):\n"
        "    import lazy\n    return right(q, k, q_weight, k_weight)\n",
        "helper.py": "import pathlib\n(pathlib.Path(__file__).parent / 'cuda/k.cu').read_text()\n",
        **dict.fromkeys(["lazy.py", "cuda/k.cu", "cuda/k.cuh", "unrelated.py"], "\n"),
    }
    (tmp_path / "cuda").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    report = search(tmp_path / "mine.py", shard="1/50")
    (tmp_path / "unrelated.py").write_text("# changed\n")
    (tmp_path / edited).write_bytes(files[edited].replace("\n", "\r\n").encode())
    assert stale(report, report.kernels[0], tmp_path) is None
    (tmp_path / edited).write_text(files[edited] + "# changed\n")
    assert edited in stale(report, report.kernels[0], tmp_path)
    assert "checks" in stale(replace(report, checks="0"), report.kernels[0], tmp_path)


def test_a_file_that_a_refused_call_imported_is_a_source(search, tmp_path):
    (tmp_path / "lazy.py").write_text("calls = []\n")
    (tmp_path / "mine.py").write_text(
        "import oracle\nfrom tests.engine.scaled_kernels import norm_kernel, right\n"
        "@norm_kernel\ndef mine(q, k, q_weight, k_weight):\n"
        "    import lazy\n    lazy.calls.append(1)\n"
        "    if len(lazy.calls) == 1:\n        raise oracle.Unsupported\n"
        "    return right(q, k, q_weight, k_weight)\n"
    )
    sources = search(tmp_path / "mine.py", shard="1/50").kernels[0].sources
    assert "lazy.py" in {Path(name).name for name in digests.files(sources)}


def test_a_compilers_temporary_files_are_no_sources(search, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib, tempfile\nfrom tests.engine.scaled_kernels import right\n"
        "loose = tempfile.NamedTemporaryFile(suffix='.ptx')\n"
        "folder = tempfile.TemporaryDirectory()\n"
        "open(loose.name).close()\npathlib.Path(folder.name, 'main.c').write_text('')\n"
    )
    sources = search(tmp_path / "mine.py", shard="1/50").kernels[0].sources
    assert {Path(name).suffix for name in digests.files(sources)} == {".py"}


def test_another_environment_needs_only_torch_and_numpy_and_sees_none_of_ours(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    with pytest.raises(oracle.UsageError, match="it has no torch and no numpy"):
        oracle.check(KERNELS, python=tmp_path / "env")
    ours = Path(sysconfig.get_path("purelib"))
    theirs = next((tmp_path / "env").glob("lib/*/site-packages"))
    for pattern in ("torch*", "numpy*", "typing_extensions*", "nvidia", "sympy", "mpmath"):
        for each in ours.glob(pattern):
            (theirs / each.name).symlink_to(each)
    (theirs / "only_there.py").touch()
    (tmp_path / "mine.py").write_text(
        "import importlib.util, only_there\nassert not importlib.util.find_spec('typer')\n"
        "from tests.engine.scaled_kernels import raises_on_seven"
    )
    flags = {"python": tmp_path / "env/bin/python", "out": tmp_path / "out"}
    with contextlib.chdir(ROOT):
        report = oracle.check(tmp_path / "mine.py", effort="quick", fail_fast=True, **flags)
    assert [each.cause for each in report.kernels[0].findings] == ["raises-keyerror"]


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("10m", 600), ("1H 30m", 5400), ("0.5h", 1800), (2.5, 2.5)]
)
def test_a_duration_is_read_as_people_write_it(text, seconds):
    assert Settings(time=text).seconds == seconds


@pytest.mark.parametrize(
    "flags",
    [{"time": each} for each in ("soon", "0s", "-1m", "10ms", "")]
    + [{"shard": each} for each in ("0/2", "3/2", "1", "1/0", "a/b", "")]
    + [{"python": "/no/such/python"}, {"python": "/bin/true"}],
)
def test_a_bad_flag_is_refused_by_name(flags):
    with pytest.raises(oracle.UsageError, match=next(iter(flags))):
        oracle.check(KERNELS, **flags)


def test_a_case_that_needs_the_whole_gpu_waits_for_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    order = []

    def alone():
        with shares_of("gpu", 2, alone=True):
            order.append("alone")

    with shares_of("gpu", 2, alone=False):
        with shares_of("gpu", 2, alone=False):
            (thread := Thread(target=alone)).start()
        thread.join(0.05)
        order.append("shared")
    thread.join()
    assert order == ["shared", "alone"]


def test_what_is_prepared_for_an_accelerator_changes_no_finding(monkeypatch):
    rehearsed, reports = [], []
    put_first = WorkerPool.put_first
    monkeypatch.setattr(WorkerPool, "put_first", lambda *x: rehearsed.append(put_first(*x)))
    settings = Settings(effort="quick", jobs=2, shard="1/8", sanitize=False)
    with ForkServer() as fork_server:
        for on_cpu in (True, False):
            finder = KernelFinder(fork_server, settings)
            (kernel,) = finder.candidates(["oracle.tools.zoo:mean_over_padded_head"])
            run.search(replace(kernel, spec=replace(kernel.spec, on_cpu=on_cpu)), Listener())
            reports.append([(x.trial, x.cause, x.failures) for x in kernel.report.findings])
            assert bool(rehearsed) != on_cpu
    assert reports[0] and reports[0] == reports[1]


def test_the_pool_matches_known_failures_as_the_search_would(monkeypatch, tmp_path):
    known, foreseen, reports = tmp_path / "known.toml", [], []
    known.write_text(
        '[[known]]\ntarget = "oracle.tools.zoo"\ncause = "ignored-softcap"\nreason = "no cap yet"\n'
    )
    foresee = Excuses.foresee
    monkeypatch.setattr(Excuses, "foresee", lambda *x: foreseen.append(foresee(*x)) or foreseen[-1])
    settings = Settings(effort="quick", jobs=2, shard="1/16", sanitize=False, known=known)
    with ForkServer() as fork_server:
        for on_cpu in (True, False):
            (kernel,) = KernelFinder(fork_server, settings).candidates(
                ["oracle.tools.zoo:softcap_ignored"]
            )
            run.search(replace(kernel, spec=replace(kernel.spec, on_cpu=on_cpu)), Listener())
            reports.append([(x.cause, x.known, x.failures) for x in kernel.report.findings])
            assert any(foreseen) != on_cpu
    assert reports[0] == reports[1] and [x[:2] for x in reports[0]] == [
        ("ignored-softcap", "no cap yet")
    ]
