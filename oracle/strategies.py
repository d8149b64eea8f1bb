"""Hypothesis strategies, for properties of one's own."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import Any

from hypothesis import strategies as st

from oracle.core import registry
from oracle.core.caller import hand_over, packed_arguments
from oracle.core.case import Case
from oracle.core.memory import Memory
from oracle.core.op import Op
from oracle.core.sizes import Size
from oracle.declare import UsageError, declaration
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.schedule import SIZES, SMALL, TINY
from oracle.runtimes.frameworks import FRAMEWORKS

__all__ = ["arguments", "cases"]


def cases(kernel: Callable[..., object], *, interpreted: bool = False) -> st.SearchStrategy[Case]:
    """Small cases that this kernel takes, from the generator that `oracle check` uses.

    With `interpreted`, they are small enough for Triton's interpreter.
    """
    op = _op(kernel)
    grades = SIZES["interpreted" if interpreted else "cpu"]

    def generate(rng: Random, grade: int) -> Case:
        size = Size(*grades[grade], interpreted=interpreted)
        return op.draw(rng, random_config(rng, op), size)

    drawn = st.builds(generate, st.randoms(use_true_random=False), st.sampled_from([TINY, SMALL]))
    return drawn.filter(lambda case: not op.refusal(case))


def arguments(kernel: Callable[..., object], case: Case) -> dict[str, Any]:
    """What the kernel would be called with: `kernel(**arguments(kernel, case))`."""
    op = _op(kernel)
    framework = FRAMEWORKS[op.options.framework](op.options.device)
    memory = Memory(framework.memory_device, {})
    return hand_over(op, packed_arguments(op, op.build(case), memory), memory, framework.send)


def _op(kernel: Callable[..., object]) -> Op:
    if not (declared := declaration(kernel)):
        raise UsageError(f"{kernel!r} is not a kernel; decorate it with @oracle.kernel(OP)")
    return registry.bind(declared)
