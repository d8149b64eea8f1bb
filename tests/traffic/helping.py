"""Real calls to record, and a way to open what was recorded in this process."""

import inspect
from types import SimpleNamespace

import torch

import oracle
from oracle.core import registry
from oracle.core.caller import Caller
from oracle.declare import declaration
from oracle.engine.worker.runner import Runner
from oracle.runtimes.frameworks import FRAMEWORKS
from oracle.traffic import narrowing, recorded, run, worker
from oracle.traffic.files import read_capture


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def attention_call(**changes):
    """Three sequences, of which two share their first page, in a pool that is mostly unused."""
    return {
        "q": normal(9, 4, 32),
        "k_cache": normal(40, 16, 2, 32),
        "v_cache": normal(40, 16, 2, 32).flip(0),
        "block_table": torch.tensor([[7, 31, 0], [12, 5, 22], [7, 3, 9]], dtype=torch.int32),
        "seq_lens": torch.tensor([20, 48, 37], dtype=torch.int32),
        "query_start": torch.tensor([0, 1, 6, 9], dtype=torch.int32),
        "window": None,
    } | changes


def idle(op, wants, **options):
    """A kernel that names these arguments, and does nothing."""

    def function(*_, **__):
        return None

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    function.__signature__ = inspect.Signature([inspect.Parameter(n, kind) for n in wants.split()])
    return oracle.kernel(op, device="cpu", **options)(function)


def obstacles(kernel, model):
    """Why the kernel cannot serve each kind of layer of the model in this folder, or None."""
    service = SimpleNamespace(
        kernels={"k": declaration(kernel)}, runner_for=lambda each: (registry.bind(each), None)
    )
    return list(narrowing.obstacles(service, "k", run.focus(model=model).demands).values())


def reopened(path, kernel):
    """The kernel's op on recorded values, and the capture as that kernel takes it."""
    op, recipe = recorded.bind(declaration(kernel)), read_capture(path).trial.case
    return op, worker.as_taken(op, op.parse({x: y for x, y in recipe.items() if x != "checksum"}))


def bench_of(op):
    return Caller(op, Runner(FRAMEWORKS[op.options.framework]("cpu"), lambda case: None))
