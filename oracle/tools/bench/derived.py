"""In a worker: the sizes, bytes and FLOPs of a defined op's work, from its declaration alone."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from torch import Tensor

from oracle.core.case import require
from oracle.core.op import Op
from oracle.core.stream import Stream
from oracle.core.workloads import Derived, Layout, Wanted
from oracle.declare import UsageError, choose
from oracle.runtimes.dispatch import DispatchMode, Operator
from oracle.spec import probes
from oracle.spec.case import DefinedCase
from oracle.spec.following import Arguments, Keywords, name_of
from oracle.spec.op import DefinedOp
from oracle.tools.bench.repeating import MOST_COST, block_of

# Free axes grow until a call moves so many bytes, or its reference makes so many elements.
_ENOUGH = {"cpu": (2**23, 2**26), "accelerator": (2**28, 2**34)}
_SMALL = (131, 67, 37, 17)  # sizes that end inside tiles


def lay_out(op: Op, wanted: Wanted) -> Derived | None:
    """None unless the op is a defined one that takes tensors."""
    if not isinstance(op, DefinedOp) or not op.signature.tensors:
        return None
    names = op.signature.size_names
    given = {choose(f"axis of {op.name}", x, names): n for x, n in wanted.axes.items()}
    if wanted.tokens:
        require(op.free, f"{op.name} has no free axis; give its sizes by name")
        given = {op.free[0]: wanted.tokens} | given
    modelled = {x: wanted.model[x] for x in names if x in wanted.model and x not in given}
    try:
        case = _sized(op, wanted, modelled | given)
        listed = all(case.value(x) in sizes for x, sizes in _lists(op, modelled).items())
        require(listed or wanted.model_is_asked, "the usual model's sizes are not listed")
    except UsageError:
        if wanted.model_is_asked or not modelled:
            raise
        case, modelled = _sized(op, wanted, given), {}
    case = case.but(seed=_scattering_seed(op))
    block = op.build(block_of(op, case))
    with _Products() as products:
        overflow = op.evaluate(block, op.definition.reference).overflow
    require(overflow is None, f"{op.name} overflows at {_in_words(case.sizes)}{overflow}")
    flops = products.flops * math.prod(case.sizes.values())
    others = {x: n for x, n in case.sizes.items() if wanted.tokens and x != op.free[0]}
    full = Layout(
        case.to_json(),
        [{}],
        ", ".join(filter(None, (_in_words(others), case.dtype))),
        _bytes(op, case),
        flops // math.prod(block.case.sizes.values()),
    )
    return Derived(case.sizes, bool(modelled), full, _small(op, case, modelled))


def _lists(op: DefinedOp, names: Collection[str]) -> dict[str, Collection[object]]:
    """The sizes that the kernel or the op is limited to, on the axes that hold these names."""
    return {
        name: sizes
        for name, axis in op.signature.axes.items()
        if set(axis.of.split() or [name]) & set(names)
        and (sizes := op.declared_sizes(name) or axis.values)
    }


def _case(op: DefinedOp, wanted: Wanted, sizes: Mapping[str, int]) -> DefinedCase:
    """An axis that is not in `sizes` has the largest of its list that suits those that are."""
    values: dict[str, object] = {name: op.usual(name) for name in op.signature.scalars}
    for name, axis in op.signature.axes.items():
        listed = op.declared_sizes(name) or axis.listed
        if members := axis.of.split():
            tuples = sorted((each for each in listed if isinstance(each, tuple)), reverse=True)
            named = [dict(zip(members, each, strict=True)) for each in tuples]
            best = max(named, key=lambda each: len(each.items() & sizes.items()))
            values[name] = tuple(sizes.get(member, best[member]) for member in members)
        else:
            values[name] = sizes.get(name) or max(listed)
    case = op.case_type.of(wanted.dtype, values)
    return case.but(**{x: tuple(y) if isinstance(y, list) else y for x, y in wanted.fields.items()})


def _sized(op: DefinedOp, wanted: Wanted, given: Mapping[str, int]) -> DefinedCase:
    """The case with the given sizes, whose other free axes have doubled in turn."""
    free, small = [name for name in op.free if name not in given], op._small_case().sizes
    starts = [*(dict.fromkeys(free, 2**n) for n in range(17)), {x: small[x] for x in free}]
    cases = [_case(op, wanted, start | dict(given)) for start in starts]
    case = next(filter(None, map(op._valid, cases)), cases[-1])
    if any(case.sizes[name] != size for name, size in given.items()):
        case = cases[0]  # `_valid` has added slots to a pool whose size was given
    try:
        case.validate()
    except UsageError as error:
        raise UsageError(f"{op.name} cannot have {_in_words(given)}: {error}") from None
    require(
        op._cost(block_of(op, case).sizes) <= MOST_COST,
        f"{op.name} is too large to judge at {_in_words(case.sizes)}, and nothing is timed that"
        " was not judged. Give smaller sizes with --shape",
    )
    enough, most_work = _ENOUGH["cpu" if wanted.on_cpu else "accelerator"]
    while free and _bytes(op, case) < enough:
        name = free.pop(0)
        larger = op._valid(case.having(**{name: 2 * case.sizes[name]}))
        if (
            larger
            and given.items() <= larger.sizes.items()
            and _bytes(op, larger) > _bytes(op, case)
            and op._cost(larger.sizes) <= most_work
            and op._cost(block_of(op, larger).sizes) <= MOST_COST / 4
        ):
            case, free = larger, [*free, name]
    return case


def _small(op: DefinedOp, case: DefinedCase, modelled: Collection[str]) -> Layout:
    """The free axes are short and odd where that is valid, and the values are of several kinds."""
    for name, size in zip(op.free, _SMALL, strict=False):
        if name not in modelled and size < case.sizes[name]:
            case = op._valid(case.having(**{name: size})) or case
    kinds = ("spike", "offset", *op.definition.probes, "normal")
    return Layout(case.to_json(), [{"probe": probe} for probe in kinds], "", _bytes(op, case))


def _bytes(op: DefinedOp, case: DefinedCase) -> int:
    """Each argument is read and each result written. Of a pool or a table, the rows indexed."""
    signature, sizes = op.signature, case.sizes
    written = [shape for name, shape in signature.results.items() if name not in signature.pools]
    whole = {axis for shape in written for axis in shape.axes}
    for name, below in signature.indices.items():
        if below.limit in sizes.keys() - whole:
            count = math.prod(signature.tensors[name].at(case.sizes))
            sizes[below.limit] = min(sizes[below.limit], count)
    shapes = (*signature.tensors.values(), *signature.results.values())
    return sum(
        math.prod(x.at(sizes)) * x.dtype(case.dtype).itemsize for x in shapes if not x.optional
    )


class _Products(DispatchMode):
    """Counts the FLOPs of matrix products. torch's own counter takes seconds to import."""

    flops = 0

    def dispatch(self, operator: Operator, args: Arguments, kwargs: Keywords) -> object:
        found = operator(*args, **kwargs)
        if name_of(operator) in ("mm", "bmm", "mv", "dot") and isinstance(found, Tensor):
            self.flops += 2 * found.numel() * args[0].shape[-1]
        return found


def _scattering_seed(op: DefinedOp) -> int:
    """Some seeds crowd indices on a few rows or sort them, which a cache would make fast."""

    def scattered(seed: int, name: str) -> bool:
        steps = probes.indices(Stream(seed, name), 2**30, 32).diff()
        return bool(steps.all() and (steps < 0).any())

    return max(range(64), key=lambda seed: sum(scattered(seed, x) for x in op.signature.indices))


def _in_words(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
