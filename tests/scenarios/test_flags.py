"""`known`, `shard` and `time` work in a scenario and in a replay as they do in a check."""

import functools
from pathlib import Path

import pytest
import torch

import oracle
from oracle.engine import settings, shrink
from oracle.engine.search import Search
from oracle.report.merge import merged

HERE = Path(__file__).parent
SERVING, RANKS = HERE / "serving_kernels.py", HERE / "rank_kernels.py"
NORMS = """
import oracle
def norm(x, weight):
    return x * (x.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight
@oracle.kernel("rms_norm", device="cpu", dtypes=["float32"], eps=1e-6)
def right(x, weight):
    return norm(x, weight).float()
@oracle.kernel("rms_norm", device="cpu", dtypes=["float32"], eps=1e-6)
def wrong(x, weight):
    if len(x) > 2:
        raise KeyError
    return right(x, weight)
"""


@pytest.fixture(params=["serving", "ranks", "captures"])
def kind(request, tmp_path, monkeypatch, only_the_tour):
    """The file of some kernels, and a run of its right one and of its wrong one."""
    monkeypatch.setattr(shrink, "SHRINK_SECONDS", 0)
    monkeypatch.setitem(settings.EFFORTS, "standard", settings.Effort(50, 8, 0))
    if request.param == "serving":
        names = [[f"{SERVING}:write", f"{SERVING}:{x}"] for x in ("attend", "needs_finite")]
        return SERVING, *(functools.partial(oracle.check_serving, each) for each in names)
    if request.param == "ranks":
        names = [f"{RANKS}:{x}" for x in ("needs_even_shards", "forgets_the_prefix")]
        return RANKS, *(functools.partial(oracle.check_ranks, x, ranks=2) for x in names)
    (file := tmp_path / "norms.py").write_text(NORMS)
    kernels = {}
    exec(NORMS, kernels)
    with oracle.capture(tmp_path / "calls"):
        for rows in (1, 2, 3):
            kernels["right"](torch.ones(rows, 32), torch.ones(32))
    names = [f"{file}:{x}" for x in ("right", "wrong")]
    return file, *(functools.partial(oracle.replay, tmp_path / "calls", x) for x in names)


def test_shards_add_up_and_time_goes_on_past_them(kind, monkeypatch):
    _, right, _ = kind
    shards, (whole,) = [right(shard=f"{i}/2") for i in (1, 2)], right().kernels
    assert all(0 < each.kernels[0].cases < whole.cases for each in shards)
    (joined,) = merged(shards).kernels
    assert (joined.verdict, joined.cases) == ("pass", whole.cases)

    part = shards[1].kernels[0].cases
    monkeypatch.setattr(
        Search, "in_time", lambda self, _=None: self.settings.seconds and self.report.cases <= part
    )
    (longer,) = right(shard="2/2", time="1h").kernels
    assert longer.verdict == "pass" and longer.cases > part


def test_a_known_failure_fails_no_run(kind, tmp_path):
    file, _, wrong = kind
    (finding,) = wrong(out=tmp_path / "out").kernels[0].findings
    entry = f"target = '{file}'\ncause = '{finding.cause}'\ncase = 'out/{finding.case_file}'"
    (known := tmp_path / "known.toml").write_text(f"[[known]]\n{entry}\nreason = 'so be it'")
    (kernel,) = wrong(known=known).kernels
    assert kernel.verdict == "pass", kernel
    assert [(each.cause, each.known) for each in kernel.findings] == [(finding.cause, "so be it")]
