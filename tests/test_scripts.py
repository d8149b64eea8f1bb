"""A script fails on the faulty kernel and passes on the mended one, without the oracle."""

import ast
import importlib.util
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
from oracle.engine.worker.script import literals
from oracle.engine.worker.script.kit import data
from oracle.engine.worker.service import Service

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
    runpy.run_path(path, run_name="__main__")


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
    assert Path(path).stat().st_size < 40_000
    return said


@pytest.mark.parametrize(
    ("fault", "trial", "message"),
    [
        ("value", Trial(MATCHES, DECODE | {"views": {"k_cache": "fused"}}), "FAIL: out[0, "),
        ("hazard", Trial(MATCHES, DECODE), "is nan, expected"),
        ("huge", Trial(MATCHES, SINGLE | {"min_offset": 2**31}), "FAIL: out["),
        ("stray", Trial(MATCHES, SINGLE), "a stray write to k_cache"),
        ("stray", Trial(MATCHES, SINGLE | {"min_offset": 2**31}), "a stray write to k_cache"),
        ("scratch", Trial(MATCHES, SINGLE), "outside the scratch buffer 'out'"),
        ("exception", Trial(MATCHES, SINGLE), "raised KeyError('no such tile')"),
        ("exits", Trial(MATCHES, SINGLE), "raised SystemExit(0)"),
        ("dtype", Trial(MATCHES, SINGLE), "returned out as torch.float32"),
        ("cached", Trial(SECOND_CALL, SINGLE), "FAIL: out["),
        ("earlier", Trial(MATCHES, SINGLE, before=[DECODE]), "FAIL: out["),
        ("rare", Trial(MATCHES, SINGLE, repeats=50), "FAIL: out["),
        ("jitter", Trial(REPEATED, DECODE), "2 of 64 elements of out differ"),
        ("batch", Trial("alone against batched", DECODE), "1 of 32 elements of out differ"),
        ("crash", Trial(MATCHES, SINGLE), "ended with signal 11"),
        ("quits", Trial("pages moved", SINGLE), "ended with status 0"),
        ("hang", Trial(MATCHES, SINGLE), "hung for 1 s"),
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
        ("numpy", "value", TOKENS | {"cache_dtype": "float8_e4m3fn"}, "FAIL: stored_value["),
        ("jax", "padding", TOKENS | {"padding": [1]}, "a stray write to k_cache"),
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
    right = (Path(__file__).parents[1] / "examples" / "paged_decode.py").read_text()
    right = right.replace('kernel("paged_attention",', 'kernel("paged_attention", device="cpu",')
    case = SINGLE | {"head_size": 64, "page_size": 16, "seq_lens": [32], "probe": "census"}
    faulty = right.replace(old, new)
    trial = Trial(MATCHES, case)
    assert message in fails_then_passes(apart, tmp_path, faulty, right, trial, run=run_with_oracle)
    script = next(tmp_path.glob("*.script"))
    assert apart(run_without_oracle, str(script)) == 2
    assert "needs kernel-oracle" in Path(f"{script}.log").read_text()


def test_a_check_saves_a_script_that_takes_another_file(apart, tmp_path):
    for name, fault in (("faulty", "exception"), ("mended", None)):
        source = ATTENTION.format(fault=fault).replace('"cpu",', '"cpu", heads=[(2, 1)],')
        (tmp_path / f"{name}.py").write_text(source)
    report = oracle.check(tmp_path / "faulty.py", out=tmp_path, fail_fast=True, jobs=1)
    path = str(tmp_path / report.kernels[0].findings[0].script_file)
    others = [], [str(tmp_path / "mended.py")], [str(tmp_path / "missing.py")]
    assert [apart(run_without_oracle, path, *each) for each in others] == [1, 0, 2]


def test_a_rule_that_is_no_bound_on_elements_forbids_the_rejected_result():
    op = registry.bind(declaration(oracle.kernel("paged_attention")(lambda q: q)), "cpu")
    inputs = op.build(op.parse(SINGLE))
    wrong = op.expectations(inputs)["out"].interval(torch.bfloat16).values.bfloat16()
    violation = Violation("wrong value", "", inputs=inputs, outputs={"out": wrong}, result="sum")
    made = {"__name__": "script"}
    exec(script.standalone(op, Trial(MATCHES, SINGLE), violation, Target("a"), "a", ""), made)
    expected = made["CALL_1"]["expected"]["out"]
    expected.check("out", wrong / 32)
    with pytest.raises(made["Failure"], match="again the result that was rejected"):
        expected.check("out", wrong)


def test_names_and_messages_stay_text():
    hostile = "x\nraise Boom\r\"\"\"'''\\\0\udc80 # coding: rot13"
    op = registry.bind(declaration(oracle.kernel("cache_write")(lambda k_cache, v_cache: 0)), "cpu")
    trial, target = Trial(MATCHES, TOKENS), Target(hostile, hostile)
    tree = ast.parse(script.standalone(op, trial, None, target, hostile, hostile).encode())
    assert "Boom" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert hostile in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]


@pytest.mark.parametrize("shape", [(), (0, 4), (3, 2, 9), (40, 300)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e5m2", "int64"])
def test_literals_keep_every_bit(shape, dtype):
    tensor, rng = torch.empty(shape, dtype=getattr(torch, dtype)), Random(0)
    top = 2 ** (8 * tensor.itemsize - 1)
    patterns = [rng.choice((0, -top, rng.randrange(-top, top))) for _ in range(tensor.numel())]
    bits(tensor).view(-1)[:] = torch.tensor(patterns, dtype=torch.int64)
    rebuilt = eval(literals.array(tensor), dict(vars(data))).values()
    assert torch.equal(bits(rebuilt), bits(tensor))
