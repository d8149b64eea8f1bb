"""`oracle audit --target` changes a user's Triton source, and tells which changes go unnoticed."""

import ast
import importlib.util
import json

import pytest

from oracle.cli.mutants import audit_target
from oracle.declare import UsageError
from oracle.engine.settings import Settings
from oracle.tools.mutants.changes import mutants

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
QUICK = Settings(effort="quick", jobs=1)

KERNELS = """
import triton
import triton.language as tl

@triton.jit
def inside(lane, width):
    return lane < width

@triton.jit
def never_launched(lane):
    return lane < 3

@triton.jit
def norm(out, x, weight, width, eps, out_stride, x_stride, BLOCK: tl.constexpr):
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, (BLOCK + 1) // 2)
    used = inside(lane, width)
    values = tl.load(x + row * x_stride + lane, used, other=0.0).to(tl.float32)
    scaled = values / tl.sqrt(tl.sum(values * values) / width + eps)
    tl.store(out + row * out_stride + lane, scaled * tl.load(weight + lane, used), used)
"""
ADAPTER = """
import oracle
from my_kernels import norm

# Far rows would kill the mutant without int64, which is here to survive.
@oracle.kernel("rms_norm", dtypes=["float32"], device="cpu", assumes=["small_tensors"])
def rms_norm(x, weight, eps):
    out, width = x.new_empty(x.shape), x.shape[1]
    block = 2 * 2 ** width.bit_length() - 1
    norm[(len(x),)](out, x, weight, width, eps, out.stride(0), x.stride(0), block)
    return out
"""


def changes(body, signature="x"):
    text = f"# é\n@jit\ndef kernel({signature}):\n    {body}\nafter = 1\n"
    found = mutants("file.py", text, 2)
    for each in found:
        assert ast.parse(each.text).body[1].lineno == ast.parse(text).body[1].lineno
        assert each.after in ast.unparse(ast.parse(each.text))
    return {each.after for each in found}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("é = 'é'; y = a <= b", {"a < b"}),
        ("y = n - 1", {"n"}),
        ("y = tl.cdiv(n, 4)", {"n // 4"}),
        ("for i in tl.range(a, b, 2): pass", {"a + 1", "a - 1", "b + 1", "b - 1"}),
        ("y = tl.load(p,\n mask=m,\n other=0)", {"tl.load(p)"}),
        ("tl.store(p, y, a & b)", {"tl.store(p, y)", "a", "b"}),
        ("y = tl.where(m, z, float('-inf'))", {"z"}),
        ("y = tl.cast(a, tl.int64) * b.to(tl.int64) * c.to(tl.float32)", {"a", "b"}),
        ("y = stride_k_0 * a + stride_k_1", {"stride_k_0", "stride_k_1"}),
        ("y = k_strides[0] + v_strides[0]", {"k_strides[0]", "v_strides[0]"}),
        ("tl.static_assert(n < 4); y = tl.load(p)", set()),
    ],
)
def test_the_changes_keep_the_lines_in_place(body, expected):
    assert changes(body) == expected


def test_an_annotation_is_a_cast():
    assert changes("pass", "step: tl.int64") == {"tl.int32"}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    (tmp_path / "adapter.py").write_text(ADAPTER)
    return tmp_path


@needs_triton
def test_survivors_are_listed_by_line_in_a_sibling_file(project, capsys):
    assert audit_target([str(project / "adapter.py")], QUICK, project / "out") == 0
    listed = json.loads((project / "out" / "mutants.json").read_text())["mutants"]
    fates = {(each["line"], each["after"]): each["status"] for each in listed}
    assert fates[7, "lane <= width"] == "killed"  # in a function that the kernel calls
    assert fates[17, "out_stride"] == fates[19, "tl.load(weight + lane)"] == "killed"
    assert fates[15, "BLOCK"] == "invalid"  # no power of two
    assert [key for key, status in fates.items() if status == "survived"] == [
        (15, "tl.program_id(0)")
    ]
    assert 11 not in {line for line, _ in fates}
    printed = capsys.readouterr().out
    assert "my_kernels.py:15:17  dropped int64\n  - tl.program_id(0).to(tl.int64)\n" in printed
    assert f"Killed {len(listed) - 2} of {len(listed) - 1} mutants" in printed
    assert (project / "my_kernels.py").read_text() == KERNELS


@needs_triton
def test_a_kernel_that_fails_is_not_mutated(project, capsys):
    (project / "my_kernels.py").write_text(KERNELS.replace("/ width", ""))
    assert audit_target([str(project / "adapter.py")], QUICK, None) == 1
    assert "fails as it is" in capsys.readouterr().out


def test_a_target_without_triton_is_a_usage_error(tmp_path):
    source = "import oracle, torch\n@oracle.kernel('rms_norm')\ndef norm(x, weight, eps):\n"
    source += "    y = torch.rms_norm(x.double(), weight.shape, weight.double(), eps)\n"
    (tmp_path / "plain.py").write_text(source + "    return y.to(x.dtype)\n")
    with pytest.raises(UsageError, match=r"launches no @triton\.jit function"):
        audit_target([str(tmp_path / "plain.py")], QUICK, None)


def test_a_bad_folder_is_refused_first(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write"):
        audit_target(["missing.py"], QUICK, tmp_path / "file")
