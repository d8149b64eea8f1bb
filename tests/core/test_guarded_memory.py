"""Every byte that a kernel must leave alone is watched."""

import pytest
import torch

from oracle.core.buffer import VIEWS, span
from oracle.core.memory import Memory
from oracle.core.mirror import MirroredMemory
from oracle.core.violation import Violation


def sealed(view="dense", shape=(3, 2, 8), sparse=False):
    memory = Memory(torch.device("cpu"), {})
    memory.begin({"x": view})
    tensor = memory.empty("x", shape, torch.float16, sparse=sparse)
    tensor[1] = 1
    memory.writable("row", tensor, 1)
    memory.seal()
    return memory, tensor


def poke(tensor, offset):
    tensor.as_strided((), (), tensor.storage_offset() + offset).fill_(7)


@pytest.mark.parametrize("view", [view for view in VIEWS if not view.startswith("far")])
def test_a_view_keeps_its_lanes_dense_and_overlaps_nothing(view):
    _, tensor = sealed(view)
    assert tensor.stride(-1) == 1 and tensor.is_contiguous() == (view in ("dense", "shifted"))
    assert tensor[0].isnan().all() and tensor[2].isnan().all()


@pytest.mark.parametrize("view", [view for view in VIEWS if not view.startswith("far")])
def test_a_write_to_any_element_but_the_writable_ones_is_found(view):
    _, tensor = sealed(view)
    addresses = torch.arange(span(tensor.shape, tensor.stride()))
    allowed = set(addresses.as_strided(tensor.shape, tensor.stride())[1].flatten().tolist())
    for offset in range(-3, len(addresses) + 3):
        memory, tensor = sealed(view)
        poke(tensor, offset)
        if offset in allowed:
            assert (memory.harvest()["row"] == 7).sum() == 1
            assert (tensor[1] == 1).all(), "a harvest undoes the write"
        else:
            with pytest.raises(Violation) as caught:
                memory.harvest()
            assert caught.value.evidence["offset"] == offset


@pytest.mark.parametrize("offset", [5, 2**31 + 3, 3 - 2**31])
def test_a_stray_write_is_found_anywhere_in_a_huge_pool_and_where_it_would_wrap_to(offset):
    memory, tensor = sealed(shape=(2**21 + 1, 8, 128), sparse=True)
    assert set(memory.harvest()) == {"row"}
    poke(tensor, offset)
    with pytest.raises(Violation) as caught:
        memory.harvest()
    assert caught.value.evidence["offset"] == offset


def test_scratch_is_poisoned_or_kept_and_is_guarded():
    memory, _ = sealed()
    for zeroed in (False, True):
        memory.scratch(str(zeroed), [4], torch.float32, zeroed).add_(1)
    assert memory.scratch("False", [4], torch.float32, False).isnan().all()
    assert memory.scratch("True", [4], torch.float32, True).tolist() == [1] * 4
    poke(memory.scratch("False", [4], torch.float32, False), 4)
    with pytest.raises(Violation, match="past the end of scratch"):
        memory.harvest()


def test_a_second_call_gets_the_same_addresses():
    memory, first = sealed()
    memory.begin({})
    second = memory.empty("x", first.shape, first.dtype)
    assert second.data_ptr() == first.data_ptr() and second.isnan().all()


def test_a_mirror_hands_the_kernel_a_copy_and_checks_that():
    memory = MirroredMemory(torch.device("cpu"), {})
    memory.begin({"x": "padded"})
    draft = memory.put("x", torch.ones(3, 8))
    memory.writable("row", draft, 1)
    memory.seal()
    tensor = memory.handed(draft)
    assert tensor is memory.tensors["x"] and tensor.data_ptr() != draft.data_ptr()
    assert tensor.stride() == draft.stride() and (tensor == 1).all()
    tensor[1] = 2
    assert memory.changed("x") and (memory.harvest()["row"] == 2).all() and (tensor == 1).all()
    poke(tensor, -1)
    with pytest.raises(Violation, match="1 elements before the start of x"):
        memory.harvest()
    memory.seal()
    assert (memory.harvest()["row"] == 1).all()


def test_a_result_with_its_own_poison_shows_a_stray_minus_one():
    memory = Memory(torch.device("cpu"), {})
    memory.poison = 0x80
    indices = memory.result("indices", [4], torch.int32)
    memory.seal()
    indices.as_strided((), (), indices.storage_offset() + 4).fill_(-1)
    with pytest.raises(Violation, match="past the end of indices"):
        memory.harvest()
