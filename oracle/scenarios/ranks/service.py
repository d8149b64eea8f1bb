"""What a worker does as one rank, or as the clerk that draws and describes cases."""

from __future__ import annotations

import faulthandler
import functools
import os
import sys
from datetime import timedelta
from random import Random
from typing import Any

import torch
import torch.distributed as dist

from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.compare import Score
from oracle.core.results import Recipe
from oracle.core.sizes import chance, edgy
from oracle.declare import Kernel, Options, Unsupported
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.runner import Runner
from oracle.engine.worker.service import Service
from oracle.runtimes.frameworks import FRAMEWORKS, Torch
from oracle.scenarios.judging import judged
from oracle.scenarios.ranks.op import CpAllGather, CpAttention
from oracle.scenarios.ranks.paged import AroundPaged

Json = Any
_OPS = {op.name: op for op in (CpAttention, CpAllGather)}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_IB_DISABLE": "1",
    "TORCH_NCCL_BLOCKING_WAIT": "1",  # a timeout raises, as gloo's does, and aborts no process
}
_TRIES = 30


def outline(service: Service, name: str) -> Json:
    """What the kernel is, and where its collectives can run."""
    require(dist.is_available(), "this build of torch has no torch.distributed; install another")
    op, kernel = _op(service, name, "cpu"), service.kernels[name]
    device = kernel.options.device if kernel.op in _OPS else None
    require(device in (None, "cpu", "cuda"), f'ranks run on "cpu" or "cuda", not on {device!r}')
    gpus = torch.cuda.device_count() if dist.is_nccl_available() and device != "cpu" else 0
    return {
        "op": op.name,
        "collective": kernel.op in _OPS,
        "device": device,
        "gpus": gpus,
        "names": {each: Torch(each).device_name() for each in ("cpu", "cuda")[: 1 + bool(gpus)]},
        "goals": list(op.goals),
        "waived": list(op.options.assumes),
        "untested": op.untested(),
    }


def draw(service: Service, name: str, ranks: int, seed: int, count: int) -> list[Recipe]:
    """The boundaries from the smallest on, in every mode, and then `count` random lengths."""
    op, rng = _op(service, name, "cpu"), Random(f"{seed} {ranks}")
    lengths = [(2 * ranks, 0), (ranks + 1, 0), (2 * ranks + 1, 0), (ranks - 1, 0), (2 * ranks, 3)]
    lengths += [(1, 17), (ranks, 0), (4 * ranks - 1, 16)]
    lengths += [
        (
            edgy(rng, 20 + 2 * n if n < 200 else 420, 1, [2 * ranks]),
            edgy(rng, 70) * chance(rng, 0.5),
        )
        for n in range(count)
    ]
    cases = []
    for tokens, prefix in lengths:
        bare = {"query_lens": (tokens,), "seq_lens": (tokens + prefix * op.takes_prefix,)}
        for mode in op.modes:
            for _ in range(_TRIES):
                config = min((random_config(rng, op) for _ in range(3)), key=op.cost)
                case = op.drop_waived(
                    op.draw(rng, config, bare | {"ranks": ranks, "cp_mode": mode})
                )
                if not op.refusal(case):
                    break
            cases.append(case.to_json())
    return cases


def ready(service: Service, name: str, device: str, timeout: float, rank: int) -> None:
    """Do all that is slow before any rank starts to wait for another."""
    os.environ.update(_ENVIRONMENT)
    if device == "cuda":
        torch.cuda.set_device(rank)
    _op(service, name, device)


def join(
    service: Service, name: str, device: str, rank: int, ranks: int, store: str, timeout: float
) -> None:
    """The ranks meet through a file. A collective gives up after `timeout` seconds."""
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(store, ranks),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(seconds=timeout),
    )


def run(service: Service, name: str, device: str, trial: Json, timeout: float) -> Json:
    op = _op(service, name, device)
    case = op.parse(trial["case"])

    def call() -> tuple[Score, set[str]]:
        if refusal := op.refusal(case):
            raise Unsupported(refusal)
        caller = Caller(op, _runner(service, device))
        caller.call(op.build(case))
        return caller.score, op.reached(case)

    faulthandler.dump_traceback_later(timeout)  # where it is, should it be stuck
    try:
        return judged(service, call)
    finally:
        faulthandler.cancel_dump_traceback_later()


def simpler(service: Service, name: str, case: Recipe) -> list[Recipe]:
    op = _op(service, name, "cpu")
    return [each.to_json() for _, each in op.smaller(op.parse(case)) if not op.refusal(each)]


def conditions(service: Service, name: str, case: Recipe) -> Json:
    op = _op(service, name, "cpu")
    found = op.conditions(op.parse(case))
    return [vars(each) | {"without": each.without.to_json()} for each in found]


def describe(service: Service, name: str, case: Recipe) -> list[str]:
    op = _op(service, name, "cpu")
    return [op.describe(op.parse(case))]


@functools.cache
def _op(service: Service, name: str, device: str) -> CpAttention:
    kernel = service.kernels[name]
    if kernel.op in _OPS:
        op = _OPS[kernel.op](kernel, device)
    else:
        framework = FRAMEWORKS[kernel.options.framework](kernel.options.device)
        inner = Caller(registry.bind(kernel, framework.device), Runner(framework, lambda _: None))
        op = AroundPaged(inner, device)
    op.validate()
    return op


@functools.cache
def _runner(service: Service, device: str) -> Runner:
    """One that tells the engine of each call, as that of a plain attention would."""
    return service.runner_for(Kernel("paged_attention", print, (), Options(device=device)))[1]
