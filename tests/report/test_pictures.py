"""A picture shows what the kernel did, and stays small whatever the case."""

import json

import pytest
import torch

from oracle.core.compare import same_bits, within
from oracle.core.expectations import Nearest
from oracle.core.picture import picture
from oracle.core.violation import Violation
from oracle.tools.zoo.attention import ATTENTION
from tests.explain.planting import bench_for

CASE = {
    "dtype": "bfloat16",
    "heads": (1, 1),
    "head_size": 32,
    "page_size": 8,
    "query_lens": (1,),
    "seq_lens": (13,),
    "probe": "census",
}


def pictured(hooks, **fields):
    bench = bench_for(ATTENTION, hooks)
    with pytest.raises(Violation) as caught:
        bench.call(bench.op.build(bench.op.case_type(**CASE | fields)))
    found = picture(bench.op, caught.value, bench)
    assert len(json.dumps(found, allow_nan=False)) < 8000
    return found


def compared(judge, *tensors):
    with pytest.raises(Violation) as caught:
        judge("out", *tensors)
    return picture(None, caught.value, None)


def one_more_key(s):
    return [(seq, first, count, length + 1) for seq, first, count, length in s.batch]


@pytest.mark.parametrize(
    ("hooks", "fields", "cells"),
    [
        ({"visible": lambda s: s.visible & (s.j != 7)}, {}, ["=======-", "=====___"]),
        ({"near": lambda s: s.behind <= s.window}, {"window": 3}, ["........", ".+===___"]),
        ({"logits": lambda s: s.logits + 0.6931 * (s.j == 8)}, {}, ["========", "2====___"]),
        ({"batch": one_more_key}, {"unused": "large"}, ["========", "=====+__"]),
        ({"rows": lambda s: s.rows * 1.5}, {}, ["========", "=====___"]),
    ],
)
def test_the_keys_are_those_that_the_kernel_saw(hooks, fields, cells):
    pages = pictured(hooks, **fields)["keys"]["pages"]
    assert [page["cells"] for page in pages] == cells
    assert [page["first"] for page in pages] == [0, 8]


def test_a_long_sequence_keeps_the_page_that_is_wrong():
    hooks = {"visible": lambda s: s.visible & (s.j != 1500)}
    keys = pictured(hooks, seq_lens=(2000,), page_size=128, head_size=128)["keys"]
    (wrong,) = (page for page in keys["pages"] if "-" in page["cells"])
    assert wrong["first"] == 1408
    assert wrong["cells"].index("-") == (1500 - 1408) // keys["slots_per_cell"]
    assert len(keys["pages"]) + keys["pages_left_out"] == 16 > len(keys["pages"])


def test_an_error_stands_at_its_token_and_head():
    expected = torch.ones(100, 3, 200, dtype=torch.float64)
    got, judged = expected.clone(), torch.arange(100) > 0
    got[50, 2, 150], got[99, 0, 0], got[0] = 1.5, 1.05, torch.nan
    found = compared(within, got, expected, expected / 10, judged)
    errors, lanes = found["errors"], found["lanes"]
    assert (errors["axes"], errors["shape"]) == (["token", "head"], [100, 3])
    shown = {index: row for index, row in enumerate(errors["rows"]) if row != "0 0 0"}
    assert shown == {50 // errors["steps"][0]: "0 0 5", 99 // errors["steps"][0]: "0.5 0 0"}
    assert lanes["place"] == "out[50, 2, :]"
    assert lanes["got"].split()[150 - lanes["first"]] == "1.5"
    assert set(lanes["expected"].split()) == {"1"} and set(lanes["bound"].split()) == {"0.1"}


def nearest(name, got, exact):
    Nearest(exact).check(name, {name: got})


def test_exact_results_are_wrong_or_right():
    exact = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=torch.float64)
    got = torch.tensor([[1.0, 2.0], [torch.nan, 4.0]]).to(torch.float8_e4m3fn)
    for found in (compared(nearest, got, exact), compared(same_bits, got, exact.to(got.dtype))):
        assert found["errors"]["rows"] == ["0 0", "inf 0"]
        assert (found["lanes"]["got"], found["lanes"]["expected"]) == ("nan 4", "3 4")


def test_a_vector_has_lanes_alone_and_a_scalar_nothing():
    found = compared(same_bits, torch.tensor([1, 2]), torch.tensor([1, 3]))
    assert not found["errors"] and found["lanes"]["expected"] == "1 3"
    assert compared(same_bits, torch.tensor(1), torch.tensor(2)) is None


def test_a_stray_write_has_its_offset():
    def scribble(s):
        s.arguments["q"][0, 0, 5] = 7

    assert pictured({"done": scribble})["stray"] == {"buffer": "q", "size": 32, "offset": 5}
