"""A fault of an op's author is a usage error that names the line, and never a verdict."""

import inspect
import re
import sys

import numpy as np
import pytest
import torch
from jaxtyping import Float, Float64, Int64
from torch import Tensor

import oracle
from oracle import declare
from oracle.core import registry

Rows = Float[Tensor, "rows width"]


def raises(x: Rows) -> Rows:
    y = x * 2
    return y + x.T  # here


def changes_its_input(x: Rows) -> Rows:
    x[0] *= 2  # here
    return x


def returns_the_wrong_shape(x: Rows) -> Rows:
    y = x * 2
    return y.T  # here


def returns_integers(x: Rows) -> Rows:
    return x.long()  # here


def leaves_torch(x: Rows) -> Rows:
    y = np.tanh(x.numpy())  # here
    return torch.from_numpy(y)


def transforms(x: Rows) -> Rows:
    y = torch.fft.fft(x)  # here
    return y.real


def draws(x: Rows) -> Rows:
    return x + torch.rand_like(x)  # here


def overflows(x: Rows) -> Rows:
    y = (x + 1000).exp()  # here
    return y / y.sum(-1, keepdim=True)


def indexes_blindly(x: Rows, index: Int64[Tensor, " rows"]) -> Rows:
    return x[index + 99]  # here


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (raises, "raised RuntimeError"),
        (changes_its_input, "changes its input x"),
        (returns_the_wrong_shape, r"shape \[5, 4\]"),
        (returns_integers, "in int64"),
        (leaves_torch, "cannot follow values that leave torch"),
        (transforms, "cannot follow aten._fft"),
        (draws, "random numbers"),
        (overflows, "overflows on standard normal values"),
        (indexes_blindly, "oracle.below"),
    ],
)
def test_a_faulty_reference_is_named_by_its_line(reference, words):
    lines, first = inspect.getsourcelines(reference)
    line = first + next(index for index, text in enumerate(lines) if "# here" in text)
    kernel = oracle.kernel(oracle.op(reference))(lambda x: x)
    with pytest.raises(oracle.UsageError, match=words) as caught:
        registry.bind(declare.declaration(kernel))
    assert f"{__file__}, line {line}" in str(caught.value)


def bare(x: Tensor) -> Rows: ...
def unannotated(x) -> Rows: ...
def no_result(x: Rows): ...
def no_values(x: Rows, eps: float) -> Rows: ...
def batched(x: Float[Tensor, "*batch width"]) -> Rows: ...
def wide(x: Float64[Tensor, "rows width"]) -> Rows: ...
def loose_axis(x: Rows) -> Float[Tensor, "rows k"]: ...
def fine(x: Rows) -> Rows: ...
def rope(x: Rows) -> Rows: ...


@pytest.mark.parametrize(
    ("reference", "keywords", "words"),
    [
        (bare, {}, "annotate x with its dtype and its shape"),
        (unannotated, {}, "annotate x"),
        (no_result, {}, "annotate each result"),
        (no_values, {}, "eps needs values to draw"),
        (no_values, {"eps": []}, "empty list"),
        (batched, {}, "cannot read the axis '*batch'"),
        (wide, {}, "x is Float64"),
        (loose_axis, {}, "no argument has the result's axis 'k'"),
        (fine, {"widht": [1]}, "Did you mean 'width'?"),
        (fine, {"width": [0]}, "list sizes from 1"),
        (fine, {"x": oracle.below("rows")}, "x holds indices"),
        (rope, {}, "one of the oracle's own ops"),
    ],
)
def test_a_definition_that_cannot_be_read_says_what_to_write(reference, keywords, words):
    with pytest.raises(oracle.UsageError, match=re.escape(words)):
        oracle.op(**keywords)(reference)


def test_a_package_ships_an_op_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "shipped_ops.py").write_text(
        "from __future__ import annotations\nimport oracle\n"
        "@oracle.op\n"
        "def shipped(x: Float[Tensor, 'rows width']) -> Float[Tensor, 'rows width']:\n"
        "    return x / 2\n"
    )
    (record := tmp_path / "shipped-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: shipped\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[oracle.ops]\nmine = shipped_ops\n")
    monkeypatch.syspath_prepend(tmp_path)
    declare.load_shipped_ops.cache_clear()
    kernel = oracle.kernel("shipped", width=[8])(lambda x: x / 2)
    assert registry.bind(declare.declaration(kernel)).axes()["width"] == (8,)
    del sys.modules["shipped_ops"]
