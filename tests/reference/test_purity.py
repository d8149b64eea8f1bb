"""A reference leaves its inputs alone, shares no memory with them, and stays on their device."""

import copy
import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from oracle import reference as ref
from properties.reference.drawing import assert_same
from tests.reference.calls import CALLS


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def test_every_function_of_tensors_has_a_call():
    functions = {name: f for name in ref.__all__ if inspect.isfunction(f := getattr(ref, name))}
    takes = {name: str(inspect.signature(f).parameters) for name, f in functions.items()}
    assert {name for name in takes if "Tensor" in takes[name]} <= CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
def test_inputs_are_unchanged_even_if_the_result_is_overwritten(name):
    arguments = copy.deepcopy(CALLS[name])
    for tensor in tensors_in(getattr(ref, name)(**arguments)):
        tensor.fill_(77)
    assert_same(tensors_in(arguments), tensors_in(CALLS[name]))


@pytest.mark.parametrize("name", CALLS)
def test_no_tensor_is_made_on_the_default_device(name):
    with torch.device("meta"):
        result = getattr(ref, name)(**CALLS[name])
    assert_same(tensors_in(result), tensors_in(getattr(ref, name)(**CALLS[name])))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_gives_what_the_cpu_gives():
    for name, arguments in CALLS.items():
        on_gpu = getattr(ref, name)(**tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments))
        on_cpu = getattr(ref, name)(**arguments)
        for ours, expected in zip(tensors_in(on_gpu), tensors_in(on_cpu), strict=True):
            assert ours.is_cuda, name
            torch.testing.assert_close(ours.cpu(), expected, msg=name)
