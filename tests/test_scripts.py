"""A script fails on the faulty kernel and passes on the mended one, without the oracle."""

import ast
import importlib.util
import math
import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from random import Random

import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.formats import bits
from oracle.core.results import MATCHES, REPEATED, SECOND_CALL, Trial
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.targets import Target
from oracle.engine.worker import script
from oracle.engine.worker.script.adapter import carried
from oracle.engine.worker.script.calls import Call
from oracle.engine.worker.script.kit import with_torch
from oracle.engine.worker.script.tensors import Dialect
from oracle.engine.worker.service import Service
from oracle.tools import zoo
from tests.support import plan_of
from tests.traffic.helping import bench_of

ATTENTION = """
import ctypes, os, sys, time, torch
import oracle

FAULT, state = {fault!r}, dict(calls=0)

@oracle.kernel("paged_attention", device="cpu", promises=["deterministic", "batch_invariant"])
def attend(q, k_cache, v_cache, block_table, seq_lens, scratch):
    def run():
        state["calls"] += 1
        out, page = scratch("out", q.shape, q.dtype), k_cache.shape[1]
        for s, n in enumerate(seq_lens.tolist()):
            t = torch.arange(n - (FAULT == "value" and n > 1))
            table = block_table[s].long()
            if FAULT == "cached":
                table = state.setdefault((s, block_table.data_ptr()), table)
            pages = table[t // page] % (2**16 if FAULT == "huge" else 2**40)
            k, v = (cache[pages, t % page, 0].double() for cache in (k_cache, v_cache))
            out[s] = (q[s].double() @ k.T * q.shape[2] ** -0.5).softmax(-1) @ v
            if FAULT == "hazard":
                out[s] += 0 * v_cache[pages[-1], -1, 0]
        if FAULT == "earlier" and state.setdefault("seqs", len(q)) != len(q):
            out += 1
        if FAULT == "rare" and state["calls"] % 40 == 0:
            out += 1
        if (FAULT, len(q)) == ("batch", 2) or (FAULT, state["calls"] % 2) == ("jitter", 1):
            out.view(torch.int16)[:, 0, 0] ^= 1
        if FAULT == "stray":
            k_cache[block_table[0, 0], 0, 0, 0] = 77
        if FAULT == "scratch":
            out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_()
        if FAULT == "exception":
            raise KeyError("no such tile")
        if FAULT == "exits":
            sys.exit(0)
        if FAULT == "crash":
            ctypes.string_at(0)
        if FAULT == "quits":
            os._exit(0)
        if FAULT == "hang":
            time.sleep(60)
        return out.float() if FAULT == "dtype" else out
    return run
"""
WRITE = """
import numpy as np
from oracle import kernel

FAULT = {fault!r}

@kernel("cache_write", framework={framework!r}, device="cpu", layout="hnd",
        cache_dtypes=["auto", "float8_e4m3fn"])
def attend(key, value, k_cache, v_cache, slots):
    caches, slots = [np.array(k_cache), np.array(v_cache)], np.asarray(slots)
    keep = slots >= (-1 if FAULT == "padding" else 0)
    page, row = np.divmod(slots[keep], k_cache.shape[2])
    for cache, new in zip(caches, (key, key if FAULT == "value" else value)):
        limit = 448 if cache.itemsize == 1 else np.inf
        cache[page, :, row] = np.asarray(new)[keep].astype("f4").clip(-limit, limit)
    if {framework!r} == "jax":
        import jax.numpy as jnp
        return tuple(map(jnp.asarray, caches))
    return caches
"""
ADAPTER = """
import functools, math
from math import sqrt
from oracle.declare import kernel

ROOT = True

def rooted(x: float, by: float) -> float:
    return by * (sqrt(abs(x)) if ROOT else math.nan)

halved = functools.partial(rooted, by=0.5)

def tied(x):
    return kernel(x)
"""
EXAMPLES = Path(__file__).parents[1] / "examples"
SIZES = {"dtype": "bfloat16", "heads": [2, 1], "head_size": 16, "page_size": 4}
DECODE = SIZES | {"query_lens": [1, 1], "seq_lens": [6, 3], "unused": "nan", "probe": "normal"}
SINGLE = DECODE | {"query_lens": [1], "seq_lens": [5]}
TOKENS = SIZES | {"query_lens": [3], "seq_lens": [6]}


@pytest.fixture(scope="module")
def apart():
    """Runs a function in a new process, which has torch already and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ml_dtypes", "oracle.engine.worker.service", "pytest"])

    def call(function, *arguments):
        source = (
            f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}](*{arguments!r})"
        )
        process = context.Process(target=exec, args=(source, {}))
        process.start()
        process.join()
        return process.exitcode

    return call


def write_script(file, trial, headline, call):
    service = Service(lambda message: None)
    service.load(Target(file, file), [], on_cpu=True)
    service.select("attend", "quick", 0, interpreted=True)
    Path(f"{file}.script").write_text(service.script(Trial(**trial), headline, call))


def run_without_oracle(path, *arguments):
    for name in [name for name in sys.modules if name.startswith("oracle")]:
        sys.modules[name] = None
    run_with_oracle(path, *arguments)


def run_with_oracle(path, *arguments):
    with Path(f"{path}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = [path, *arguments]
    try:
        runpy.run_path(path, run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())  # as Python does


def fails_then_passes(
    apart, folder, faulty, mended, trial, headline="", call=True, run=run_without_oracle
):
    """What the script said of the faulty kernel."""
    file = folder / 'it\'s "mine".py'
    file.write_text(faulty)
    assert apart(write_script, str(file), vars(trial), headline, call) == 0
    path, log = f"{file}.script", Path(f"{file}.script.log")
    status, said = apart(run, path), log.read_text()
    assert status == 1, said
    file.write_text(mended)
    assert apart(run, path) == 0, log.read_text()
    assert log.read_text().endswith("PASS\n")
    assert Path(path).stat().st_size < 20_000
    return said


@pytest.mark.parametrize(
    ("fault", "trial", "message"),
    [
        ("value", Trial(MATCHES, DECODE | {"views": {"k_cache": "fused"}}), "FAIL: out["),
        ("hazard", Trial(MATCHES, DECODE), "is nan, expected"),
        ("huge", Trial(MATCHES, SINGLE | {"min_offset": 2**31}), "FAIL: out["),
        ("stray", Trial(MATCHES, SINGLE), "a stray write: k_cache["),
        ("stray", Trial(MATCHES, SINGLE | {"min_offset": 2**31}), "a stray write: k_cache["),
        ("scratch", Trial(MATCHES, SINGLE), "a stray write outside scratch 'out'"),
        ("exception", Trial(MATCHES, SINGLE), "raised KeyError('no such tile')"),
        ("exits", Trial(MATCHES, SINGLE), "raised SystemExit(0)"),
        ("dtype", Trial(MATCHES, SINGLE), "returned out as torch.float32"),
        ("cached", Trial(SECOND_CALL, SINGLE), "of out is"),
        ("earlier", Trial(MATCHES, SINGLE, before=[DECODE]), "of out is"),
        ("rare", Trial(MATCHES, SINGLE, repeats=50), "of out is"),
        ("jitter", Trial(REPEATED, DECODE), "2 of 64 elements of out differ"),
        ("batch", Trial("alone against batched", DECODE), "1 of 32 elements of out differ"),
        ("crash", Trial(MATCHES, SINGLE), "ended with signal 11"),
        ("quits", Trial("pages moved", SINGLE), "ended with status 0"),
        ("hang", Trial(MATCHES, SINGLE), "Timeout (0:00:01)"),
    ],
)
def test_each_kind_of_finding(apart, tmp_path, fault, trial, message):
    sources = (ATTENTION.format(fault=each) for each in (fault, None))
    headline, call = "It did not return within 1 s.", fault not in ("crash", "quits", "hang")
    assert message in fails_then_passes(apart, tmp_path, *sources, trial, headline, call)


@pytest.mark.parametrize(
    ("framework", "fault", "case", "message"),
    [
        ("numpy", "value", TOKENS, "expected exactly"),
        ("numpy", "value", TOKENS | {"cache_dtype": "float8_e4m3fn"}, "FAIL: v_cache["),
        ("jax", "padding", TOKENS | {"padding": [1]}, "a stray write: k_cache["),
    ],
)
def test_other_frameworks_need_no_torch(apart, tmp_path, framework, fault, case, message):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    sources = (WRITE.format(framework=framework, fault=each) for each in (fault, None))
    assert message in fails_then_passes(apart, tmp_path, *sources, Trial(MATCHES, case))
    assert "import torch" not in next(tmp_path.glob("*.script")).read_text()


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(row < last_page_len)", "(row < last_page_len % PAGE)", "FAIL: out["),
        ("in range(pages)", "in range(pages + 1)", "reaches past the end of block_table"),
        ("ROWS=max(16", "num_warps=64, ROWS=max(16", "out of resource: threads"),
    ],
)
def test_a_triton_kernel_needs_a_gpu_or_the_oracle(apart, tmp_path, old, new, message):
    right = (EXAMPLES / "paged_decode.py").read_text()
    right = right.replace('kernel("paged_attention",', 'kernel("paged_attention", device="cpu",')
    case = SINGLE | {"head_size": 64, "page_size": 16, "seq_lens": [32], "probe": "census"}
    faulty = right.replace(old, new)
    trial = Trial(MATCHES, case)
    assert message in fails_then_passes(apart, tmp_path, faulty, right, trial, run=run_with_oracle)
    script = next(tmp_path.glob("*.script"))
    assert apart(run_without_oracle, str(script)) == 2
    assert "oracle.runtimes" in Path(f"{script}.log").read_text()


def test_a_check_saves_a_script_that_takes_another_file(apart, tmp_path):
    for name, fault in (("faulty", "exception"), ("mended", None)):
        source = ATTENTION.format(fault=fault).replace('"cpu",', '"cpu", heads=[(2, 1)],')
        (tmp_path / f"{name}.py").write_text(source)
    report = oracle.check(tmp_path / "faulty.py", out=tmp_path, fail_fast=True, jobs=1)
    path = str(tmp_path / report.kernels[0].findings[0].script_file)
    others = [], [str(tmp_path / "mended.py")], [str(tmp_path / "missing.py")]
    assert [apart(run_without_oracle, path, *each) for each in others] == [1, 0, 2]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_examples_script_is_under_80_lines_and_reproduces(apart, tmp_path):
    report = oracle.check(EXAMPLES / "paged_decode_bug.py", out=tmp_path, fail_fast=True, jobs=1)
    path = tmp_path / report.kernels[0].findings[0].script_file
    text = path.read_text()
    assert len(text.splitlines()) < 80 and "unpack" not in text
    assert all(len(line) <= 100 for line in text.splitlines() if str(EXAMPLES) not in line)
    others = [], [str(EXAMPLES / "paged_decode.py")]
    assert [apart(run_with_oracle, str(path), *each) for each in others] == [1, 0]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_tritons_own_interpreter_is_used_where_it_shows_the_same(apart, tmp_path):
    plainer = "(index < pages - 1) | (row < last_page_len)", "row < last_page_len"  # for one page
    faulty, right = (
        (EXAMPLES / name).read_text().replace(*plainer)
        for name in ("paged_decode_bug.py", "paged_decode.py")
    )
    case = SINGLE | {"dtype": "float16", "head_size": 64, "page_size": 16, "seq_lens": [16]}
    trial = Trial(MATCHES, case | {"probe": "census"})
    assert "FAIL: out[" in fails_then_passes(apart, tmp_path, faulty, right, trial)


def test_an_adapter_is_written_out_unless_it_needs_the_oracle(tmp_path, monkeypatch):
    (path := tmp_path / "adapter.py").write_text(ADAPTER)
    spec = importlib.util.spec_from_file_location("oracle.targets.made_up", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    text, made = carried(module.halved, []), {}
    exec(text, made)
    assert made["adapter"](x=-9.0) == 1.5 and "oracle" not in text
    assert carried(module.halved, ["ROOT"]) is None
    assert carried(module.tied, []) is None


def written(function, case, name="a", failure=None, headline=""):
    """The script of a kernel that is at hand."""
    bench = bench_of(registry.bind(declaration(oracle.kernel("paged_attention")(function)), "cpu"))
    if failure is None:
        with pytest.raises(Violation) as caught:
            bench.call(bench.op.build(bench.op.parse(case)))
        failure = caught.value
    return script.standalone(
        bench, Trial(MATCHES, case), failure, Target(name, name), name, headline
    )


def test_a_rule_that_is_no_bound_on_elements_forbids_the_rejected_result():
    op = registry.bind(declaration(oracle.kernel("paged_attention")(lambda q: q)), "cpu")
    inputs = op.build(op.parse(SINGLE))
    right = op.expectations(inputs)["out"].interval(torch.bfloat16).values.bfloat16()
    failure = Violation("wrong value", "", inputs=inputs, outputs={"out": right}, result="sum")
    assert "again those that were rejected" in written(lambda q: right, SINGLE, failure=failure)
    assert written(lambda q: right / 32, SINGLE, failure=failure) is None


def test_only_a_kernel_that_reads_around_its_tensors_gets_guard_zones():
    def overread(q):
        return q.as_strided(q.shape, q.stride(), q.storage_offset() + 1).clone()

    assert "q_memory" not in written(lambda q: q + 1, SINGLE)
    assert "q_memory" in written(overread, SINGLE)


def test_a_kernel_that_leaves_its_result_unwritten_gets_a_poisoned_heap():
    assert "mallopt" in written(lambda q: torch.empty_like(q), SINGLE | {"head_size": 512})


def test_names_and_messages_stay_text():
    hostile = "x coding: rot13\nraise Boom\r\"\"\"'''\\\0\udc80"
    tree = ast.parse(written(lambda q: q, SINGLE, hostile, headline=hostile).encode())
    assert "Boom" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert hostile in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 2, 9), (40, 300)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e5m2", "int64"])
def test_statements_keep_every_bit_but_those_of_a_nan(shape, dtype):
    tensor, rng = torch.empty(shape, dtype=getattr(torch, dtype)), Random(0)
    top = 2 ** (8 * tensor.itemsize - 1)
    patterns = [rng.choice((0, -top, rng.randrange(-top, top))) for _ in range(tensor.numel())]
    bits(tensor).view(-1)[:] = torch.tensor(patterns, dtype=torch.int64)
    made = vars(with_torch) | {"nan": math.nan, "inf": math.inf}
    exec("\n".join(Dialect(True, "").dense("x", tensor)), made)
    both_nan = made["x"].double().isnan() & tensor.double().isnan()
    assert ((bits(made["x"]) == bits(tensor)) | both_nan).all()


def test_a_state_is_handed_over_transposed_where_the_kernel_takes_it_so():
    entries = (x for x in zoo.ENTRIES.values() if not x.kind and x.plain.op == "causal_conv")
    plan = plan_of(next(entries).declared())
    case = next(x for x in map(plan.case, range(60)) if x.transposed and not x.huge)
    call = Call(plan.op, plan.op.build(case), Dialect(True, ""))
    made = vars(with_torch) | {"nan": math.nan, "inf": math.inf}
    exec("\n".join(call.allocated()), made)
    assert made["state"].stride() == call.values["state"].stride()
    torch.testing.assert_close(made["state"], call.values["state"], rtol=0, atol=0, equal_nan=True)
