"""`oracle bench` on defined ops: their sizes and costs, and how large results are judged."""

import functools

import pytest
import torch
from jaxtyping import Float, Int64
from torch import Tensor

import oracle
from oracle.core import registry
from oracle.core.violation import Violation
from oracle.declare import UsageError, declaration
from oracle.tools.bench import derived, repeating
from oracle.tools.bench.request import Declared, Request


@oracle.op
def gated(x: Float[Tensor, "rows 2*width"]) -> Float[Tensor, "rows width"]:
    gate, up = x.chunk(2, -1)
    return gate.sigmoid() * up


@oracle.op
def product(a: Float[Tensor, "M K"], b: Float[Tensor, "N K"]) -> Float[Tensor, "M N"]:
    return a @ b.T


@oracle.op(ids=oracle.below("vocab_size"))
def embed(
    table: Float[Tensor, "vocab_size hidden_size"], ids: Int64[Tensor, " tokens"]
) -> Float[Tensor, "tokens hidden_size"]:
    return table[ids]


@oracle.op(head_size=[32, 64])
def doubled(x: Float[Tensor, "tokens head_size"]) -> Float[Tensor, "tokens head_size"]:
    return 2 * x


@oracle.op
def running(x: Float[Tensor, "rows width"]) -> Float[Tensor, "rows width"]:
    return x.cumsum(0) / x.abs().amax(1, keepdim=True)


@oracle.op
def late_sign(x: Float[Tensor, " rows"]) -> Float[Tensor, " rows"]:
    return x * (1 - 2 * (torch.arange(len(x)) >= 5000))


def task_of(definition, *shapes, on_cpu=True, options=None, **flags):
    op = registry.bind(declaration(oracle.kernel(definition, **options or {})(lambda: None)))
    kernel = Declared(op.name, ["bfloat16"], ["auto"], [], functools.partial(derived.lay_out, op))
    (task,) = Request(shapes, **flags).tasks([kernel], on_cpu)
    return op, task


@pytest.mark.parametrize(("on_cpu", "least"), [(True, 2**23), (False, 2**28)])
def test_free_axes_grow_until_a_call_moves_enough(on_cpu, least):
    _, task = task_of(gated, on_cpu=on_cpu)
    sizes, layout = dict(task.size.axes), task.lay_out()
    assert least <= layout.bytes == 6 * sizes["rows"] * sizes["width"] < 2 * least
    assert (layout.flops, task.model.name) == (0, "no model")


def test_sizes_are_given_by_name_and_products_are_counted():
    _, task = task_of(product, "Product: M=4,096, N=14336, K=1000")
    assert task.size_in_words == "M=4096,K=1000,N=14336"
    assert task.lay_out().flops == 2 * 4096 * 14336 * 1000


def test_a_model_gives_its_sizes_and_a_table_counts_the_rows_that_are_read():
    _, task = task_of(embed, "embed:tokens=64", models=["qwen3-32b"])
    assert dict(task.size.axes) == {"vocab_size": 151936, "hidden_size": 5120, "tokens": 64}
    assert task.lay_out().bytes == 2 * 64 * 5120 * 2 + 64 * 8


@pytest.mark.parametrize(
    ("keywords", "size"), [({}, 64), ({"options": {"head_size": [32]}}, 32), ({"head_size": 8}, 8)]
)
def test_a_list_comes_before_the_usual_model_but_not_before_a_flag(keywords, size):
    _, task = task_of(doubled, "doubled:10", **keywords)
    assert dict(task.size.axes) == {"tokens": 10, "head_size": size}


@pytest.mark.parametrize(
    ("definition", "shape", "words"),
    [
        (gated, "gated:row=4", "Did you mean 'rows'"),
        (gated, "gated:rows=0", "cannot read"),
        (gated, "gated:rows=9999999,width=9999999", "number of elements"),
        (running, "running:rows=16384,width=16384", "too large to judge"),
    ],
)
def test_a_size_that_cannot_be_timed_is_named(definition, shape, words):
    with pytest.raises(UsageError, match=words):
        task_of(definition, shape)


@pytest.mark.parametrize(
    ("definition", "sizes", "shortened"),
    [
        (gated, {"rows": 4096, "width": 14336}, ["rows"]),
        (product, {"M": 8192, "K": 8192, "N": 8192}, ["M", "N"]),
        (running, {"rows": 4096, "width": 4096}, []),
        (late_sign, {"rows": 2**22}, []),
    ],
)
def test_only_independent_axes_repeat(definition, sizes, shortened):
    op = registry.unbound(definition)
    block = repeating.block_of(op, op.parse({"dtype": "bfloat16", **sizes}))
    assert [name for name in sizes if block.sizes[name] != sizes[name]] == shortened


@pytest.mark.parametrize("place", [(0, 0), (70, 299), (299, 150), (299, 299)])
def test_every_element_of_a_repeated_case_is_judged(monkeypatch, place):
    monkeypatch.setattr(repeating, "_BLOCK_COST", 2**16)
    op = registry.unbound(product)
    inputs = repeating.build(op, op.parse({"dtype": "bfloat16", "M": 300, "N": 300, "K": 16}))
    assert max(inputs.block.sizes.values()) < 150
    a, b = inputs.tensors.values()
    out = (a.float() @ b.float().T).bfloat16()
    assert repeating.judged(op, inputs, {"out": out}).share <= 1
    out[place] += 4
    with pytest.raises(Violation):
        repeating.judged(op, inputs, {"out": out})
