"""Under `watch`, an interpreted kernel is stopped before it leaves its buffers, and only then."""

import linecache
import mmap

import pytest
import torch
import triton
import triton.language as tl

from oracle.runtimes.interpreters import OutOfBounds, watch


@triton.jit
def touch(x, offsets, live, ACCESS: tl.constexpr):
    pointers = x + tl.load(offsets + tl.arange(0, 2))
    if ACCESS == "load":
        tl.load(pointers, tl.arange(0, 2) < live)
    elif ACCESS == "store":
        tl.store(pointers, 1.0, tl.arange(0, 2) < live)
    else:
        tl.atomic_add(pointers, 1.0, tl.arange(0, 2) < live)


@triton.jit
def nested(x, offsets, live, ACCESS: tl.constexpr):
    touch(x, offsets, live, ACCESS)


def run(x, offsets, access="store", live=2):
    nested[(1,)](x, torch.tensor(offsets), live, access)


@pytest.mark.parametrize("access", ["load", "store", "atomic_add"])
@pytest.mark.parametrize("offset", [-1, 8, 2**40])
def test_a_stray_access_is_stopped_and_located(access, offset):
    memory = torch.zeros(32)
    x = memory[8:16]
    with pytest.raises(OutOfBounds) as caught, watch({"x": x, "other": torch.zeros(4)}):
        run(x, [0, offset], access)
    error = caught.value
    assert error.access == ("load" if access == "load" else "store")
    assert offset == 2**40 or (error.buffer, error.offset) == ("x", offset)
    file, number = error.where.split(":")
    line = linecache.getline(__file__, int(number)).strip()
    assert file == "bounds.py"
    assert line.startswith(f"tl.{access}(pointers")
    assert line in str(error)
    assert not memory.any()


def test_masked_lanes_may_point_anywhere():
    x = torch.zeros(4)
    with watch({"x": x}):
        run(x, [3, 2**40], live=1)
    assert x.tolist() == [0, 0, 0, 1]


def test_one_access_may_reach_two_buffers_and_the_mapping_is_live():
    memory = torch.zeros(8)
    buffers = {"k": memory[:2]}
    with watch(buffers):
        buffers["v"] = memory[6:]
        run(memory[:2], [1, 6])
    assert memory.nonzero().flatten().tolist() == [1, 6]


def test_an_adapters_own_tensor_is_allowed_within_its_storage():
    own = torch.zeros(8)
    with watch({"q": torch.zeros(1)}):
        run(own[:2], [0, 7])
        with pytest.raises(OutOfBounds):
            run(own[:2], [0, -(2**40)])
    assert own.nonzero().flatten().tolist() == [0, 7]


def test_pointers_made_from_integers_reach_anything_but_a_guard_zone():
    @triton.jit
    def indirect(table):
        tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    memory, own = torch.zeros(8), torch.zeros(1)
    with watch({"x": memory[:4]}):
        indirect[(1,)](torch.tensor([own.data_ptr()]))
        with pytest.raises(OutOfBounds, match="past the end of x, at offset 4"):
            indirect[(1,)](torch.tensor([memory[4:].data_ptr()]))
    assert own.item() == 1


def test_nothing_is_checked_outside_watch():
    memory = torch.zeros(8)
    with watch({"x": memory[:2]}):
        pass
    run(memory[:2], [0, 7])
    assert memory[7] == 1


def test_a_large_storage_is_neither_read_nor_copied():
    size = 2**26
    memory = mmap.mmap(-1, 4 * size, prot=0)  # any access to it is a segmentation fault
    with pytest.warns(UserWarning, match="not writable"):
        x = torch.frombuffer(memory, dtype=torch.float32)
    with watch({"x": x}):
        run(x, [0, size - 1], live=0)
        with pytest.raises(OutOfBounds):
            run(x, [size, size])
