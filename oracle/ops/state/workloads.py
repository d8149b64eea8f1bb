"""What models ask of the ops with a state. No torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from oracle.core.workloads import Layout, Part, Size, Task, Values, Workload

if TYPE_CHECKING:
    from oracle.models.steps import Conv, DeltaRule, Scan
    from oracle.ops.state.case import StateCase
    from oracle.ops.state.delta import op as delta
    from oracle.ops.state.op import StateOp


def _conv(step: Conv) -> Values:
    return {"channels": step.channels, "width": step.width, "bias": step.bias, "silu": step.silu}


def _delta_rule(step: DeltaRule) -> Values:
    return {
        "k_heads": step.k_heads,
        "v_heads": step.v_heads,
        "head_size": step.k_size,
        "value_size": step.v_size,
        "l2norm": step.l2norm,
        "scale": None,
        "channel_log_decay": step.by_channel,
        "max_beta": float(step.max_beta),
        "min_log_decay": step.min_log_decay,
    }


def _scan(step: Scan) -> Values:
    sizes = {"q_heads": step.heads, "groups": step.groups, "head_size": step.head_size}
    features = {"dt_bias": step.dt_bias, "skip": step.skip, "gate": step.gate}
    return {**sizes, "state_size": step.state_size, **features}


PARTS = {
    "causal_conv": Part("convolution", _conv),
    "delta_rule": Part("delta rule", _delta_rule, "oracle.ops.state.delta.one_kind:DeltaKind"),
    "ssm": Part("scan", _scan),
}


class Costs(NamedTuple):
    """The fields of a case that are the op's own, and the bytes of a token and of a state."""

    fields: Values
    given: tuple[str, ...]
    token_bytes: int
    state_bytes: int


def _conv_costs(task: Task, step: Conv) -> Costs:
    fields: Values = {"channels": step.channels, "width": step.width, "silu": step.silu}
    row, state = 2 * step.channels, step.state_elements
    return Costs(fields, ("bias",) * step.bias, row * task.itemsize, state * task.itemsize)


def _delta_costs(task: Task, step: DeltaRule) -> Costs:
    fields: Values = {"heads": (step.v_heads, step.k_heads), "l2norm": step.l2norm}
    fields |= {"head_size": step.k_size, "value_size": step.v_size, "state_dtype": "float32"}
    fields |= {"max_beta": float(step.max_beta), "min_log_decay": step.min_log_decay}
    given = "beta", "channel_log_decay" if step.by_channel else "log_decay"
    row = 2 * step.k_heads * step.k_size + step.v_heads * (2 * step.v_size + 1)
    decays = step.v_heads * (step.k_size if step.by_channel else 1)
    return Costs(fields, given, row * task.itemsize + 4 * decays, 4 * step.state_elements)


def _scan_costs(task: Task, step: Scan) -> Costs:
    fields: Values = {"heads": (step.heads, step.groups), "head_size": step.head_size}
    fields |= {"state_size": step.state_size, "state_dtype": "float32"}
    given = tuple(name for name in ("dt_bias", "skip", "gate") if getattr(step, name))
    row = step.heads * ((2 + step.gate) * step.head_size + 1) + 2 * step.groups * step.state_size
    return Costs(fields, given, row * task.itemsize, 4 * step.state_elements)


def _lay_out(costs: Callable[..., Costs], exact: str, task: Task, sizes: Sequence[Size]) -> Layout:
    """A running bound tells little of a long sequence, so an exact probe comes first."""
    step = task.work.step_of(task.model)
    fields, given, token_bytes, state_bytes = costs(task, step)
    lens = [x.tokens for x in sizes for _ in range(x.seqs)]
    case = {x: list(y) if isinstance(y, tuple) else y for x, y in fields.items()}
    batch = {"query_lens": lens, "tokens": sum(lens), "slot_seed": 1, "null_slot": True}
    return Layout(
        {"dtype": task.dtype, "given": list(given), **case, **batch},
        [{"probe": exact}, {"probe": "normal"}],
        f"{step}, {task.dtype}",
        sum(lens) * token_bytes + 2 * len(lens) * state_bytes,
    )


def _as_it_is(op: StateOp, case: StateCase) -> StateCase:
    """A kernel that lacks one of the model's features refuses the case, and is not timed."""
    return case


def _in_its_gates(op: delta.DeltaRule, case: StateCase) -> StateCase:
    """Raw gates stand for finished ones of their shape. Those need not be told their limits."""
    if "a_log" not in op.form:
        return case.having(
            min_log_decay=case.scalars["min_log_decay"] and op.usual("min_log_decay")
        )
    alike = ("log_decay" in case.given) == ("raw_decay" in op.form)
    return case.but(given=op.form) if alike else case


def _work(op: str, model: str, costs: Callable[..., Costs], exact: str) -> Workload:
    return Workload(
        *(op, (op,), functools.partial(_lay_out, costs, exact)),
        sizes=(Size(128, 1), Size(1, 2048)),
        cpu_sizes=(Size(4, 1), Size(1, 64)),
        in_sequences=True,
        fitted=_as_it_is,
        usual_model=model,
    )


WORKLOADS = [
    _work("causal_conv", "qwen3.5", _conv_costs, "whole_numbers"),
    replace(_work("delta_rule", "qwen3.5", _delta_costs, "dictionary"), fitted=_in_its_gates),
    _work("ssm", "nemotron-h", _scan_costs, "counting"),
]
