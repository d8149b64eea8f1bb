"""A worker's part under compute-sanitizer: its cases, and whose kernel a report names."""

from __future__ import annotations

import contextlib
import gc
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator

from torch.autograd import DeviceType, profiler

from oracle.core.aim import Aim, OutOfReach
from oracle.core.case import Case
from oracle.core.op import Config, Op
from oracle.core.results import SANITIZERS, Outcome
from oracle.core.sizes import Size
from oracle.engine.worker import reading
from oracle.engine.worker.neighbours import stripped
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.schedule import BOUNDARY_CASES

# 9,001 rows are more than a persistent grid has blocks, and 521 keys are several tiles.
_COUNTS = (9001, 4501, 2101, 1101, 521, 261, 131, 67, 33, 9, 3)
# The longest sequence, and the work. Ops allow many sequences only where they allow long ones.
_LONG, _TILED = [(9001, 2**25), (2**16, 2**25)], [(600, 2**22)]
_CONFIGURATIONS = {False: 3, True: 12}  # in the short form, and in the whole
_MBARRIER = re.compile("mbarrier|cuda::barrier|Cluster(Transaction)?Barrier|PipelineTma")
_BUILT_ON_MBARRIERS = re.compile("(cutlass|cute|flash).*[Ss]m_?(90|1[0-9][0-9])")


def cases(plan: Plan, whole: bool) -> list[Case]:
    """Small cases for the ends of tensors, and cases in which a block has to loop."""
    op, starts = plan.op, range(0, plan.total, plan.block)[:32]

    def planned(indices: Iterable[int]) -> list[Case]:
        drawn = (_first_taken(op, (plan.case(x, n) for n in range(6))) for x in indices)
        return [case for case in drawn if case]

    edges = range(BOUNDARY_CASES) if whole else (0, 4, 9, 15)
    small = planned([*edges, *starts[1 : _CONFIGURATIONS[whole]]])
    small[::2] = [_tight(op, case) for case in small[::2]]
    return [*small, *_looping(op, _configs(op, planned(starts)), plan.seed, whole)]


def _tight(op: Op, case: Case) -> Case:
    """Without padding and gaps, in which a step past the end of the data would hide."""
    return stripped(op, case, {each.name for each in op.conditions(case)} - set(op.features))


def _configs(op: Op, drawn: list[Case]) -> list[Config]:
    return sorted({repr(each): each for each in map(op.config, drawn)}.values(), key=op.cost)


def _looping(op: Op, configs: list[Config], seed: int, whole: bool) -> Iterator[Case]:
    """Each axis is made long in a light configuration, and fairly long in heavy ones."""
    extremes, light = list(dict.fromkeys(op.extremes)), configs[len(configs) // 5 :][:1]
    plans = [(config, _LONG, extreme) for config in light for extreme in extremes]
    heavy = configs[:: -max(len(configs) // (12 if whole else 2), 1)][: 12 if whole else 2]
    plans += zip(heavy, itertools.repeat(_TILED), itertools.cycle(extremes))
    for number, (config, sizes, extreme) in enumerate(plans):
        drawn = _aimed(
            op, config, [Size(*each, extreme) for each in sizes], f"looping {seed} {number}"
        )
        if case := _first_taken(op, drawn):
            yield case


def _aimed(op: Op, config: Config, sizes: list[Size], seed: str) -> Iterator[Case]:
    """Cases whose extreme axis is as long as the size affords."""
    for count, size, attempt in itertools.product(_COUNTS, sizes, range(3)):
        rng = Aim(f"{seed} {attempt}")
        rng.count = count
        with contextlib.suppress(OutOfReach):
            yield op.drop_waived(op.generate(rng, config, size))


def _first_taken(op: Op, drawn: Iterator[Case]) -> Case | None:
    """A tool keeps a shadow of all memory, so huge pools are left out."""
    return next((case for case in drawn if not case.huge and not op.refusal(case)), None)


def launched(run: Callable[[str], Outcome]) -> list[str] | None:
    """The profiler is believed only if it has seen our own kernel, which precedes every call."""
    unjudged = next(law for law, tool in SANITIZERS.items() if tool == "initcheck")
    try:
        with profiler.profile(use_device="cuda", use_kineto=True) as profile:
            outcome = run(unjudged)
    except RuntimeError:  # there is no profiler, or the kernel has brought the device down
        return None
    if outcome.status != "passed":
        return [] if outcome.status == "refused" else None
    events = profile.function_events or ()
    names = {each.name for each in events if each.device_type == DeviceType.CUDA}
    return sorted(names) if "oracle_fill_shared" in names else None


def triton_kernels() -> set[str]:
    """The names of those that this process has compiled. Gluon places its own barriers."""
    if not (compiler := sys.modules.get("triton.compiler.compiler")):
        return set()
    kernels = [each for each in gc.get_objects() if type(each) is compiler.CompiledKernel]
    gluon = any("Gluon" in type(getattr(each, "src", None)).__name__ for each in kernels)
    return set() if gluon else {each.name for each in kernels if "name" in vars(each)}


def uses_mbarriers(function: Callable[..., object], launched: list[str] | None) -> bool:
    """Whether any of these kernels may, by its source or its name. None stands for all."""
    read = reading.read(function)
    sources = [text for text in read.native if _MBARRIER.search(text)]
    in_gluon = any("mbarrier" in code.co_names for code in read.codes)
    if in_gluon or launched is None:
        return in_gluon or bool(sources)
    defined = {x for text in sources for x in re.findall(r"(\w+)\s*\(", _headings(text))}
    return any(
        _BUILT_ON_MBARRIERS.search(name) or defined & set(re.findall(r"\w+", name))
        for name in launched
    )


def _headings(source: str) -> str:
    """What stands between each `__global__` and its body."""
    return " ".join(re.findall(r"__global__([^{;]*)", source))
