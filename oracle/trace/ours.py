"""The ops of ours that a definition may be. Names only suggest one: the references must agree.

Ours have sharper probes and bounds, name causes, and reach sizes that a reference with a Python
loop over heads cannot.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oracle.core import registry
from oracle.core.case import require
from oracle.core.op import Condition, Op
from oracle.declare import Kernel
from oracle.runtimes.faults import Fault
from oracle.trace.files import Definition
from oracle.trace.mappings import Mapped
from oracle.trace.programs import Program, Reference, Values, named

_PLAIN_NUMBERS = {0, 0.5, 1, 2, 3, 4}  # any other may be a window or a cap that small cases miss
_OF_SEQUENCES = re.compile(r"\w+ *== *(\w+ *[-+] *1|\w+\[-1\](\.item\(\))?)")
_ATTENTION = {  # our name for each input
    **{name: name for name in ("q", "k", "v", "k_cache", "v_cache", "kv_indptr", "kv_indices")},
    **{"qo_indptr": "query_start", "kv_last_page_len": "last_page_len", "sm_scale": "scale"},
}
_LATENT = ("q_nope", "q_pe", "ckv_cache", "kpe_cache")
_DELTA = {
    **{name: name for name in ("q", "k", "v", "state", "dt_bias", "scale")},
    **{"A_log": "a_log", "a": "raw_decay", "b": "raw_beta", "cu_seqlens": "query_start"},
}


def candidates(reference: Reference) -> Iterator[Mapped]:
    definition = reference.definition
    unused = {x for x, y in definition.inputs.items() if y.optional and not reference.needs(x)}
    inputs = [name for name in definition.inputs if name not in unused or name in _ATTENTION]
    shaped = {axis for each in definition.inputs for axis in definition.shape(each)}
    numbers = reference.numbers - _PLAIN_NUMBERS - {definition.axes[axis] for axis in shaped}
    dtype = definition.inputs[inputs[0]].dtype if inputs else None
    if dtype not in ("bfloat16", "float16", "float32") or _has_limits(definition):
        return
    if all(number < 0.01 for number in numbers):
        yield from _norms(definition, inputs, sorted(numbers))
    if not numbers - ({128} if "ckv_scale_arr" in unused else set()):  # the block of those scales
        yield from _attentions(definition, inputs)
        yield from _delta_rules(definition, inputs)


def _has_limits(definition: Definition) -> bool:
    """Whether a constraint narrows a variable axis, which an op of ours would not know."""
    varying = {axis for axis, size in definition.axes.items() if size is None}
    return any(
        not _OF_SEQUENCES.fullmatch(text) and {*re.findall(r"\w+", text)} & varying
        for text in definition.constraints
    )


def _sizes(definition: Definition, name: str) -> list[int | None]:
    return [definition.axes[axis] for axis in definition.shape(name)]


def _options(definition: Definition, first: str, *assumes: str) -> dict[str, Any]:
    """The format has no strides, so tensors are dense."""
    return {"dtypes": [definition.inputs[first].dtype], "assumes": ["dense_inputs", *assumes]}


def _other_dtypes(definition: Definition, ours: Mapping[str, str]) -> dict[str, object]:
    return {"weight_dtypes": {own: [definition.inputs[x].dtype] for x, own in ours.items()}}


def _call(program: Program, definition: Definition, values: Values, *outputs: Tensor) -> list[Any]:
    """With indices in the definition's dtypes. All else must be as it states already."""
    given = dict(values)
    for name, value in values.items():
        if isinstance(value, Tensor):
            dtype = getattr(torch, definition.inputs[name].dtype)
            given[name] = value if dtype.is_floating_point else value.to(dtype)
            sizes = zip(_sizes(definition, name), value.shape, strict=True)
            fits = all(size in (None, found) for size, found in sizes)
            require(fits and given[name].dtype == dtype, f"{name} has another form")
    return list(program(given, dict(zip(definition.outputs, outputs, strict=False))))


def _adapter(body: Callable[..., object], names: Sequence[str]) -> Callable[[Program], object]:
    return lambda program: named(lambda **given: body(program, given), "solution", names)


def _norms(definition: Definition, inputs: list[str], numbers: list[float]) -> Iterator[Mapped]:
    x, *others = inputs
    eps = [name for name in others if name in ("eps", "epsilon")]
    adds, sizes = "residual" in others, _sizes(definition, x)
    fits = {*others} - {*eps, "residual"} == {"weight"} and len(definition.outputs) <= 1 + adds
    if not fits or len(sizes) != 2 or sizes[0] or not sizes[1]:
        return

    def norm(fixed: float, owed: bool) -> Callable[..., object]:
        def body(program: Program, given: Values) -> object:
            values = {name: given[name] for name in others if name not in eps} | {x: given["x"]}
            values |= dict.fromkeys(eps or ["eps"], given.get("eps", fixed))
            if not adds:
                return _call(program, definition, values, given["out"])
            before, total = given["x"].clone(), given["x"] + given["residual"]
            results = _call(program, definition, values, given["out"], given["residual"].clone())
            if results and results[0] is given["x"]:  # in place, as FlashInfer's own function works
                results[0] = given["x"].clone()
                given["x"].copy_(before)
            return results if owed or len(results) > 1 else [*results, total]

        return body

    names = ["x", "weight", "out", *["residual"] * adds, *["eps"] * len(eps)]
    options = _options(definition, x, "no_empty_sequences") | {"sizes": {"width": sizes[1:]}}
    options |= _other_dtypes(definition, {"weight": "weight"})
    # A solution owes the sum only if the reference gives it. One that it gives is always judged.
    owes = (True, False) if len(definition.outputs) == 2 else (False,)
    for fixed, offset, owed in itertools.product([1e-6] if eps else numbers, (0, 1), owes):
        more = {"weight_offset": offset} | ({} if eps else {"eps": fixed})
        yield Mapped("rms_norm", _adapter(norm(fixed, owed), names), options | more)


def _attentions(definition: Definition, inputs: list[str]) -> Iterator[Mapped]:
    latent, ragged = set(_LATENT) <= set(inputs), "k" in inputs
    q, keys = ("q_nope", "ckv_cache") if latent else ("q", "k" if ragged else "k_cache")
    if not {q, keys, "kv_indptr"} <= {*inputs} <= {*_ATTENTION, *_LATENT}:
        return
    rows, *sizes = _sizes(definition, q) + _sizes(definition, keys)[1:]
    if rows or None in sizes or len(sizes) != (4 if latent or ragged else 5):
        return
    heads, size = sizes[0], sizes[1]
    options: dict[str, Any] = {"heads": [(heads, 1 if latent else sizes[-2])], "head_sizes": [size]}
    ours = {name: _ATTENTION[name] for name in inputs if name in _ATTENTION}
    if ragged:
        ours["kv_indptr"] = "key_start"
    else:
        options["page_sizes"] = [sizes[2]]
    names = [*ours.values(), "out", *["lse"] * (len(definition.outputs) > 1)]
    if latent:
        names += ["q", "kv_cache", "value_size"]
        options["head_sizes"] = [(size or 0) + (_sizes(definition, "q_pe")[-1] or 0)]
        options["value_sizes"] = [size]
    # The two parts of a latent pool are copies.
    waived = ["finite_unused_slots", *["small_pool"] * latent]
    name = "mla_attention" if latent else "paged_attention"
    op = name if ragged or sizes[2] == 1 or "kv_last_page_len" in inputs else _FullPages(name)
    for causal in (True, False) if "qo_indptr" in inputs else (True,):
        mask = {} if causal else {"supports": lambda causal: not causal}
        adapter = _adapter(_attend(definition, ours), names + ["causal"] * (not causal))
        for base in (2, "e") if "lse" in names else (2,):
            for empty in ([], ["no_empty_sequences"]):
                common = _options(definition, q, *waived, *empty) | {"lse_base": base}
                yield Mapped(op, adapter, options | common | mask)


@dataclass
class _FullPages:
    """Our attention, for a definition that has no length of the last page."""

    name: str
    keywords = hazards = ()

    def op_type(self) -> type[Op]:
        class FullPages(registry.find(self.name)):  # type: ignore[misc]
            def __init__(self, kernel: Kernel, device: str = "cpu") -> None:
                super().__init__(kernel, device)
                self.waived.add("full_pages")

            def conditions(self, case: Any) -> Iterator[Condition]:
                filled = [(new, total + -total % case.page_size) for new, total in case.lengths]
                if (full := case.with_lengths(filled)) != case:
                    yield Condition("page_tail", "a last page that is not full", full, "full_pages")
                yield from super().conditions(case)

        return FullPages


def _attend(definition: Definition, ours: Mapping[str, str]) -> Callable[..., object]:
    def body(program: Program, given: Values) -> object:
        values = {name: given[own] for name, own in ours.items()}
        if size := given.get("value_size"):
            parts = (x for y in ("q", "kv_cache") for x in given[y].tensor_split([size], -1))
            values |= {name: x.contiguous() for name, x in zip(_LATENT, parts, strict=True)}
        outputs = [given[name] for name in ("out", "lse") if name in given]
        results = _call(program, definition, values, *outputs)
        if "qo_indptr" not in values:
            _check_keyless(values["kv_indptr"].diff() == 0, results)
        return results

    return body


def _check_keyless(rows: Tensor, results: Sequence[object]) -> None:
    """Our op leaves a query without keys open, and a definition gives it 0 and an LSE of -inf."""
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    for name, result, wanted in zip(("output", "LSE"), results, (0, -math.inf), strict=False):
        if isinstance(result, Tensor) and result.shape[:1] == rows.shape:
            wrong = (found := result[rows.to(result.device)])[found != wanted]
            if len(wrong):
                facts = (
                    f"A sequence without keys has {float(wrong[0]):g} in its {name}, not {wanted}."
                )
                raise Fault("wrong value", "keyless-row", facts)


def _delta_rules(definition: Definition, inputs: list[str]) -> Iterator[Mapped]:
    inputs = [*inputs, *(x for x in ("state", "scale") if x in definition.inputs.keys() - inputs)]
    if not {*_DELTA} - {"cu_seqlens", "scale"} <= {*inputs} <= {*_DELTA}:
        return
    q, v, decodes = _sizes(definition, "q"), _sizes(definition, "v"), "cu_seqlens" not in inputs
    if len(definition.outputs) != 2 or not len(q) == len(v) == 3 + decodes or None in q[1:] + v[1:]:
        return
    rows = ("q", "k", "v", "a", "b") if decodes else ()

    def rule(transposed: bool) -> Callable[..., object]:
        def body(program: Program, given: Values) -> object:
            values = {name: given[_DELTA[name]] for name in inputs}
            values |= {name: values[name][:, None] for name in rows}
            pool = given["state"].mT if transposed else given["state"]
            slots = given["state_slots"].long()
            values["state"] = pool[slots].contiguous()
            out = given["out"][:, None] if decodes else given["out"]
            unwritten = torch.full_like(values["state"], math.nan)
            out, state = _call(program, definition, values, out, unwritten)
            pool[slots] = state
            return out.squeeze(1) if decodes else out

        return body

    waived = ("no_empty_sequences", "no_padding_slots", "small_pool")
    options = _options(definition, "q", *waived) | {
        "heads": [(v[-2], q[-2])],
        "head_sizes": q[-1:],
        "value_sizes": v[-1:],
        "state_dtypes": ["float32"],
    }
    options |= _other_dtypes(definition, {x: _DELTA[x] for x in ("A_log", "a", "dt_bias", "b")})
    names = [*map(_DELTA.__getitem__, inputs), "state_slots", "out"]
    for transposed in (False, True):
        yield Mapped("delta_rule", _adapter(rule(transposed), names), options)
