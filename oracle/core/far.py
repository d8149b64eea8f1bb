"""Cases whose activations, outputs and scratch reach past element 2^31 or 2^32.

A few hundred rows with a long stride get there at the cost of those rows. An offset that a kernel
works out from a row's width needs real rows: on a GPU, a small case is repeated until it has them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from random import Random

from oracle.core import views
from oracle.core.aim import Aim, OutOfReach
from oracle.core.buffer import FAR
from oracle.core.case import Case
from oracle.core.op import C, Config, Inputs, Op
from oracle.core.sizes import Size
from oracle.core.views import Activation

_GOALS = {"activations past 2^31": 2**31, "activations past 2^32": 2**32}
_CONTIGUOUS = "contiguous activations past 2^32"
_REPEATED_EVERY = 4  # far cases, on a GPU
_SHARES = (1 / 8, 1 / 8, 1 / 8, 1 / 4, 1 / 4, 1 / 2, 1 / 2, 1, 1, 2, 3)  # of a large case's work
_TRIES = 24


def applies(op: Op) -> bool:
    """Whether the kernel can be given any such case here."""
    return bool(op.many_rows) and op.device in ("cpu", "cuda") and op.options.framework != "jax"


def goals(op: Op) -> list[str]:
    return [*_GOALS, *[_CONTIGUOUS] * op.repeatable] if applies(op) else []


def reached(op: Op, case: Case) -> set[str]:
    if not (case.far_rows or case.repeated_past):
        return set()
    inputs = {name: x for name, x in op.named_activations(case).items() if not x.contiguous}
    last = max((x.last_row(case.views.get(name, "dense")) for name, x in inputs.items()), default=0)
    met = {goal for goal, limit in _GOALS.items() if max(last, case.repeated_past) >= limit}
    return met | ({_CONTIGUOUS} if case.repeated_past >= 2**32 else set())


def draw(op: Op[C, Inputs], rng: Random, configs: Sequence[Config], size: Size, turn: int) -> C:
    """Far case number `turn` of a search, in one of `configs`. `size` is that of a large case."""
    if op.device == "cuda" and op.repeatable and "small_tensors" not in op.waived:
        earlier, rest = divmod(turn, _REPEATED_EVERY)
        if not rest and (repeated := _repeated(op, rng, configs, size, earlier)):
            return repeated
        turn -= earlier + bool(rest)
    light = sorted(configs, key=op.cost)
    if op.waived & {"dense_inputs", "small_tensors"}:
        return op.draw(rng, light[0], size)  # the large case whose place it has
    # An interpreter gets as few rows as will do, and every other time half of those.
    view = "far" if size.interpreted and turn % 2 else "farther"
    case = op.telling(rng, _with_many_rows(op, rng, light, size, view, turn))
    return op.drop_waived(_spread(op, _in_a_small_pool(op, case), view, turn))


def _rows_for(view: str) -> int:
    """The fewest rows of which the last sixteenth lie past the view's limit."""
    limit, stride = FAR[view]
    return limit // stride * 9 // 8


def _with_many_rows(
    op: Op[C, Inputs], rng: Random, configs: Sequence[Config], size: Size, view: str, turn: int
) -> C:
    """Aim at the rows that the view needs, or twice as many, with ever more work allowed."""
    extremes = dict.fromkeys([*op.many_rows[turn // 2 % len(op.many_rows) :], *op.many_rows])
    counts = [_rows_for(view) * times for times in (2, 1)[size.interpreted :]]
    best: dict[tuple[float, bool], C] = {}
    unfit = 0  # how many of the configurations have been given up
    for share, extreme, count in itertools.product(_SHARES, extremes, counts):
        aim = Aim(rng.getrandbits(63))
        aim.count = count + rng.randrange(24)
        allowed = Size(32 * aim.count, int(share * size.work), extreme, size.interpreted)
        with contextlib.suppress(OutOfReach):
            case = op.draw(aim, configs[unfit % len(configs)], allowed)
            rows = _wanted(op, case, turn)
            needed = _rows_for("far_blocks" if any(x.blocks for x in rows) else view)
            enough = max((min(each.shape[0] / needed, 1) for each in rows), default=0)
            wide = any(x.shape[-1] % 8 == 0 and math.prod(x.shape[1:]) >= 32 for x in rows)
            if enough == 1 and wide:  # as a model's rows are, which take a kernel's fast path
                return case
            best.setdefault((enough, wide), case)
            unfit += not wide or any(x.blocks for x in rows)
    return best[max(best)] if best else op.draw(rng, configs[0], size._replace(extreme=None))


def _wanted(op: Op, case: Case, turn: int) -> list[Activation]:
    """A case is made for tensors of rows or for tensors of blocks. If it has both, in turn."""
    named = list(op.named_activations(case).values())
    blocks, rows = [x for x in named if x.blocks], [x for x in named if not x.blocks]
    return (blocks or rows) if turn % 2 == 0 else (rows or blocks)


def _in_a_small_pool(op: Op[C, Inputs], case: C) -> C:
    while found := next((x for x in op.conditions(case) if x.waiver == "small_pool"), None):
        case = found.without
    return case


def _spread(op: Op[C, Inputs], case: C, view: str, turn: int) -> C:
    """On a GPU the gaps are real memory, so the tensors take turns."""
    activations = op.named_activations(case)
    groups = views.in_pairs([*activations, *filter(op.kernel.names, ["scratch"])])
    if op.device == "cuda" and groups:
        groups = [groups[turn % len(groups)]]
        light = case.dtype != "float32" and len(groups[0]) == 1 and groups[0] != ["scratch"]
        view = view if light else "far"
    spread = {name: view for group in groups for name in group}
    spread |= {x: "far_blocks" for x in spread if x in activations and activations[x].blocks}
    return case.but(views=case.views | spread)


def _repeated(
    op: Op[C, Inputs], rng: Random, configs: Sequence[Config], size: Size, turn: int
) -> C | None:
    """A few wide rows, whose size does not divide 2^31: an offset that wraps then shows.

    A batch that cannot get there is still made as long as it can be, since its scratch may.
    """
    extremes, heavy = [None, *dict.fromkeys(op.extremes)], sorted(configs, key=op.cost)[-2:]
    found: dict[int, C] = {}
    for attempt in range(_TRIES):
        extreme = extremes[attempt % len(extremes)] if turn % 2 == 0 or not found else None
        tokens = 512 if extreme in (None, *op.many_rows) else size.tokens
        work = size.work // (16, 4, 1)[3 * attempt // _TRIES]
        case = op.draw(rng, rng.choice(heavy), Size(tokens, work, extreme))
        case = op.telling(rng, _in_a_small_pool(op, case))
        elements = max([1, *(math.prod(x.shape) for x in op.named_activations(case).values())])
        wanted = 2**31 if case.dtype == "float32" else 2**32
        limit = min(wanted, (op.most_copies(case) - 2) * elements)
        case = case.but(repeated_past=max(limit, 0), views={})
        if limit > 0 and 2**31 % elements and not op.refusal(case):
            found[limit] = case
            if limit == wanted:
                break
    return found[max(found)] if found else None
