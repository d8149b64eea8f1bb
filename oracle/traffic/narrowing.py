"""In a worker: an op that draws only the cases of one model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

from oracle.core.formats import as_float32
from oracle.core.op import OPTIONS, Config, Op
from oracle.core.sizes import Size, chance, edgy
from oracle.core.typed import structure
from oracle.declare import Options, UsageError
from oracle.engine.worker.pairwise import random_config
from oracle.engine.worker.plan import Plan
from oracle.ops.paged_attention.op import PagedAttention
from oracle.traffic.heads import declared_heads
from oracle.traffic.model_config import Attention

_PAST_THE_WINDOW = "a context longer than the window"
_STRETCHED_EDGES = (7, 14)  # boundary cases that outgrow the window, however long it is
_LONGEST_STRETCH = 2**17


def plan_for(op: Op, *plan: Any, name: str, model: dict[str, Any]) -> Plan:
    facts = structure(Attention, model, name)
    sizes = _sizes(op, facts)
    lack = facts.unused(op.name) or _lacks_sizes(op, sizes) or _lacks_feature(op, facts)
    kernel = op.kernel if lack else replace(op.kernel, options=_narrowed(op, sizes))
    mixin = ModelAttention if isinstance(op, PagedAttention) else ModelOp
    fields = {"model": facts, "obstacle": lack and f"it cannot serve {name}: {lack}"}
    return Plan(type(type(op).__name__, (mixin, type(op)), fields)(kernel, op.device), *plan)


def _sizes(op: Op, model: Attention) -> dict[str, Any]:
    """The model's value on each of the op's axes that it decides."""
    heads = declared_heads(op, model.heads)
    sizes = {"dtype": model.dtype, "head_size": model.head_size, "heads": heads}
    sizes = {axis: value for axis, value in sizes.items() if axis in op.axes()}
    if op.name == "rms_norm":  # whose `head_sizes` are widths
        sizes["head_size"] = model.width
    return {axis: value for axis, value in sizes.items() if value}


def _narrowed(op: Op, sizes: dict[str, Any]) -> Options:
    declared: dict[str, Any] = {OPTIONS[axis]: (value,) for axis, value in sizes.items()}
    others = set(op.options.dtypes) - set(declared.get("dtypes", op.options.dtypes))
    if others & set(op.options.cache_dtypes):  # each stands for "not quantised" in its own dtype
        declared["cache_dtypes"] = tuple(x for x in op.options.cache_dtypes if x not in others)
    return replace(op.options, **declared)


def _lacks_sizes(op: Op, sizes: dict[str, Any]) -> str | None:
    for axis, value in sizes.items():
        if getattr(op.options, OPTIONS[axis]) and value not in op.axes()[axis]:
            return f"the model has {axis} {value}, which `{OPTIONS[axis]}` does not list"
    narrowed = type(op)(replace(op.kernel, options=_narrowed(op, sizes)), op.device)
    try:
        random_config(Random(0), narrowed)
    except (UsageError, IndexError):
        return "its layout and cache dtypes cannot hold the model's heads"
    return None


def _features(model: Attention) -> dict[str, bool]:
    """Whether the model uses each feature that it decides."""
    return {
        "window": any(model.windows),
        "softcap": bool(model.softcap),
        "alibi_slopes": model.alibi,
        "sinks": model.sinks,
        "causal": False,
    }


def _lacks_feature(op: Op, model: Attention) -> str | None:
    if not isinstance(op, PagedAttention):
        return None
    needed = _features(model) | {"scale": bool(model.scale)}
    if model.value_size:  # a kernel that does not name it takes the power of two below the width
        needed["value_size"] = model.value_size != 1 << (model.head_size - 1).bit_length() - 1
    missing = [name for name, used in needed.items() if used and not op.kernel.names(name)]
    return f"the model uses {' and '.join(missing)}, which it does not name" if missing else None


class ModelOp(Op[Any, Any]):
    model: Attention
    obstacle: str | None  # why the kernel cannot serve the model: then it takes no case

    def mismatch(self, case: Any) -> str | None:
        return self.obstacle or super().mismatch(case)


class ModelAttention(ModelOp, PagedAttention[Any]):
    """Every case has the model's features, also while it shrinks."""

    @property
    def goals(self) -> Sequence[str]:
        return [*super().goals, *[_PAST_THE_WINDOW] * any(self.model.windows)]

    def reached(self, case: Any) -> set[str]:
        past = case.window and case.max_seq_len > case.window
        return super().reached(case) | ({_PAST_THE_WINDOW} if past else set())

    def named_features(self) -> list[str]:
        used = _features(self.model)
        return [name for name in super().named_features() if used.get(name, True)]

    def mismatch(self, case: Any) -> str | None:
        model = self.model
        own = (case.softcap, bool(case.alibi_slopes), bool(case.sinks))
        alike = own == (model.softcap and as_float32(model.softcap), model.alibi, model.sinks)
        if self.obstacle or (alike and case.window in model.windows):
            return super().mismatch(case)
        return "the case does not have the model's features"

    def generate(self, rng: Random, config: Config, size: Size) -> Any:
        model = self.model
        windowed = config.get("window") or None not in model.windows
        window = next(filter(None, model.windows), None)
        window = window if windowed or size.edge in _STRETCHED_EDGES else None
        features = _features(model) | {"window": window, "causal": True}
        case = super().generate(rng, {**config, **features}, size)
        case = case.but(window=window, softcap=model.softcap and as_float32(model.softcap))
        if model.value_size and self.kernel.names("value_size"):
            case = case.but(value_size=model.value_size)
        return case.but(scale=as_float32(model.scale)) if model.scale and chance(rng, 0.7) else case

    def blank(self, rng: Random, config: Config, size: Size) -> Any:
        """A real window is longer than most cases, so some get a sequence that outgrows it."""
        case, window = super().blank(rng, config, size), config["window"]
        whole = self.ragged and "no_prefix" in self.waived  # then its cost is the window squared
        narrow = self.precision(case.dtype).sums.largest < 2**16  # a sum of ones must fit
        most = min(size.tokens, 4000) if whole or narrow else _LONGEST_STRETCH
        if not window or not case.max_seq_len <= window < most:
            return case
        cost = window * case.kv_heads * (1 / 32 if size.interpreted else case.head_size)
        if size.edge not in _STRETCHED_EDGES and not chance(rng, min(size.work / cost, 1) / 3):
            return case
        lengths = case.lengths
        s = rng.choice([s for s, pair in enumerate(lengths) if all(pair)])
        total = window + edgy(rng, 2 * case.page_size + 64, 1, [case.page_size])
        lengths[s] = (total if whole else min(lengths[s][0], 20, total), total)
        return case.with_lengths(lengths)
