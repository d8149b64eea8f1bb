"""A rotation as a kernel's arguments and results, and the way back from a caller's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral

import torch
from torch import Tensor

from oracle.core.caller import match_results
from oracle.core.case import require
from oracle.core.memory import Memory
from oracle.core.op import Op, Outputs, Result
from oracle.declare import dtype_name
from oracle.ops.rope.case import RopeCase, Rotation, Table

Arguments = Mapping[str, object]


def pack(rotation: Rotation, memory: Memory) -> dict[str, object]:
    rotation.table.put(memory)
    return {**vars(rotation), **rotation.weights, "interleaved": rotation.case.interleaved}


def results(rotation: Rotation) -> list[Result]:
    named = (("q", rotation.q), ("k", rotation.k))
    return [Result(name, tuple(x.shape), x.dtype) for name, x in named]


def read_rotation(op: Op, arguments: Arguments) -> Rotation:
    q, k = (op.given(arguments, name, 3).cpu() for name in "qk")
    positions = op.given(arguments, "positions").long().cpu().contiguous()
    cos_sin = op.given(arguments, "cos_sin", 2).cpu()
    (length, size), (tokens, _, head_size) = cos_sin.shape, q.shape
    alike = (len(k), k.shape[2], k.dtype) == (tokens, head_size, q.dtype)
    require(alike, "q and k must have the same tokens, head size and dtype")
    fits = size % 2 == 0 and 0 < size <= head_size
    require(fits, f"cos_sin needs an even width of at most {head_size}, not {size}")
    require(((positions >= 0) & (positions < length)).all(), "a position lies outside cos_sin")
    case = RopeCase(
        dtype=dtype_name(q.dtype),
        tokens=tokens,
        heads=(q.shape[1], k.shape[1]),
        head_size=head_size,
        rotary_factor=min((size + 0.5) / head_size, 1),
        interleaved=bool(arguments.get("interleaved")),
    )
    case, axis_map = _with_axes(op, case, arguments)
    wanted = [3, tokens] if case.sections else [tokens]
    told = f"{'with' if case.sections else 'without'} sections or axis_map"
    shape = list(positions.shape)
    require(shape == wanted, f"positions must be {wanted} {told}, not {shape}")
    return Rotation(case, q, k, positions, Table(length, torch.arange(length), cos_sin), axis_map)


def _with_axes(op: Op, case: RopeCase, arguments: Arguments) -> tuple[RopeCase, Tensor | None]:
    """The valid case with its sections, and its map."""
    sections, axis_map = arguments.get("sections"), None
    if arguments.get("axis_map") is not None:
        axis_map, pairs = op.given(arguments, "axis_map", 1).int().cpu(), case.rotary_size // 2
        valid = len(axis_map) == pairs and ((axis_map >= 0) & (axis_map < 3)).all()
        require(valid, f"axis_map needs 0, 1 or 2 for each of the {pairs} pairs")
        if sections is None:
            sections, case = axis_map.bincount(minlength=3), case.but(shuffled=True)
    counts = sections.tolist() if isinstance(sections, Tensor) else sections
    whole = isinstance(counts, Sequence) and all(isinstance(n, Integral) for n in counts)
    require(counts is None or whole, f"sections must be three ints, not {sections!r:.40}")
    if isinstance(counts, Sequence):
        style = arguments.get("section_style", "blocks")
        case = case.but(sections=tuple(map(int, counts)), section_style=style)
    case.validate()
    if case.shuffled or (own := case.axis_map()) is None:
        return case, axis_map
    require(axis_map is None or axis_map.equal(own), "axis_map and sections disagree")
    return case, own


def read_results(rotation: Rotation, arguments: Arguments, returned: object) -> Outputs:
    """q and k among the arguments are copies from before an in-place call."""
    outputs = match_results(returned, results(rotation), {})
    given = {x.data_ptr() for name in "qk" if isinstance(x := arguments[name], Tensor)}
    shared = any(x.numel() and x.data_ptr() in given for x in outputs.values())
    require(not shared, "pass clones of q and k from before the call")
    return {name: tensor.cpu() for name, tensor in outputs.items()}
