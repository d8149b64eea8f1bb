"""What is checked is what callers get, and no kernel that a file declares is left out."""

import itertools
import sys

import pytest

from oracle.declare import UsageError, unknown
from oracle.engine import targets
from oracle.engine.worker import loading

PRELUDE = """
import functools, oracle
declare = oracle.kernel("rms_norm")
def wrapping(f):
    return functools.wraps(f)(lambda **named: "outer")
def bare(f):
    return lambda **named: f and "outer"
class Holder:
    def __init__(self, f): self.f = f
    def __call__(self, **named): return "outer"
"""
NORM = "def norm(x): return 'inner'\n"
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])

    def kernels(source, name=""):
        path = tmp_path / f"declared_{next(_numbers)}.py"
        path.write_text(PRELUDE + source)
        return loading.load(*targets.resolve(f"{path}{name}"))[0]

    return kernels


def results(kernels):
    return {name: each.problem or each.function(x=0) for name, each in kernels.items()}


@pytest.mark.parametrize(
    "source",
    [
        *(f"@{outer}\n@declare\n{NORM}" for outer in ("wrapping", "bare", "Holder")),
        *(f"@declare\n{NORM}norm = {outer}(norm)" for outer in ("wrapping", "bare", "Holder")),
        *(f"norm = {outer}(declare(lambda x: 0))" for outer in ("wrapping", "bare", "Holder")),
        f"@bare\n@Holder\n@wrapping\n@declare\n{NORM}",
        f"@declare\n{NORM}def norm(x): return 'outer'",
    ],
)
def test_what_is_above_the_declaration_runs(load, source):
    assert results(load(source)) == {"norm": "outer"}


def test_kernels_are_found_in_classes_and_containers(load):
    source = """
class Backend:
    @staticmethod
    @declare
    def static(x): return 1
    @classmethod
    @declare
    def of_class(cls, x): return 2
    @declare
    def method(self, x): return 3
    class Inner:
        @staticmethod
        @bare
        @declare
        def deep(x): return 0
backend = Backend()
TABLE = {"fast": [(declare(lambda x: 4),)], (64, "bf16"): declare(lambda x: 5)}
AGAIN = [Backend.static, TABLE]
BY_OBJECT = {object(): Holder(declare(lambda x: 0))}
"""
    found = results(load(source))
    assert found == {
        "Backend.static": 1,
        "Backend.of_class": 2,
        "backend.method": 3,
        "Backend.Inner.deep": "outer",
        "TABLE.fast.0.0": 4,
        "TABLE.64_bf16": 5,
        "BY_OBJECT.item0": "outer",
    }
    assert results(load(source, ":TABLE.fast.0.0")) == {"TABLE.fast.0.0": 4}


def test_the_function_behind_a_kernel_is_not_a_second_one(load):
    source = f"V = []\nfor n in (1, 2):\n    {NORM}    V.append(declare(norm))"
    assert results(load(source)) == {"V.0": "inner", "V.1": "inner"}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("declare(lambda x: 0)", "line 11 declares cannot be reached"),
        ("KERNELS = {declare(lambda x: 0)}", "cannot be reached"),
        (f"@declare\n{NORM}@declare\n{NORM}", "line 11 declares cannot be reached"),
        (f"@declare\n@declare\n{NORM}", "line 12 declares cannot be reached"),
        ("class A:\n    @declare\n    def norm(self, x): ...", "make an instance"),
        (f"@(lambda f: lambda *args: f(*args))\n@declare\n{NORM}", "pass **kwargs on"),
    ],
)
def test_one_that_cannot_be_called_says_why(load, source, words):
    (problem,) = filter(None, (each.problem for each in load(source).values()))
    assert words in problem


def test_a_wrapped_kernel_in_a_list_fails_and_a_lost_one_is_an_error(search, tmp_path):
    (tmp_path / "k.py").write_text(
        "import oracle, torch\n"
        "declare = oracle.kernel('tpu_max_seqs')\n"
        "right = lambda max_model_len, page_size: 2**17 // -(-max_model_len // page_size)\n"
        "V = [(lambda f: lambda **named: f(**named) + 1)(declare(right))]\n"
        "declare(right)\n"
    )
    report = search(str(tmp_path / "k.py"), fail_fast=True)
    verdicts = {each.name: each.verdict for each in report.kernels}
    assert verdicts == {"V.0": "fail", "line_5.lambda": "load_error"}


def test_a_folder_with_a_built_in_name_is_refused_with_both_spellings(tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "norm.py").touch()
    assert [each.label for each in targets.resolve("oracle.targets.triton")] == ["triton"]
    monkeypatch.chdir(tmp_path)
    for spec in ("triton", "triton:qk_norm"):
        with pytest.raises(UsageError, match=r"oracle\.targets\.triton for .* \./triton for yours"):
            targets.resolve(spec)
    assert [each.label for each in targets.resolve("./triton")] == ["triton/norm.py"]
    (ours,) = targets.resolve(targets.recorded("triton:qk_norm"))
    assert ours.module == ours.label == "oracle.targets.triton" and ours.name == "qk_norm"
    assert ours.module in [each.module for each in targets.ours()]


@pytest.mark.parametrize(
    ("given", "meant"),
    [("value_size", None), ("pge_size", "page_size"), ("block_tables", "block_table")],
)
def test_only_a_slip_gets_a_suggestion(given, meant):
    text = unknown("parameter", given, ["page_size", "block_table"])
    assert f"Did you mean {meant!r}" in text if meant else "Did you mean" not in text
