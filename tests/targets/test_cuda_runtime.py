"""`oracle.runtimes.nvrtc` on a user's own files."""

import ctypes
import subprocess
import sys
import threading

import pytest
import torch

from oracle.declare import Unsupported, UsageError
from oracle.runtimes import compiled, nvrtc
from tests.skips import NO_NVRTC

pytest.importorskip("cuda.bindings", reason=NO_NVRTC)
pytestmark = pytest.mark.filterwarnings("ignore:.*compiled, and not run")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

AXPY = """
#include "gain.cuh"
struct Vector { float* data; long long size; float shift; };
extern "C" __global__ void axpy(const float* x, Vector y, double a, int step) {
  const int i = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < y.size) y.data[i] += GAIN * a * x[i * step] + y.shift;
}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ORACLE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "gain.cuh").write_text("#define GAIN 1\n")
    (tmp_path / "my axpy.cu").write_text(AXPY)
    return tmp_path / "my axpy.cu"


def test_cpu_tensors_compile_for_both_chips_and_say_that_nothing_ran(file, monkeypatch):
    monkeypatch.setattr(compiled, "chips", set())
    x, before = torch.ones(4), compiled.skipped
    with pytest.warns(UserWarning, match="axpy got no CUDA tensor"):
        nvrtc.Kernel(file, "axpy")(x, (x, 4, 0.5), 2, 1, grid=1, block=32)
    assert (compiled.chips, compiled.skipped) == ({"sm_80", "sm_90"}, before + 1)


def test_a_compile_error_begins_with_its_file_and_line(file):
    file.write_text(AXPY.replace("y.shift", "y.offset"))
    with pytest.raises(nvrtc.CompileError, match=r"^.*my axpy.cu\(6\): error: .*offset"):
        nvrtc.build(file, "sm_80")


def test_an_instruction_that_the_older_chip_lacks_is_an_error(file):
    file.write_text('extern "C" __global__ void wait() { asm volatile("griddepcontrol.wait;"); }')
    assert nvrtc.build(file, "sm_90").cubin
    with pytest.raises(nvrtc.CompileError, match=r"requires \.target sm_90"):
        nvrtc.Kernel(file, "wait")(grid=1, block=1)


def test_hoppers_own_instructions_compile_and_count_for_hopper_alone(file, monkeypatch):
    file.write_text('extern "C" __global__ void f() { asm volatile("wgmma.fence.sync.aligned;"); }')
    assert nvrtc.build(file, "sm_90").cubin
    monkeypatch.setattr(compiled, "chips", set())
    with pytest.warns(UserWarning, match="not run"):
        nvrtc.Kernel(file, "f", ["--gpu-architecture=sm_90a"])(grid=1, block=128)
    assert compiled.chips == {"sm_90"}
    with pytest.raises(Unsupported, match="built for sm_90, and not for sm_80"):
        nvrtc.build(file, "sm_80", ("-arch=sm_90a",))


def test_the_cache_holds_until_a_header_changes(file, monkeypatch):
    first = nvrtc.build(file, "sm_90")
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc.compiler, "_compile", None)
        assert nvrtc.build(file, "sm_90").cubin == first.cubin
    file.with_name("gain.cuh").write_text("#define GAIN 3\n")
    assert nvrtc.build(file, "sm_90").cubin != first.cubin


X = torch.ones(4)


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("axby", (), "Did you mean 'axpy'"),
        ("axpy", (X,), "takes 4 arguments, not 1"),
        ("axpy", (X, (X, 4), 2, 1), "argument 2 of axpy: it has 16 bytes, and the parameter 24"),
        ("axpy", (X, (X, 4, 0.5), 2, 2**32), "argument 4 .* does not fit in 4 bytes"),
        ("axpy", (X, (X, 4, 0.5), 2, 1.5), "argument 4 .* is a float"),
        ("axpy", ([1.0], (X, 4, 0.5), 2, 1), "argument 1 .* a list is no tensor"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_without_a_gpu(file, name, arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        nvrtc.Kernel(file, name)(*arguments, grid=1, block=32)


def test_a_tuple_is_laid_out_as_c_lays_out_a_struct():
    class Inner(ctypes.Structure):
        _fields_ = (("a", ctypes.c_void_p), ("b", ctypes.c_float))

    class Outer(ctypes.Structure):
        _fields_ = (("c", ctypes.c_float), ("inner", Inner), ("d", ctypes.c_int64))

    expected = bytes(Outer(1.5, Inner(X.data_ptr(), 2.5), -7))
    assert nvrtc.arguments.as_parameter((1.5, (X, 2.5), -7), False, len(expected)) == expected


def test_without_nvrtc_the_target_names_the_extra():
    script = "import sys, torch; sys.modules['cuda.bindings'] = None; import oracle.targets.cuda"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "UsageError: NVRTC cannot be loaded" in done.stderr
    assert "kernel-oracle[cuda]" in done.stderr


@pytest.mark.gpu
@needs_gpu
def test_a_launch_works_from_a_new_thread_and_in_a_graph(file):
    axpy, x = nvrtc.Kernel(file, "axpy"), torch.arange(200.0, device="cuda")
    y = torch.zeros(100, device="cuda")

    def launch():
        axpy(x, (y, len(y), 0.5), 2, 2, grid=(2, 2), block=32)

    thread = threading.Thread(target=launch)
    thread.start()
    thread.join()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    graph.replay()
    graph.replay()
    assert torch.equal(y, 3 * (2 * x[::2] + 0.5))


@pytest.mark.gpu
@needs_gpu
def test_pageable_memory_is_refused_beside_a_gpu_tensor(file):
    with pytest.raises(UsageError, match="on cpu and cuda:0"):
        nvrtc.Kernel(file, "axpy")(X, (X.cuda(), 4, 0.5), 2, 1, grid=1, block=32)
