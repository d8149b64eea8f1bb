"""`oracle.capture` records what matters, and never disturbs the program that it is in."""

import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

import oracle
from oracle.core.recorded.tensors import decode, encode
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.tools import zoo
from oracle.traffic import directory, worker
from tests.traffic import kernels
from tests.traffic.helping import attention_call, bench_of, idle, normal, reopened

ATTEND = "q k_cache v_cache block_table seq_lens query_start window"


def tensors_of(path):
    return safetensors.torch.load_file(path.with_suffix(".safetensors"))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_only_calls_inside_the_block_are_recorded_and_their_results_stay(tmp_path):
    call = attention_call()
    plain = kernels.attend(**call)
    with oracle.capture(tmp_path / "new" / "folder") as capture:
        by_position = kernels.attend(*list(call.values())[:-1])
        by_keyword = kernels.attend(**call)
    kernels.attend(**call)
    assert torch.equal(plain, by_position) and torch.equal(plain, by_keyword)
    first, second = (json.loads(path.read_text()) for path in capture.paths)
    assert first["sha256"] == second["sha256"]
    assert (first["format"], first["kernel"], first["target"]) == (1, "attend", kernels.__file__)
    assert len(list((tmp_path / "new" / "folder").iterdir())) == 4


def test_a_wrapper_records_its_own_kernel_once_and_is_still_that_kernel(tmp_path):
    capture = oracle.capture(tmp_path)
    attend = capture(kernels.attend)
    attend(**attention_call())
    kernels.attend(**attention_call())
    with capture:
        attend(**attention_call())
    assert len(capture.paths) == 2
    assert declaration(attend) is declaration(kernels.attend)


def test_inputs_are_taken_before_the_kernel_changes_them(tmp_path):
    q, k, weight = normal(3, 4, 8).requires_grad_(), normal(3, 2, 8), normal(8)
    before = q.detach().clone()
    with oracle.capture(tmp_path) as capture, torch.no_grad():
        kernels.norm(q, k, weight, weight)
    assert not torch.equal(q, before) and torch.equal(tensors_of(capture.paths[0])["q"], before)


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_pool_of_40_gb_gives_a_small_file_that_still_overflows_an_index(framework, tmp_path):
    call, pages = attention_call(), 20 * 2**30 // (16 * 2 * 32 * 2)
    call = {
        name: x.half() if name[0] in "qkv" and name != "query_start" else x
        for name, x in call.items()
    }
    call["block_table"] += pages - 40
    if framework == "numpy":
        call = {name: x if x is None else x.numpy() for name, x in call.items()}
    spread = np.broadcast_to if framework == "numpy" else torch.broadcast_to
    call |= {name: spread(call[name][:1], (pages, 16, 2, 32)) for name in ("k_cache", "v_cache")}
    kernel = idle("paged_attention", ATTEND, framework=framework)
    with oracle.capture(tmp_path) as capture:
        kernel(**call)
    assert size_of(tmp_path) < 30_000
    op, case = reopened(capture.paths[0], zoo.offset_int32)
    bench_of(op).call(op.build(case.but(min_offset=0)))
    with pytest.raises(Violation):
        bench_of(op).call(op.build(case))


def test_shared_pages_are_stored_once_and_shared_again(tmp_path):
    with oracle.capture(tmp_path) as capture:
        kernels.attend(**attention_call())
    assert len(tensors_of(capture.paths[0])["k"]) == 20 + 48 + 37 - 16
    op, case = reopened(capture.paths[0], kernels.attend)
    table = op.build(case).placement.table
    assert table[0, 0] == table[2, 0] and len(table[:, :2].unique()) == 5
    assert len(op.build(case.but(shared=False)).placement.table[:, :2].unique()) == 6


def test_of_what_no_query_sees_only_the_kind_is_kept(tmp_path):
    call = attention_call(window=8)
    call["block_table"][1, 0] = -1  # given back
    call["v_cache"][31, 4:], call["k_cache"][22, 0] = math.nan, 777
    with oracle.capture(tmp_path) as capture:
        idle("paged_attention", ATTEND)(**call)
    kept, case = tensors_of(capture.paths[0]), reopened(capture.paths[0], kernels.attend)[1]
    assert kept["v"].isfinite().all() and kept["k"].max() < 10
    assert (case.unused, case.outside_window) == ("nan", "large")


def test_strides_are_kept_as_the_nearest_view(tmp_path):
    call = attention_call(q=normal(9, 8, 32)[:, :4])
    call["v_cache"] = call["v_cache"].transpose(1, 2).contiguous().transpose(1, 2)
    with oracle.capture(tmp_path) as capture:
        kernels.attend(**call)
    views = reopened(capture.paths[0], kernels.attend)[1].views
    assert views == {"q": "fused", "v_cache": "permuted"}


@pytest.mark.filterwarnings("error")
def test_the_cap_holds_across_captures_and_is_said_once(tmp_path, caplog):
    for _ in range(2):
        with oracle.capture(tmp_path, max_bytes=100_000) as capture:
            results = [kernels.attend(**attention_call()) for _ in range(5)]
    assert 70_000 < size_of(tmp_path) <= 100_000
    assert (capture.paths, capture.full, capture.skipped.total()) == ([], True, 5)
    assert caplog.text.count("has reached its cap of 100,000 bytes") == 2
    assert torch.equal(results[0], results[-1])


def test_a_call_over_the_cap_does_not_stop_smaller_ones(tmp_path):
    with oracle.capture(tmp_path, max_bytes=10_000) as capture:
        kernels.attend(**attention_call())
        kernels.norm(normal(1, 2, 8), normal(1, 1, 8), normal(8), normal(8))
    assert len(capture.paths) == 1 and "alone is over the cap" in next(iter(capture.skipped))


def test_threads_write_whole_captures_beside_earlier_ones(tmp_path):
    for _ in range(2):
        with oracle.capture(tmp_path), ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: kernels.attend(**attention_call(window=n)), range(20, 28)))
    files = sorted(tmp_path.glob("*.json"))
    worker.verify(None, list(map(str, files)))
    assert sorted(json.loads(x.read_text())["window"] for x in files) == sorted(
        [*range(20, 28)] * 2
    )


def test_processes_share_a_folder_and_its_cap(tmp_path):
    program = """
import contextlib, os, pathlib, sys
from oracle.traffic.directory import CaptureDir, Full
shelf = CaptureDir(pathlib.Path(sys.argv[1]), 300_000)
os.fork(), os.fork()
with contextlib.suppress(Full):
    while True:
        shelf.add({"writer": os.getpid()}, str(os.getpid()).encode().ljust(1000))
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, check=True)
    assert 298_000 < size_of(tmp_path) <= 300_000
    for path in tmp_path.glob("*.json"):
        writer = json.loads(path.read_text())["writer"]
        assert int(path.with_suffix(".safetensors").read_bytes()) == writer


def test_a_full_disk_leaves_no_half_and_breaks_no_call(tmp_path, monkeypatch):
    def write(path, data, whole=directory.Path.write_bytes):
        whole(path, data[:10] if data.startswith(b"{") else data)
        if data.startswith(b"{"):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(directory.Path, "write_bytes", write)
    with oracle.capture(tmp_path) as capture:
        assert kernels.attend(**attention_call()).isfinite().all()
    assert not list(tmp_path.iterdir()) and "No space left" in next(iter(capture.skipped))


@pytest.mark.parametrize(
    ("op", "arguments", "words"),
    [
        ("copy_pages", {"source": 1, "target": 1, "pairs": 1}, "copy_pages cannot be captured"),
        ("paged_attention", attention_call(seq_lens=torch.tensor([9, 99, 9])), "too narrow"),
        ("paged_attention", attention_call(q=normal(9, 4, 32).to("meta")), "being traced"),
        ("paged_attention", attention_call(kv_head_mapping=torch.tensor([0, 1, 0, 1])), "mapping"),
        ("rms_norm", {"x": normal(0, 8), "weight": normal(8)}, "no tokens"),
    ],
)
def test_a_call_that_cannot_be_recorded_is_said_once(op, arguments, words, tmp_path, caplog):
    with oracle.capture(tmp_path) as capture:
        for _ in range(2):
            idle(op, " ".join(arguments))(**arguments)
    assert caplog.text.count(words) == 1 and capture.skipped.total() == 2
    assert not list(tmp_path.iterdir())


def test_jax_traces_a_kernel_as_if_nothing_recorded(tmp_path):
    jax = pytest.importorskip("jax")
    kernel = oracle.kernel("rms_norm", framework="jax")(lambda x, weight: x * weight)
    x = np.ones((2, 8), np.float32)
    with oracle.capture(tmp_path) as capture:
        assert jax.jit(kernel)(x, 2 * x[0]).sum() == 32
    assert not capture.paths and "being traced" in next(iter(capture.skipped))


def test_torch_compiles_a_kernel_whole_as_if_nothing_recorded(tmp_path):
    kernel = oracle.kernel("rms_norm")(lambda x, weight: x * weight)
    with oracle.capture(tmp_path) as capture:
        compiled = torch.compile(lambda x: kernel(x, x[0]), backend="eager", fullgraph=True)
        assert compiled(torch.full((2, 8), 2.0)).sum() == 64
    assert not capture.paths


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_are_recorded_but_not_inside_a_graph(tmp_path):
    kernel = idle("paged_attention", ATTEND)
    call = {name: x if x is None else x.cuda() for name, x in attention_call().items()}
    graph = torch.cuda.CUDAGraph()
    with oracle.capture(tmp_path) as capture:
        kernel(**attention_call())
        kernel(**call)
        with torch.cuda.graph(graph):
            kernel(**call)
            doubled = call["q"] * 2
    graph.replay()
    on_cpu, on_gpu = (json.loads(path.read_text())["checksum"] for path in capture.paths)
    assert on_cpu == on_gpu and torch.equal(doubled, call["q"] * 2)
    assert "CUDA graph" in next(iter(capture.skipped))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda folder: oracle.capture(folder, max_bytes=0), "positive number"),
        (lambda folder: oracle.capture(kernels.attend), "name the folder first"),
        (lambda folder: oracle.capture(folder)(print), "not a kernel"),
        (lambda folder: oracle.capture(__file__), "cannot capture to"),
    ],
)
def test_misuse_is_refused_at_once(make, words, tmp_path):
    with pytest.raises(oracle.UsageError, match=words):
        make(tmp_path)


def test_the_files_are_those_of_the_safetensors_library():
    dtypes = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int32, torch.half]
    tensors = {str(dtype): normal(3, 5, dtype=dtype) for dtype in dtypes}
    for read in (safetensors.torch.load(encode(tensors)), decode(safetensors.torch.save(tensors))):
        assert all(read[name].dtype == x.dtype for name, x in tensors.items())
        assert all(torch.equal(read[name].float(), x.float()) for name, x in tensors.items())
