"""FlashInfer Trace files as targets."""

import json
import sys

import pytest

import oracle
from oracle.core import registry
from oracle.core.violation import Violation
from oracle.declare import UsageError, declaration
from oracle.engine.targets import resolve
from oracle.engine.worker.plan import Plan
from oracle.runtimes.faults import Fault
from oracle.trace import files, programs, target, wheel

NORM = """import torch
def run(x, weight):
    wide = x.float()
    return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt() * weight).to(x.dtype)
"""
DECODE = """import math, torch
def run(q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale):
    out = torch.zeros_like(q)
    for s in range(len(q)):
        pages = kv_indices[int(kv_indptr[s]) : int(kv_indptr[s + 1])].long()
        k, v = (x[pages].flatten(0, 1)[:, 0].float() for x in (k_cache, v_cache))
        if len(k):
            out[s] = (q[s].float() @ k.T * sm_scale).softmax(-1) @ v
    return out
"""
SUMS = """import torch
def run(x, cu_seqlens):
    assert cu_seqlens[0] == 0 and cu_seqlens[-1] == len(x)
    rows = [x[a:b].sum(0) for a, b in zip(cu_seqlens[:-1], cu_seqlens[1:])]
    return torch.stack(rows)[:, :4]
"""
TOP_K = """import torch
def run(probs, top_k):
    out = torch.empty(len(probs), dtype=torch.int64)
    for i, row in enumerate(probs):
        best = row.topk(int(top_k[i]))
        out[i] = best.indices[torch.multinomial(best.values, 1)]
    return out
"""


def definition(name, axes, inputs, outputs, reference, *constraints):
    def argument(text):
        dtype, *shape = text.split()
        return {"shape": shape or None, "dtype": dtype}

    return {
        "name": name,
        "op_type": "test",
        "axes": {
            x: {"type": "const", "value": n} if n else {"type": "var"} for x, n in axes.items()
        },
        "inputs": {x: argument(each) for x, each in inputs.items()},
        "outputs": {x: argument(each) for x, each in outputs.items()},
        "reference": reference,
        "constraints": list(constraints),
    }


def norm(reference=NORM, **inputs):
    tensors = {"x": "bfloat16 rows width", "weight": "bfloat16 width"} | inputs
    return definition("norm", {"rows": 0, "width": 48}, tensors, {"y": tensors["x"]}, reference)


def decode(reference=DECODE):
    axes = {"seqs": 0, "h": 2, "kv": 1, "d": 16, "page_size": 4, "pages": 0, "ends": 0, "used": 0}
    q, cache = "bfloat16 seqs h d", "bfloat16 pages page_size kv d"
    tables = {"kv_indptr": "int32 ends", "kv_indices": "int32 used", "sm_scale": "float32"}
    inputs = {"q": q, "k_cache": cache, "v_cache": cache, **tables}
    constraints = "ends == seqs + 1", "used == kv_indptr[-1].item()"
    return definition("decode", axes, inputs, {"output": q}, reference, *constraints)


SEQUENCE_SUMS = definition(
    *("sums", {"tokens": 0, "seqs": 0, "ends": 0, "width": 8, "half": 0}),
    {"x": "float32 tokens width", "cu_seqlens": "int64 ends"},
    {"sums": "float32 seqs half"},
    *(SUMS, "ends == seqs + 1", "tokens == cu_seqlens[-1].item()", "width == 2 * half"),
)
SAMPLER = definition(
    *("sampler", {"rows": 0, "vocab_size": 50}),
    *(
        {"probs": "float32 rows vocab_size", "top_k": "int32 rows"},
        {"samples": "int64 rows"},
        TOP_K,
    ),
)
SCALAR_FIRST = definition(
    *("best", {"rows": 0, "width": 8}),
    *({"top_k": "int32", "x": "float32 rows width"}, {"y": "float32 rows"}),
    "def run(top_k, x):\n    return x.topk(top_k).values[:, -1]",
)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ORACLE_CACHE", str(tmp_path_factory.getbasetemp() / "trace-cache"))


def write(folder, solved, source=None, path="main.py", **spec):
    """A data set with one solution, whose files have a byte order mark and CRLF."""
    solution = {
        "name": "mine-v1",
        "definition": solved["name"],
        "spec": {"language": "python", "entry_point": f"{path}::run", **spec},
        "sources": [
            {"path": path, "content": (source or solved["reference"]).replace("\n", "\r\n")}
        ],
    }
    for name, data in {"definitions/a/any.json": solved, "solutions/b/mine.json": solution}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(data, indent=1), "utf-8-sig", newline="\r\n")
    return folder / "solutions/b/mine.json"


def try_out(path, cases=25):
    solution = files.read(path)
    reference, mapped = target.mapping(files.definition_of(solution, path))
    mapped.try_out(programs.of_solution(solution, reference), cases)


def op_of(path):
    return declaration(target.load(path).mine_v1).op


@pytest.mark.parametrize(
    "solved, op",
    [
        (norm(), "rms_norm"),
        (norm(NORM.replace("* weight", "* (1 + weight.float())")), "rms_norm"),
        (norm(NORM.replace(".mean(", ".sum(")), "norm"),
        (norm(NORM.replace(" + 1e-5).rsqrt()", ").sqrt().add(1e-5).reciprocal()")), "norm"),
        (decode(), "paged_attention"),
        (decode(DECODE.replace("* sm_scale", "* sm_scale / 2")), "decode"),
        (decode(DECODE.replace("[:, 0]", "[-5000:, 0]")), "decode"),
        (SEQUENCE_SUMS, "sums"),
        (SAMPLER, "sampler"),
        (SCALAR_FIRST, "best"),
    ],
)
def test_a_definition_is_our_op_only_if_the_references_agree(tmp_path, solved, op):
    path = write(tmp_path, solved)
    assert op_of(path) == op
    try_out(path, 8)


@pytest.mark.parametrize(
    "solved, right, wrong",
    [
        (norm(), "1e-5", "1e-6"),
        (decode(), "flatten(0, 1)", "flatten(0, 1)[1:]"),
        (decode(), "torch.zeros_like", "torch.ones_like"),
        (SEQUENCE_SUMS, "x[a:b]", "x[a : b + 1]"),
        (SAMPLER, "int(top_k[i])", "min(int(top_k[i]) + 1, 50)"),
    ],
)
def test_a_faulty_solution_fails(tmp_path, solved, right, wrong):
    with pytest.raises((Violation, Fault)):
        try_out(write(tmp_path, solved, solved["reference"].replace(right, wrong)), 60)


def test_a_norm_with_a_residual_may_work_in_place(tmp_path):
    """As FlashInfer's `fused_add_rmsnorm` does."""
    added = NORM.replace("x, weight", "x, residual, weight").replace(
        "x.float()", "x.float() + residual"
    )
    solved = norm(added, residual="bfloat16 rows width")
    solved["inputs"]["weight"] = solved["inputs"].pop("weight")
    source = added.replace("def run", "def f") + (
        "def run(x, residual, w):\n    y = f(x, residual, w)\n"
        "    residual += x\n    x.copy_(y)\n    return x\n"
    )
    path = write(tmp_path, solved, source)
    assert op_of(path) == "rms_norm"
    try_out(path)
    for wrong in (source.replace("return x", "return y"), source.replace("_(y)", "_(2 * y)")):
        with pytest.raises(Violation):
            try_out(write(tmp_path, solved, wrong))


@pytest.mark.parametrize("more", [{}, {"alpha": "float32"}])
def test_a_reference_gets_the_inputs_that_it_takes_as_keywords(tmp_path, more):
    reference = "def run(x, weight, **rest):\n    return x * rest.get('gain', 1)"
    solved = norm(reference, gain="float32", **more)
    try_out(write(tmp_path, solved, "def run(x, w, gain, *_):\n    return x * gain"))
    with pytest.raises(Violation):
        try_out(write(tmp_path, solved, "def run(x, w, gain, *_):\n    return x.clone()"))


@pytest.mark.parametrize("name", ["reference", "beside"])
def test_a_solution_imports_its_own_files_before_any_other(tmp_path, monkeypatch, name):
    (tmp_path / "beside.py").write_text(NORM)
    monkeypatch.syspath_prepend(tmp_path)
    path = write(tmp_path, norm(), f"from {name} import run")
    solution = json.loads(path.read_bytes())
    solution["sources"].append({"path": f"{name}.py", "content": NORM.replace("* weight", "")})
    path.write_text(json.dumps(solution))
    with pytest.raises(Violation):
        try_out(path)
    del sys.modules[name]


def test_a_written_reference_passes_and_replaces_no_solution(tmp_path):
    write(tmp_path, norm(NORM.replace("weight", "w")))
    solved, path = tmp_path / "definitions/a/any.json", tmp_path / "solutions/any.json"
    wheel.write_reference(solved, tmp_path)
    try_out(path, 4)
    path.write_text("edited")
    wheel.write_reference(solved, tmp_path)
    assert path.read_text() == "edited"


def test_every_planned_case_meets_the_constraints(tmp_path):
    op = registry.bind(declaration(target.load(write(tmp_path, SEQUENCE_SUMS)).mine_v1))
    plan = Plan(op, "quick", 0, interpreted=True)
    sizes = [plan.case(index).sizes for index in range(0, plan.total, 4)]
    assert all(each["tokens"] >= each["seqs"] for each in sizes)
    assert max(each["seqs"] for each in sizes) > 1


def test_outputs_may_be_passed_in(tmp_path):
    source = NORM.replace("def run", "def f") + "def run(x, w, y):\n    y.copy_(f(x, w))\n"
    try_out(write(tmp_path, norm(), source, "src/main.py"), 4)
    with pytest.raises(UsageError, match=r"should take \(x, weight\)"):
        try_out(write(tmp_path, norm(), source, destination_passing_style=False))


@pytest.mark.parametrize(
    "solved, reason",
    [
        (norm(NORM.replace("weight)", "weight, rank)", 1), rank="int32 rows"), "tensor rank"),
        (json.loads(json.dumps(norm(), sort_keys=True)), r"by position with \(weight, x\)"),
        (norm(x="float4_e2m1 rows width"), "dtype float4_e2m1"),
        (norm(x="bfloat16 rows depth"), "axis 'depth'"),
        (norm() | {"axes": {"rows": {"type": "const", "value": 0}}}, "rows needs a value of 1"),
        (norm("def run(x, weight):\n    return missing(x)"), "NameError"),
        (norm("def run(x, weight):\n    return x * x.itemsize"), "other results"),
        (norm("def run(x, weight):\n    return x.mul_(weight)"), "changes its input x"),
        (
            SEQUENCE_SUMS
            | {"constraints": ["width == 2 * half", "ends == seqs + 1", "x.min() > 0"]},
            "x.min",
        ),
        (SAMPLER | {"reference": "def run(probs, top_k):\n    return probs.argmax(1)"}, "random"),
    ],
)
def test_what_cannot_be_mapped_is_refused_with_the_reason(tmp_path, solved, reason):
    with pytest.raises(UsageError, match=reason):
        target.load(write(tmp_path, solved))


@pytest.mark.parametrize("path", ["../x.py", "a/../../x.py", "..\\x.py", "/x.py", "C:x.py"])
def test_a_source_stays_in_its_folder(tmp_path, path):
    with pytest.raises(UsageError, match="must be relative"):
        target.load(write(tmp_path, norm(), path=path))


def test_a_folder_gives_its_solutions_and_hides_no_broken_one(tmp_path):
    path = write(tmp_path, norm())
    (broken := path.with_name("torn.json")).write_text("{")
    (tmp_path / "test_references.py").write_text("")
    assert [each.file for each in resolve(tmp_path)] == [str(path), str(broken)]
    assert [each.label for each in resolve(tmp_path / "definitions")] == [
        str(tmp_path / "definitions/a/any.json")
    ]


def test_a_solution_without_sources_is_not_passed_over(tmp_path):
    (path := tmp_path / "mine.json").write_text(json.dumps({"definition": "norm", "spec": {}}))
    assert files.in_folder(tmp_path) == [path]


def test_a_finding_replays_and_its_report_rests_on_both_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "set", norm(), NORM.replace("* weight", ""))
    foreign = write(tmp_path / "other", norm(), language="cuda")
    report = oracle.check([foreign, "set"], fail_fast=True, jobs=1, out="out")
    not_run, failed = report.kernels
    assert (failed.verdict, not_run.verdict) == ("fail", "not_run")
    assert {"set/solutions/b/mine.json", "set/definitions/a/any.json"} <= failed.sources.keys()
    (case,) = tmp_path.glob("out/cases/*")
    assert oracle.replay(case, jobs=1).kernels[0].verdict == "fail"
