"""What was asked for, and the tasks that it comes to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from oracle import declare
from oracle.declare import DTYPES, QUANTISED, UsageError, choose, dtype_name
from oracle.models.model import Model
from oracle.models.needs import usual_values
from oracle.tools.bench import models, works
from oracle.tools.bench.works import WORKS, Size, Task, Workload

T = TypeVar("T")
_PAGE_SIZE = 16
_LIMITS = {
    "head_size": declare.MAX_HEAD_SIZE,
    "hidden_size": 16 * declare.MAX_HEAD_SIZE,
    "page_size": declare.MAX_PAGE_SIZE,
    "window": works.MAX_TOKENS,
    "softcap": 10_000,
}


class Declared(NamedTuple):
    """What a target's kernel says that it takes. No page sizes means any."""

    op: str
    dtypes: Sequence[str]
    cache_dtypes: Sequence[str]
    page_sizes: Sequence[int]


@dataclass(frozen=True)
class Request:
    """The flags of `oracle bench` that choose the work, under the same names."""

    shapes: Sequence[str] = ()
    models: Sequence[str] = ()
    op: str | None = None
    heads: str | None = None
    head_size: int | None = None
    hidden_size: int | None = None
    window: int | None = None
    softcap: float | None = None
    page_size: int | None = None
    dtype: str | None = None
    cache_dtype: str | None = None

    def __post_init__(self) -> None:
        """Every mistake shows here, before a worker starts."""
        for name, most in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= most:
                flag = name.replace("_", "-")
                raise UsageError(f"--{flag} is {value}; it must be above 0 and at most {most:,}")
        if self.op is not None:
            ops = (op for work in WORKS.values() for op in (*work.ops, *work.latent_ops))
            choose("op to time", self.op, dict.fromkeys(ops))
        choose("dtype", dtype_name(self.dtype or DTYPES[0]), DTYPES)
        choose("cache dtype", dtype_name(self.cache_dtype or "auto"), ("auto", *QUANTISED))
        self._shapes()
        self._models(())

    def tasks(self, kernels: Sequence[Declared], on_cpu: bool) -> list[Task]:
        """Each shape of each model that one of these kernels has the op for."""
        found = [
            self._task(work, model, size, able)
            for model in self._models([kernel.op for kernel in kernels])
            for work, size in self._sizes(model, on_cpu)
            if (able := [kernel for kernel in kernels if kernel.op in work.ops_of(model)])
        ]
        return list(dict.fromkeys(found))

    def _task(self, work: Workload, model: Model, size: Size, able: Sequence[Declared]) -> Task:
        dtype = dtype_name(self.dtype or _usual(DTYPES[0], [each.dtypes for each in able]))
        caches = [["auto" if c in DTYPES else c for c in each.cache_dtypes] for each in able]
        cache = dtype_name(self.cache_dtype or _usual("auto", caches))
        pages = [each.page_sizes or [_PAGE_SIZE] for each in able]
        return Task(work, model, size, dtype, cache, self.page_size or _usual(_PAGE_SIZE, pages))

    def _shapes(self) -> list[tuple[Workload, Size | None]]:
        return [works.parse(shape) for shape in self.shapes]

    def _sizes(self, model: Model, on_cpu: bool) -> Iterator[tuple[Workload, Size]]:
        """Engines do not prefill whole prompts on a latent cache, so that has to be asked for."""
        latent = model.attention[0].cache == "latent"
        usual = [work for work in WORKS.values() if work.name != "prefill" or not latent]
        for work, given in self._shapes() or [(work, None) for work in usual]:
            for size in [given] if given else work.cpu_sizes if on_cpu else work.sizes:
                yield work, size

    def _models(self, ops: Sequence[str]) -> list[Model]:
        """By default Llama 3, and DeepSeek if only latent attention is to be timed."""
        usual = "deepseek" if set(ops) == {"mla_attention"} else "llama3"
        fields = ("head_size", "hidden_size", "window", "softcap")
        given = {name: value for name in fields if (value := getattr(self, name)) is not None}
        if self.heads is not None:
            given["heads"] = _heads(self.heads)
        chosen = [each for name in self.models or [usual] for each in models.named(name)]
        return [_changed(model, given, bool(self.models)) for model in chosen]


def _usual(value: T, declared: Sequence[Sequence[T]]) -> T:
    """This value if a kernel takes it, and otherwise the one that most of them take."""
    counts = Counter(each for values in declared for each in values)
    return value if value in counts or not counts else counts.most_common(1)[0][0]


def _changed(model: Model, given: dict, named: bool) -> Model:
    if not given:
        return model
    layer = replace(model.attention[0], **{k: v for k, v in given.items() if k != "hidden_size"})
    if layer.cache != "latent":
        layer = replace(layer, value_size=layer.head_size)
    else:
        values = usual_values(layer.head_size) if "head_size" in given else layer.value_size
        layer = replace(layer, heads=(layer.heads[0], 1), value_size=values)
    return replace(
        model,
        name=f"{model.name}, changed" if named else "given",
        attention=(layer,),
        hidden_size=given.get("hidden_size", model.hidden_size),
    )


def _heads(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[/,:x]\s*(\d{1,9})\s*)?", text)
    if not found:
        raise UsageError(f"--heads is {text!r}; give the query and KV heads, as in 32/8")
    return declare.parse_options({"heads": [(int(found[1]), int(found[2] or found[1]))]}).heads[0]
