"""Valid values for a definition's inputs. The format has only their names to say what they are."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from oracle.core.stream import Stream
from oracle.declare import UsageError
from oracle.spec import probes
from oracle.spec.signature import Value
from oracle.trace.files import Definition
from oracle.trace.programs import Values

# It is given the tensor as drawn, every size and tensor by name, and a stream.
Maker = Callable[[Tensor, Values, Stream], Tensor]

_FLAG = re.compile(r"(is|use|has)_.*|interleaved?|causal|.*softplus")
_SCALARS: dict[str, list[Value]] = {
    r"(.*_)?eps(ilon)?": [1e-6, 1e-5],
    r"(sm_|softmax_)?scale": [2.0**-3.5, 2.0**-4, 0.25, 1.0],
    r"(rope_)?(theta|base)": [1e4, 5e5],
    r"rope_scale": [1.0, 8.0],
    r"temperature": [1.0, 0.5, 2.0],
    r"top_p": [0.8, 0.3, 0.95],
    r"min_p": [0.3, 0.05],
    r"top_?k": [3, 1, 50],
}


def scalar_values(name: str, definition: Definition) -> list[Value]:
    """None at all, if its name tells nothing."""
    dtype = definition.inputs[name].dtype
    if size := definition.axes.get(name):
        return [size]
    if name != "return_lse" and (dtype == "bool" or _FLAG.fullmatch(name)):
        return [False, True]
    found = next((x for pattern, x in _SCALARS.items() if re.fullmatch(pattern, name)), [])
    if name in ("top_k", "topk"):
        last_axes = (shape[-1] for shape in map(definition.shape, definition.inputs) if shape)
        width = definition.axes.get(next(last_axes, "")) or 1
        return list(dict.fromkeys(min(k, width) for k in found if isinstance(k, int)))
    return found


def maker(name: str, definition: Definition) -> Maker | None:
    """None for a floating-point or boolean tensor that may hold anything."""
    dtype = definition.inputs[name].dtype
    if "int" in dtype:
        return _integers(name, definition) if dtype != "int8" else None
    if {"k", "v"} <= definition.inputs.keys() and definition.inputs.keys() & {"A_log", "beta"}:
        decay = _between(-2, 0) if "exp" in definition.reference else _between(0.1, 1)
        delta_rule: dict[str, Maker] = {"k": _unit_rows, "g": decay, "beta": _between(0, 1)}
        delta_rule["A_log"] = lambda x, *_: x.clamp(-4, 4)
        if name in delta_rule:
            return delta_rule[name]
    return next((make for pattern, make in _FLOATS.items() if re.fullmatch(pattern, name)), None)


def _unit_rows(x: Tensor, *_: object) -> Tensor:
    """A delta rule is stable only with keys no longer than 1."""
    return x / x.norm(dim=-1, keepdim=True).clamp(min=1e-30) * (1 - 2**-7)


def _probabilities(x: Tensor, _: Values, random: Stream) -> Tensor:
    """Flat and peaked rows, of which some have zeros. Samplers differ on ties, so few are left."""
    spread = 0.5 + 8 * random.uniform(*x.shape[:-1], 1)
    logits = x / x.abs().amax(-1, keepdim=True).clamp(min=1e-30) * 4 * spread
    logits = logits + random.uniform(*x.shape)
    lowest = logits < logits.median(-1, keepdim=True).values
    return logits.masked_fill(lowest & (random.uniform(*spread.shape) < 0.2), -math.inf).softmax(-1)


def _between(low: float, high: float, top: float = 0) -> Maker:
    """`top` is the share of values that are `high` itself."""

    def make(x: Tensor, _: Values, random: Stream) -> Tensor:
        return (low + random.uniform(*x.shape) * (high - low) / (1 - top)).clamp(max=high)

    return make


_FLOATS: dict[str, Maker] = {
    r"(.*_)?probs": _probabilities,
    r"top_p": _between(0.05, 1, top=0.1),
    r"min_p": _between(0.01, 0.9),
    r"temperatures?": _between(0.25, 2),
    r"(.*_)?(scales?|sf|descale)(_.*)?": _between(2**-4, 2),
}


def _integers(name: str, definition: Definition) -> Maker:
    def axis_of(pattern: str, place: int) -> str | None:
        shapes = (definition.shape(x) for x in definition.inputs if re.search(pattern, x))
        return next((shape[place] for shape in shapes if len(shape) > 1), None)

    pages = axis_of("cache$", 0)
    page_size = "page_size" if "page_size" in definition.axes else None
    vocabulary = next((axis for axis in definition.axes if "vocab" in axis), None)
    table = axis_of("^(page|block)_tables?$", 1)
    writes = any(output.param in definition.inputs for output in definition.outputs.values())
    writes |= not definition.inputs.keys().isdisjoint(definition.outputs)
    if re.fullmatch("kv_indices|page_indices|(page|block)_tables?", name) and pages and page_size:
        # Pages are drawn with repeats, and two writes to one slot would race.
        return _unknown(name) if writes else _below(pages)
    if name.endswith("last_page_len") and page_size:
        return _up_to(page_size)
    decodes = "qo_indptr" not in definition.inputs and len(definition.shape("q")) == 3
    if re.fullmatch("(seq|kv)_lens", name) and table and page_size and decodes:
        return _up_to(table, page_size)
    positions = re.fullmatch("pos(ition)?_ids|positions", name)
    if positions and (rows := axis_of("cos|sin|freqs", 0)):
        return _below(rows)
    if positions or (name == "offsets" and "indptr" in definition.inputs):
        return lambda x, *_: x
    if re.fullmatch("(token|input)_ids", name) and vocabulary:
        return _below(vocabulary)
    if name == "top_k" and vocabulary:
        return _counts(vocabulary)
    if name.endswith("state_indices") and (slots := axis_of("state", 0)):
        return lambda x, known, random: random.permutation(known[slots])[: len(x)]
    return _unknown(name)


def _unknown(name: str) -> Maker:
    raise UsageError(
        f"nothing says which values of the integer tensor {name} are valid."
        " Define the op yourself, with @oracle.op"
    )


def _below(axis: str) -> Maker:
    return lambda x, known, random: probes.indices(random, known[axis], *x.shape)


def _up_to(*axes: str) -> Maker:
    return lambda x, known, random: (
        1 + probes.indices(random, math.prod(known[axis] for axis in axes), *x.shape)
    )


def _counts(axis: str) -> Maker:
    """From 1 to the whole axis, and mostly small."""
    return lambda x, known, random: (
        ((1.25 * known[axis]) ** random.uniform(*x.shape).square()).long().clamp(1, known[axis])
    )


def cut(total: int, least: Tensor, random: Stream) -> Tensor:
    """Offsets that share `total` out among sequences, of which each has its `least` or more."""
    spare = total - int(least.sum())
    marks = probes.indices(random, spare + 1, len(least) + 1).sort().values
    marks[0], marks[-1] = 0, spare
    return marks + torch.cat([least.new_zeros(1), least.cumsum(0)])
