"""The examples do what the README says."""

import re
from pathlib import Path

import pytest

import oracle
from oracle.report.text import finding_text

ROOT = Path(__file__).parents[1]
pytest.importorskip("triton")


def test_the_correct_example_passes():
    assert oracle.check(ROOT / "examples/paged_decode.py", effort="quick").passed


def test_the_readme_shows_the_real_adapter_and_the_real_finding(tmp_path):
    example, readme = ROOT / "examples/paged_decode_bug.py", (ROOT / "README.md").read_text()
    adapter = re.search(r"@oracle.kernel.*?\n```", readme, re.DOTALL)[0].removesuffix("```")
    assert adapter in example.read_text()

    (kernel,) = oracle.check(example, fail_fast=True, out=tmp_path).kernels
    assert kernel.findings[0].cause == "missed-key"
    if kernel.mode == "interpreted":  # a GPU's plan starts from another case
        _, words = finding_text(kernel, kernel.findings[0], Path("reports/latest")).split("\n", 1)
        assert words in readme


# For each op of one's own: a kernel in plain torch, with a fault that normal inputs hardly show.
FAULTS = {
    "swiglu": """
def faulty(x, limit):  # clamps the gate before the SiLU, and not after it
    gate, up = x.float().chunk(2, -1)
    return (silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).to(x.dtype)""",
    "scaled_mm": """
def faulty(x, weight, x_scale, weight_scale, out):  # leaves out a last, partial tile
    depth = x.shape[1] // 32 * 32 or 32
    out.copy_(scaled_mm(x.float()[:, :depth], weight.float()[:, :depth], x_scale, weight_scale))""",
    "moe": """
def faulty(x, logits, weight, k):  # never chooses the last expert
    logits = logits.float().index_fill(1, torch.tensor(len(weight) - 1), -torch.inf)
    return moe(x.float(), logits, weight.float(), k).to(x.dtype)""",
    "top_p": """
def faulty(probs, p):  # stops a hundredth short of p
    return top_p(probs, p - 0.01)""",
}


def test_the_engines_kernels_pass_the_ops_of_ones_own(release):
    release("vllm", "0.36.0")
    release("sglang", "1.0.1")
    examples = [ROOT / f"examples/{op}.py" for op in FAULTS]
    assert all(len(each.read_text().splitlines()) < 40 for each in examples)
    kernels = oracle.check(examples, effort="quick", shard="1/25", jobs=1).kernels
    verdicts = {each.op: (each.verdict, each.cases >= 4) for each in kernels}
    assert verdicts == dict.fromkeys(FAULTS, ("pass", True)), kernels


@pytest.mark.parametrize("op", FAULTS)
def test_an_op_of_ones_own_catches_a_planted_fault(op, tmp_path):
    source = (ROOT / f"examples/{op}.py").read_text()
    definition = re.sub(r".* = launcher\(.*", "", source.partition("@oracle.kernel")[0])
    planted = tmp_path / "planted.py"
    planted.write_text(f"import torch\n{definition}@oracle.kernel({op}, device='cpu'){FAULTS[op]}")
    (kernel,) = oracle.check(planted, effort="quick", fail_fast=True, jobs=1).kernels
    assert [finding.kind for finding in kernel.findings] == ["wrong value"], kernel.reason


def test_the_readme_shows_the_real_op():
    shown = re.search(r"@oracle.op.*?\n(?=```)", (ROOT / "README.md").read_text(), re.DOTALL)[0]
    assert shown in (ROOT / "examples/swiglu.py").read_text()
