"""The statements that check the last call. They look only at what the finding is about."""

from __future__ import annotations

import math
import re
import zlib
from typing import NamedTuple

import torch

from oracle.core.compare import shares
from oracle.core.expectations import Interval
from oracle.core.formats import bits, limits
from oracle.core.op import AnyWidth, Outputs
from oracle.core.picks import MAY, MUST, Picks
from oracle.core.violation import Violation
from oracle.engine.worker.script.calls import Call, located
from oracle.engine.worker.script.literals import integers, number, rounded, wrapped
from oracle.engine.worker.script.tensors import start, variable

_ELEMENTS = 4
_CLEARLY = 1.05  # times its bound: an error that is still one when the bound has lost its digits
_MARK = 7  # stands where a NaN could be overwritten with another


class Check(NamedTuple):
    lines: list[str]
    says: str  # what the script prints if it shows this very failure


def of_failure(call: Call, failure: Violation) -> Check:
    if failure.kind == "stray write":
        return _stray_write(call, failure)
    if failure.kind == "bad result":
        return _bad_result(call, failure.facts)
    if "outputs" in failure.evidence:
        outputs = failure.evidence["outputs"]
        return wrong_elements(call, failure) or _picks(call, failure) or _rejected(call, outputs)
    if failure.kind == "broken promise":
        return Check([], "differ between two calls")
    if failure.kind == "wrong value":  # of a law that kept no results, as that of streams
        return all_elements(call, None)._replace(says="FAIL")
    error = failure.symptom.removeprefix("raises-") if "raises-" in failure.symptom else ""
    return Check([], f"FAIL: the kernel raised {error}")


def wrong_elements(call: Call, failure: Violation) -> Check | None:
    """The elements that are furthest outside their bounds, if it is such a rule that is broken."""
    name, outputs = failure.evidence.get("result", ""), failure.evidence.get("outputs", {})
    if name not in outputs or not (interval := _intervals(call).get(name)):
        return None
    got, (values, bounds) = outputs[name].flatten(), interval
    if bounds is None:
        both_nan = got.double().isnan() & values.double().isnan()
        share = ((bits(got) != bits(values)) & ~both_nan).double()
    else:  # where the bound reaches past the dtype's range, infinity is right too
        share = shares(got, values, bounds)
        share[~(values.abs() + bounds <= limits(got.dtype)[1]) & (bounds != 0)] = 0
        share = torch.where(share > 1, share, 0)
    worst = share.argsort(descending=True, stable=True)[
        : min(int(share.count_nonzero()), _ELEMENTS)
    ]
    if not len(worst):
        return None
    rows, indices = [], call.indices(name)[worst].tolist()
    for i, index in zip(worst.tolist(), indices, strict=True):
        wanted = [float(values[i]), *([] if bounds is None else [float(bounds[i])])]
        shown = rounded(*wanted) if bounds is not None and share[i] > _CLEARLY else wanted
        rows.append(f"({tuple(index)}, {', '.join(map(number, shown))})")
    (own, words), expect = call.holder(name), "expect_exactly" if bounds is None else "expect"
    line = wrapped(f"{expect}({own!r}, {words}, [{', '.join(rows)}])")
    return Check([line], f"FAIL: {own}{indices[0]} is {float(got[worst[0]]):.6g},")


def all_elements(call: Call, name: str | None) -> Check:
    """For a failure that may strike anywhere: the result `name`, or else all that must be there."""
    lines, optional = [], [each.name for each in call.op.results(call.inputs) if each.optional]
    for each, (values, bounds) in _intervals(call).items():
        if each == name or (name is None and each not in optional):
            shape, dtype = call.shapes[each]
            bounds = torch.zeros(len(values)) if bounds is None else bounds.clone()
            bounds[values.double().abs() + bounds > limits(dtype)[1]] = math.inf
            pairs = list(map(rounded, values.double().tolist(), bounds.tolist()))
            short = torch.tensor(pairs, dtype=torch.float64).view(*shape, 2)
            lines += call.dialect.dense("expected", short[..., 0].contiguous())
            lines += call.dialect.dense("bounds", short[..., 1].contiguous())
            words = f"{each!r}, {call.numbers(each)}, numbers(expected), numbers(bounds)"
            lines.append(wrapped(f"expect_all({words})"))
    return Check(lines, "FAIL: element")


def _intervals(call: Call) -> dict[str, Interval]:
    return {
        name: interval.reshaped((-1,))
        for name, each in call.op.expectations(call.inputs).items()
        if name in call.shapes and (interval := each.interval(call.shapes[name][1]))
    }


def _picks(call: Call, failure: Violation) -> Check | None:
    name = failure.evidence.get("result", "")
    if not isinstance(picks := call.op.expectations(call.inputs).get(name), Picks):
        return None
    row = failure.evidence["index"][0]
    must, may = (integers((picks.grades[row] == x).nonzero()[:, 0].tolist()) for x in (MUST, MAY))
    got, count = f"{call.holder(name)[1]}[{row}].tolist()", int((picks.example[row] >= 0).sum())
    return Check(
        [wrapped(f"expect_picks('{name}[{row}]', {got}, {count}, {must}, {may})")], "picks"
    )


def _rejected(call: Call, outputs: Outputs) -> Check:
    """The broken rule is no bound on single elements, so the script knows the results again."""
    names = [name for name in outputs if name in call.shapes]
    seen = [x for name in names for x in outputs[name].double().flatten().tolist()]
    return Check(
        [
            wrapped(f"got = [{', '.join(f'*{call.numbers(name)}' for name in names)}]"),
            f"if zlib.crc32(repr(got).encode()) == {zlib.crc32(repr(seen).encode())}:",
            '    fail("the results are again those that were rejected")',
        ],
        "rejected",
    )


def _stray_write(call: Call, failure: Violation) -> Check:
    name, offset = failure.evidence.get("buffer", ""), failure.evidence.get("offset")
    if name not in call.memory.buffers:
        call.guarded.add("scratch")
        zones = "x for zones in WORKSPACES.values() for zone in zones for x in numbers(zone)"
        words = f"a stray write outside {name}"
        test = "if any(x == x and x not in (-1, 255) for x in guards):"
        return Check([f"guards = [{zones}]", test, f"    fail({words!r})"], "stray")
    buffer, own, index = call.memory.buffers[name], variable(name), failure.evidence.get("index")
    if offset is None:
        call.touches.append(f"before = repr(numbers({own}))")
        test = f"if repr(numbers({own})) not in (before, repr(numbers({call.holder(name)[1]}))):"
        words = f"the kernel returned a new {name}, and left other values in the old"
        return Check([test, f"    fail({words!r})"], "the old")
    value = float(buffer.bytes.view(buffer.tensor.dtype)[start(buffer, True) + offset])
    words = call.holder(name)[1]
    if index is None:
        call.guarded |= call.memory.buffers.keys()
        own = words = name = f"{own}_memory"
        index = (start(buffer, True) + offset,)
    else:
        index = located(buffer.tensor, torch.tensor([offset]))[0].tolist()
    if math.isnan(value):
        call.touches.append(f"{own}[{', '.join(map(str, index)) or '...'}] = {(value := _MARK)}")
    element = f"({tuple(index)}, {number(float(value))})"
    label = f"a stray write: {name}"
    return Check([f"expect_exactly({label!r}, {words},", f"    [{element}])"], "stray")


def _bad_result(call: Call, facts: str) -> Check:
    if "no more than" in facts:
        return Check(
            ['if "surplus" in results:', '    fail("the kernel returned too many values")'],
            "too many",
        )
    lines, prefix = [], "torch." * call.dialect.is_torch
    for name, shape, dtype, optional, _ in call.op.results(call.inputs):
        if re.search(rf"\b{re.escape(name)}\b", facts):
            dtypes = [prefix + call.dialect.dtype(dtype).partition(".")[2]]
            dtypes += [f"{prefix}int32", "<class 'int'>"] * (dtype == torch.int64)
            sizes = [*shape[:-1], None] if isinstance(shape, AnyWidth) else list(shape)
            line = f"expect_form({name!r}, results.get({name!r}), {dtypes}, {sizes})"
            may_lack = optional or name in call.memory.tensors
            lines += [f"if {name!r} in results:", f"    {line}"] if may_lack else [line]
    return Check(lines, "the kernel returned")
