"""Without a GPU, what Triton's compiler rejects is a finding, and what needs a GPU is none."""

import pytest
import torch

import oracle
from oracle.engine.messages import Calling
from oracle.engine.worker.service import Service
from oracle.runtimes import compiled

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")

NORM = """
import torch, triton, triton.language as tl
import oracle

@triton.jit(do_not_specialize=["x", "w", "out"])
def norm_kernel(x, w, out, eps, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + i).to(tl.float64)
    {extra}
    tl.store(out + i, row / tl.sqrt(tl.sum(row * row) / N + eps) * tl.load(w + tl.arange(0, N)))

@oracle.kernel("rms_norm", dtypes=["float32"], head_sizes=[128], assumes=["dense_inputs"])
def norm(x, weight, eps, out):
    assert torch.cuda.get_device_properties(x.device).multi_processor_count == 132
    norm_kernel[(x.numel() // 128,)](x, weight, out, eps, 128)
"""
ASSEMBLY = 'if eps < 0: tl.inline_asm_elementwise("nonsense $0;", "=r", [], tl.int32, False, 1)'


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("ORACLE_CACHE", str(tmp_path / "cache"))

    def run(source, **flags):
        (file := tmp_path / "norm.py").write_text(source)
        return oracle.check(file, effort="quick", jobs=1, out=tmp_path / "out", **flags).kernels[0]

    return run


def test_a_right_kernel_is_interpreted_and_compiled(check):
    kernel = check(
        NORM.format(extra="if eps < 0:\n        row = -row\n    else:\n        row += 0")
    )
    assert (kernel.verdict, kernel.mode, kernel.compiled_for) == ("pass", "interpreted", ["sm_90"])
    branches = {line.partition("/")[2]: taken for line, taken in kernel.branches.items()}
    assert branches == {"norm.py:10": False, "norm.py:12": True}


def test_the_engine_is_told_when_the_compiler_runs(monkeypatch):
    monkeypatch.setattr(compiled, "listeners", [])
    messages = []
    Service(messages.append)
    with compiled.compiling():
        assert messages == [Calling(True, compiling=True)]
    assert messages[1:] == [Calling(True, compiling=False)]


def test_an_error_of_the_back_end_is_found_and_shrunk(check):
    (finding,) = check(NORM.format(extra=ASSEMBLY), fail_fast=True).findings
    assert (finding.cause, finding.law) == ("triton-compile", compiled.WHOLE_LAW)
    assert "nonsense" in finding.headline
    assert finding.trial.case["tokens"] == 1


def test_a_file_that_needs_a_gpu_on_import_is_not_run(check):
    kernel = check(NORM.format(extra="") + 'TABLE = torch.zeros(1, device="cuda")')
    assert kernel.verdict == "not_run"
    assert "run on a GPU" in kernel.reason
