"""Runs captures on any target, and shrinks those that fail. No torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from oracle.core.results import MATCHES, Report, SavedCase, Trial
from oracle.declare import UsageError
from oracle.engine.finder import Focus, FoundKernel
from oracle.engine.listener import Listener
from oracle.engine.replay import Replay, origin, worker_for
from oracle.engine.run import A_REPLAY, each_kernel, session
from oracle.engine.search import Attempt
from oracle.engine.settings import Settings
from oracle.engine.targets import built_in_name
from oracle.traffic import remote

_FAR_PAGES = ["big_pool", "high_pages"]


def replay_captures(
    calls: Sequence[SavedCase],
    targets: Sequence[object],
    settings: Settings,
    listener: Listener,
    focus: Focus,
) -> Report:
    """Without targets, each capture runs on the kernel that it was recorded from."""
    ops = list(dict.fromkeys(each.op for each in calls))
    settings = replace(settings, op=None if ops[1:] else ops[0])
    with session(settings, A_REPLAY, focus) as (report, finder):
        kernels = finder.candidates(targets or dict.fromkeys(map(origin, calls)))
        shares = {id(each): _share(each, kernels, calls, bool(targets)) for each in kernels}
        chosen = [each for each in kernels if shares[id(each)] or not each.report.op]
        if not chosen:
            raise UsageError(f"no kernel of these targets computes {', '.join(ops)}")

        def examine(kernel: FoundKernel, seconds: float) -> None:
            with worker_for(own := shares[id(kernel)], kernel.runnable) as worker:
                _CaptureReplay(own, worker, kernel.report, listener, seconds).run()

        each_kernel(chosen, report, listener, examine, settings.seconds)
    return report


def _share(
    candidate: FoundKernel,
    candidates: list[FoundKernel],
    calls: Sequence[SavedCase],
    anywhere: bool,
) -> list[SavedCase]:
    """The calls for one kernel. In a target that has the recorded name, only that one runs."""
    kernel, label = candidate.report, candidate.target.label
    names = {(x.report.name, x.report.op) for x in candidates if x.target.label == label}

    def claims(call: SavedCase) -> bool:
        place, _, name = (call.target or "").rpartition(":")
        if not anywhere:
            same = (built_in_name(place) or place) == (built_in_name(label) or label)
            return same and (name, call.op) == (kernel.name, kernel.op)
        rival = name != kernel.name and (name, call.op) in names and not candidate.target.name
        return call.op == kernel.op and not rival

    return list(filter(claims, calls))


class _CaptureReplay(Replay):
    def again(self, trial: Trial) -> Attempt:
        case, *before = self.worker.call(remote.fitted, [trial.case, *trial.before])
        attempt = super().again(trial := replace(trial, case=case, before=before))
        if trial != Trial(MATCHES, case) or self.settings.debug:
            return attempt  # a check saved it under another law or with earlier calls: it is small
        if attempt.outcome.status == "out of memory":  # the recorded pool need not fit here
            attempt = super().again(Trial(MATCHES, self.worker.ask.strip(case, _FAR_PAGES)))
        return attempt._replace(saved=False)
