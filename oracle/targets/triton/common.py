"""What the kernels share: their formats, how they are compiled, and how they address rows."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from oracle.declare import UsageError

DTYPES = ("bfloat16", "float16", "float32")
WEIGHT_DTYPES = ("auto", "float32")
CACHE_DTYPES = ("auto", "float8_e4m3fn", "float8_e5m2", "int8")
PROMISES = ("deterministic", "graph_safe")
ROW_PROMISES = (*PROMISES, "batch_invariant")  # of kernels that take each row alone


class Chip(NamedTuple):
    """What the tuning needs to know of a GPU."""

    processors: int
    shared_bytes: int  # that one program may use
    overlaps_launches: bool  # programmatic dependent launch, from Hopper on
    tile_elements: int = 2048  # for one program of a kernel that is bound by memory


# Every program is slow to interpret, so the interpreter gets few of them.
INTERPRETER = Chip(16, 227 * 1024, overlaps_launches=False, tile_elements=8192)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda" or triton.knobs.runtime.interpret:
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)
    return Chip(card.multi_processor_count, card.shared_memory_per_block_optin, card.major >= 9)


def unspecialised_jit(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit`, compiled once for all values of the run-time arguments.

    Triton would compile anew for every combination of integers that are 1 or multiples of 16.
    All that matters here is whether rows allow wide loads, and `is_aligned` says that in one bit.
    """
    parameters = inspect.signature(function).parameters.values()
    run_time = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=run_time)


def overlapping(device: torch.device) -> dict[str, bool]:
    """Launch options that let a kernel be scheduled while the one before it still runs."""
    return dict.fromkeys(("OVERLAP", "launch_pdl"), chip_of(device).overlaps_launches)


def require_shapes(**expected: tuple[torch.Tensor | None, Sequence[int]]) -> None:
    """Each tensor has its shape, and stride 1 on its last axis. -1 stands for any size."""
    for name, (x, shape) in expected.items():
        if x is None:
            continue
        sizes = zip(shape, x.shape, strict=False)
        if x.dim() != len(shape) or any(wanted not in (-1, size) for wanted, size in sizes):
            wanted = ", ".join("any" if size == -1 else str(size) for size in shape)
            raise UsageError(f"{name} must have shape [{wanted}], not {list(x.shape)}")
        if x.stride(-1) != 1 and x.shape[-1] > 1 and x.numel():
            raise UsageError(f"the last axis of {name} must have stride 1, not {x.stride(-1)}")


def is_aligned(*tensors: torch.Tensor) -> bool:
    """Whether each row (the last axis) of these tensors starts at a multiple of 16 bytes."""
    return all(
        x.data_ptr() % 16 == 0 and all(step * x.itemsize % 16 == 0 for step in x.stride()[:-1])
        for x in tensors
    )


def aligned_like(pool: torch.Tensor, *inputs: torch.Tensor) -> tuple[bool, list[torch.Tensor]]:
    """Whether a pool's rows allow wide loads, and the inputs, copied if only theirs would not.

    Wide loads change the order of a sum. So that must not depend on where an input happens to lie.
    """
    aligned = pool.shape[-1] % 8 == 0 and is_aligned(pool)
    dense = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return aligned, [dense(x) if aligned and not is_aligned(x) else x for x in inputs]


def lanes_for(head_size: int) -> int:
    """The width of a tile that holds one head: a power of two, and enough for a tensor core."""
    return max(16, triton.next_power_of_2(head_size))


def row_sizes(*tensors: torch.Tensor) -> dict[str, int]:
    """The constants of a kernel that goes through the rows of these tensors in tiles."""
    head_size = tensors[0].shape[-1]
    lanes = lanes_for(head_size)
    rows = max(1, chip_of(tensors[0].device).tile_elements // lanes)
    return {"ROWS": rows, "HEAD": head_size, "LANES": lanes, "ALIGNED": is_aligned(*tensors)}


def tiles_of(x: torch.Tensor, rows: int) -> int:
    """How many tiles cover the heads of all tokens."""
    return -(-x.shape[0] * x.shape[1] // rows)


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Begin an `overlapping` kernel: wait for the one before, and let the next be scheduled."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def place_in_grid(middle: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's place in [any, middle, last]. Such programs run in the order of memory."""
    program = tl.program_id(0).to(tl.uint32)
    middle, last = middle.to(tl.uint32), last.to(tl.uint32)
    places = program // last // middle, program // last % middle, program % last
    return places[0].to(tl.int32), places[1].to(tl.int32), places[2].to(tl.int32)


@triton.jit
def in_eights(size: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """`size`, which is a multiple of 8 if ALIGNED. A mask allows wide loads only if that shows."""
    return size // 8 * 8 if ALIGNED else size


@triton.jit
def moved(pointers: tl.tensor, offset: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """pointers + offset, a tile of two or three axes. If ALIGNED, so is each of its rows."""
    pointers += offset
    if ALIGNED:  # the hint must be here: it is dropped from a function's argument
        if len(pointers.shape) == 2:
            pointers = tl.multiple_of(pointers, [1, 16])
        else:
            pointers = tl.multiple_of(pointers, [1, 1, 16])
    return pointers


@triton.jit
def rows_of(
    tile: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token and the head of each row of a tile, and whether it is live."""
    row = tile * ROWS + tl.arange(0, ROWS)
    return row // HEADS, row % HEADS, row < tokens * HEADS


@triton.jit
def row_tile(
    starts: tl.tensor,
    live: tl.tensor,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers [rows, LANES] to the heads that begin at `starts`, and the mask of the real ones."""
    lane = tl.arange(0, LANES)[None, :]
    return moved(starts[:, None], lane, ALIGNED), live[:, None] & (lane < HEAD)


@triton.jit
def load_rows(
    starts: tl.tensor,
    live: tl.tensor,
    HEAD: tl.constexpr,
    LANES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Rows that are not live are not read: they give 0, whatever their memory holds."""
    pointers, mask = row_tile(starts, live, HEAD, LANES, ALIGNED)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_rows(
    starts: tl.tensor, live: tl.tensor, rows: tl.tensor, HEAD: tl.constexpr, ALIGNED: tl.constexpr
) -> None:
    pointers, mask = row_tile(starts, live, HEAD, rows.shape[1], ALIGNED)
    tl.store(pointers, rows, mask)
