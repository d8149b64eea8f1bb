"""Plants a fault in one of the zoo's plain kernels, and asks the op to explain one failing case."""

import pytest

import oracle
from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import Torch


def bench_for(plain, hooks):
    kernel = declaration(oracle.kernel(plain.op, **plain.options)(plain.function(hooks)))
    return Caller(registry.bind(kernel), Runner(Torch("cpu"), lambda case: None))


def explained(plain, hooks, fields, *, calls=True):
    caller = bench_for(plain, hooks)
    op = caller.op
    with pytest.raises(Violation) as caught:
        caller.call(op.build(op.case_type(**fields)))
    return op.explain(caught.value, caller if calls else None)


def words(explanation):
    assert explanation, "there is no explanation"
    parts = (
        f"{explanation.cause}:",
        explanation.headline,
        *explanation.details,
        explanation.remedy,
    )
    return " ".join(filter(None, parts))
