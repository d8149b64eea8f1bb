"""What a worker does as one rank, or as the process that draws and describes the ranks' cases."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from random import Random

import torch
import torch.distributed as dist

from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.case import Case, require
from oracle.core.results import Outcome, Recipe, Trial
from oracle.core.sizes import chance, counted, edgy
from oracle.declare import Kernel, Options, Unsupported
from oracle.engine.messages import Choice, Move, Outline, Send, Stage
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.runner import Runner
from oracle.engine.worker.service import Service
from oracle.engine.worker.trials import passed
from oracle.runtimes.frameworks import FRAMEWORKS, Torch
from oracle.scenarios.ranks.op import CpAllGather, CpAttention
from oracle.scenarios.ranks.paged import AroundPaged
from oracle.scenarios.ranks.terms import EMPTY_RANK, LAW, UNEVEN, Places

_OPS = {op.name: op for op in (CpAttention, CpAllGather)}
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_IB_DISABLE": "1",
    "TORCH_NCCL_BLOCKING_WAIT": "1",  # a timeout raises, as gloo's does, and aborts no process
}
_TRIES = 30


class RankService(Service):
    op: CpAttention

    def __init__(self, send: Send, device: str, rank: int) -> None:
        super().__init__(send)
        self._device, self._rank = device, rank

    def places(self) -> Places:
        kernel = self.kernels[self.name]
        device = kernel.options.device if kernel.op in _OPS else None
        require(device in (None, "cpu", "cuda"), f'ranks run on "cpu" or "cuda", not on {device!r}')
        gpus = torch.cuda.device_count() if dist.is_nccl_available() and device != "cpu" else 0
        names = {each: Torch(each).device_name() for each in ("cpu", "cuda")[: 1 + bool(gpus)]}
        return Places(kernel.op in _OPS, device, gpus, names)

    def outline_for(self, sizes: Sequence[int]) -> Outline:
        op = self.op
        goals = [*(counted(size, "rank") for size in sizes), *op.goals]
        required = [goal for goal in goals if goal not in (UNEVEN, EMPTY_RANK)]
        limits = op.options.assumes, (), op.untested()
        return Outline([LAW], 0, 1, goals, required, *limits)

    def cases(self, ranks: int, seed: int, index: int, step: int) -> list[Recipe]:
        """In every mode: at step 0 the boundary lengths, and at a later one a random length."""
        op, rng = self.op, Random(f"{seed} {ranks} {index}")
        lengths = [(2 * ranks, 0), (ranks + 1, 0), (2 * ranks + 1, 0), (ranks - 1, 0)]
        lengths += [(2 * ranks, 3), (1, 17), (ranks, 0), (4 * ranks - 1, 16)]
        if step:
            tokens = edgy(rng, min(18 + 2 * step, 420), 1, [2 * ranks])
            lengths = [(tokens, edgy(rng, 70) * chance(rng, 0.5))]
        cases = []
        for tokens, prefix in lengths:
            bare = {"query_lens": (tokens,), "seq_lens": (tokens + prefix * op.takes_prefix,)}
            for mode in op.modes:
                for _ in range(_TRIES):
                    config = min((random_config(rng, op) for _ in range(3)), key=op.cost)
                    drawn = op.draw_from(rng, config, bare | {"ranks": ranks, "cp_mode": mode})
                    if not op.refusal(case := op.drop_waived(drawn)):
                        break
                cases.append(case.to_json())
        return cases

    def ready(self) -> None:
        os.environ.update(_ENVIRONMENT)
        # This runner tells the engine of each call, as that of a plain attention would.
        stand_in = Kernel("paged_attention", print, (), Options(device=self._device))
        _, self.runner = self.runner_for(stand_in)

    def join(self, ranks: int, store: str, timeout: float) -> None:
        """The ranks meet through a file. A collective gives up after `timeout` seconds."""
        self._timeout = timeout
        dist.init_process_group(
            "nccl" if self._device == "cuda" else "gloo",
            store=dist.FileStore(store, ranks),
            rank=self._rank,
            world_size=ranks,
            timeout=timedelta(seconds=timeout),
        )

    def run(self, trial: Trial, lifted: str | None = None) -> Outcome:
        op, case = self.op, self.op.parse(trial.case)

        def call() -> Outcome:
            if refusal := op.refusal(case):
                raise Unsupported(refusal)
            caller = Caller(op, self.runner)
            caller.call(op.build(case))
            return passed(caller.score, op.reached(case))

        faulthandler.dump_traceback_later(self._timeout)  # where it is, should it be stuck
        try:
            outcome = self._judged(call)
        finally:
            faulthandler.cancel_dump_traceback_later()
        failed = outcome.status == "failed"  # which a known failure may excuse
        return replace(outcome, reached=sorted(op.reached(case))) if failed else outcome

    def nearby(self, case: Recipe) -> dict[str, Recipe]:
        return {}

    def choices(self, case: Recipe) -> list[Choice]:
        return []  # each failing try may cost a new group

    def has_interpreted_kernels(self) -> bool:
        return False  # there is no plan of single calls that could show it

    def _bind(self, kernel: Kernel) -> None:
        require(
            dist.is_available(), "this build of torch has no torch.distributed; install another"
        )
        if self._device == "cuda":
            torch.cuda.set_device(self._rank)
        if kernel.op in _OPS:
            self.op = _OPS[kernel.op](kernel, self._device)
        else:
            framework = FRAMEWORKS[kernel.options.framework](kernel.options.device)
            inner = Caller(
                registry.bind(kernel, framework.device), Runner(framework, lambda _: None)
            )
            self.op = AroundPaged(inner, self._device)
        self.op.validate()

    def _neighbours(self, case: Recipe) -> Iterator[tuple[Move, Case]]:
        return ((Move(Stage.SIZES, name), x) for name, x in self.op.smaller(self.op.parse(case)))
