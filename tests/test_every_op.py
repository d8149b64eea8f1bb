"""Every op in the registry works with every tool, but for those that it says it `lacks`.

Each tool must accept the zoo's honest kernel of the op, and reject that kernel once it is spoilt.
"""

import copy
import functools
import sys
from types import SimpleNamespace

import pytest
import torch

import oracle
from oracle.core import registry
from oracle.core.caller import Launch, flattened
from oracle.core.formats import bits
from oracle.core.results import MATCHES, Trial
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.targets import Target
from oracle.engine.worker import script
from oracle.tools import zoo
from oracle.tools.bench import derived, judging
from oracle.tools.bench.request import Declared, Request
from oracle.traffic import recorded
from oracle.verification import OPTIONS
from tests.support import plan_of
from tests.traffic.helping import bench_of, reopened

every_op = pytest.mark.parametrize("name", registry.ops())


def honest(name):
    return (x.declared() for x in zoo.ENTRIES.values() if x.plain.op == name and not x.kind)


def spoilt(kernel):
    """The kernel, with a high bit flipped in every number that it returns or changes."""

    def flipped(x, where=True):
        return bits(x) ^ (torch.as_tensor(where).to(bits(x).dtype) << 8 * x.itemsize - 2)

    def other(x):
        return flipped(x).view(x.dtype) if isinstance(x, torch.Tensor) else x + 1

    @functools.wraps(kernel.__wrapped__)
    def wrong(**arguments):
        tensors = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
        before = [bits(x).clone() for x in tensors]
        returned = flattened(kernel(**arguments))
        changed = {id(x): (x, bits(x) != old) for x, old in zip(tensors, before, strict=True)}
        for x, where in changed.values():
            bits(x).copy_(flipped(x, where))
        return [x if x is None or id(x) in changed else other(x) for x in returned]

    plain = zoo.ENTRIES[kernel.__name__].plain
    return oracle.kernel(plain.op, **plain.options)(wrong)


@functools.cache
def chosen(name):
    """An honest kernel, its op, and a small case on which a wrong result shows."""
    kernel = next(honest(name))
    return kernel, *telling_case(kernel)


def telling_case(kernel):
    plan, wrong = plan_of(kernel), registry.bind(declaration(spoilt(kernel)))
    for case in map(plan.case, range(16, 76)):
        if case.huge or plan.op.refusal(case):
            continue
        (bench := bench_of(plan.op)).call(inputs := plan.op.build(case))
        if bench.score.width < 0.1 and fails(lambda: bench_of(wrong).call(inputs)):
            return plan.op, case
    raise AssertionError(f"no case of {plan.op.name} tells a wrong result from a right one")


def fails(call):
    try:
        call()
    except Violation:
        return True
    return False


def verified(kernel, op, case, **more):
    """`oracle.verify` on one call, as the manual asks: clones from before, and results after."""
    arguments = oracle.strategies.arguments(kernel, case)
    before = {x: y.clone() if isinstance(y, torch.Tensor) else y for x, y in arguments.items()}
    returned, names = flattened(kernel(**arguments)), [x.name for x in op.results(op.build(case))]
    returned += [None] * (len(names) - len(returned))
    result = [arguments.get(x) if y is None else y for x, y in zip(names, returned, strict=True)]
    options = zoo.ENTRIES[kernel.__name__].plain.options
    told = {x: options[x] for x in options.keys() & OPTIONS}
    return oracle.verify(op.name, result, **before | told | more)


def check_verify(kernel, op, case, **more):
    assert verified(kernel, op, case, **more).share <= 1
    with pytest.raises(AssertionError, match="does not match the reference"):
        verified(spoilt(kernel), op, case, **more)


def check_replay(kernel, case, folder):
    with oracle.capture(folder) as capture:
        kernel(**oracle.strategies.arguments(kernel, case))
    assert not capture.skipped
    for replayed, right in ((kernel, True), (spoilt(kernel), False)):
        op, saved = reopened(capture.paths[0], replayed)
        assert not op.refusal(saved)
        assert fails(functools.partial(bench_of(op).call, op.build(saved))) != right


def check_script(kernel, op, case, monkeypatch):
    wrong = spoilt(kernel)
    bench = bench_of(registry.bind(declaration(wrong)))
    with pytest.raises(Violation) as failure:
        bench.call(op.build(case))
    trial, target = Trial(MATCHES, case.to_json()), Target("tried", module="tried")
    text = script.standalone(bench, trial, failure.value, target, "wrong", "")
    monkeypatch.setitem(sys.modules, "tried", SimpleNamespace(wrong=wrong, right=kernel))
    for name in ("excepthook", "path"):  # which the script changes
        monkeypatch.setattr(sys, name, copy.copy(getattr(sys, name)))
    monkeypatch.setattr(sys, "argv", ["script", "tried", "right"])
    exec(text, {})
    monkeypatch.setattr(sys, "argv", ["script"])
    with pytest.raises(SystemExit, match="1"):
        exec(text, {})


@every_op
def test_verify(name):
    if "verify" in registry.find(name).lacks:
        with pytest.raises(oracle.UsageError, match=f"does not take {name}"):
            oracle.verify(name, None)
    else:
        check_verify(*chosen(name))


@every_op
def test_capture_and_replay(name, tmp_path):
    kernel, op, case = chosen(name)
    if "capture" in op.lacks:
        with pytest.raises(oracle.UsageError, match="cannot be captured"):
            recorded.find(type(op))
    else:
        check_replay(kernel, case, tmp_path)


@every_op
def test_script(name, monkeypatch):
    check_script(*chosen(name), monkeypatch)


def tasks_of(op):
    options, derive = op.options, functools.partial(derived.lay_out, op)
    dtypes = op.axes().get("dtype", options.dtypes)
    declared = Declared(op.name, dtypes, options.cache_dtypes, options.page_sizes, derive)
    return Request().tasks([declared], on_cpu=True)


def bench_case(name):
    """The small case that `oracle bench` judges first, for a kernel that takes the usual work."""
    for kernel in honest(name):
        for task in tasks_of(op := registry.bind(declaration(kernel))):
            case = judging.fitted(op, op.parse(task.lay_out(uneven=True).cases[-1]))
            if not op.refusal(case):
                return kernel, op, case
    raise AssertionError(f"no honest kernel of {name} takes a work of `oracle bench`")


@every_op
def test_bench(name, tmp_path):
    if "bench" in registry.find(name).lacks:
        assert not tasks_of(chosen(name)[1])
        return
    kernel, op, case = bench_case(name)
    inputs = judging.inputs(op, case, tmp_path, torch.device("cpu"))
    ops = op, registry.bind(declaration(spoilt(kernel)))
    right, wrong = (Launch(bench_of(each), inputs) for each in ops)
    assert judging.judge(right, right.unjudged()).informative
    assert fails(lambda: judging.judge(wrong, wrong.unjudged()))
