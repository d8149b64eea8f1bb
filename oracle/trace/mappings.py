"""A way to check a definition's solutions, and the test of whether it is a true one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from random import Random
from typing import Any, NamedTuple

import torch

from oracle.core import registry
from oracle.core.buffer import Buffer
from oracle.core.caller import Caller, flattened
from oracle.core.case import require
from oracle.core.sizes import Size
from oracle.declare import Defined, declaration, kernel
from oracle.trace.programs import Program


class Mapped(NamedTuple):
    """An op, and what makes a kernel of it from any program of the definition."""

    op: str | Defined
    adapter: Callable[[Program], Any]
    options: Mapping[str, Any]

    def kernel(self, program: Program, **options: object) -> Callable[..., object]:
        return kernel(self.op, **{**self.options, **options})(self.adapter(program))

    def try_out(self, program: Program, cases: int) -> None:
        """Raise unless the program is a right kernel of the op on so many small cases."""
        declared = declaration(self.kernel(program))
        assert declared
        op, rng, judged = registry.bind(declared), Random(0), 0
        for _ in range(20 * cases):
            config = {axis: rng.choice(values) for axis, values in op.axes().items()}
            case = op.draw(rng, config, Size(tokens=12, work=2**17))
            if not op.refusal(case) and not case.huge:
                Caller(op, _Here()).call(op.build(case))
                if (judged := judged + 1) == cases:
                    return
        require(False, "too few of its cases are valid")


class _Here:
    """Runs a kernel in this process, on the CPU."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self.kept: dict[str, Buffer] = {}

    def send(self, tensor: torch.Tensor) -> object:
        return tensor

    def receive(self, returned: object) -> object:
        return flattened(returned)

    def guard(self, *_: object) -> AbstractContextManager[None]:
        return contextlib.nullcontext()
