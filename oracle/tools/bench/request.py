"""What was asked for, and the tasks that it comes to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from oracle import declare
from oracle.core.workloads import WORKS, Derived, Size, Task, Wanted, Workload, usual_values
from oracle.declare import DTYPES, QUANTISED, UsageError, choose, dtype_name
from oracle.models.model import Attention, Model
from oracle.tools.bench import models

T = TypeVar("T")
MAX_SEQUENCES = 2**16
MAX_TOKENS = 2**24
_SIZE = re.compile(r"(?:(\d{1,9})x)?(\d{1,9})(?:\+(\d{1,9}))?")
_AXES = re.compile(r"(?:[^\W\d]\w*=0*[1-9]\d{0,9}(?:,|$))+")
_NO_MODEL = Model("no model", (Attention((1, 1), 1, 1),))  # for sizes that are none of a model's
_PAGE_SIZE = 16
_LIMITS = {
    "head_size": declare.MAX_HEAD_SIZE,
    "hidden_size": 16 * declare.MAX_HEAD_SIZE,
    "page_size": declare.MAX_PAGE_SIZE,
    "window": MAX_TOKENS,
    "softcap": 10_000,
}


class Declared(NamedTuple):
    """What a target's kernel says that it takes. No page sizes means any."""

    op: str
    dtypes: Sequence[str]
    cache_dtypes: Sequence[str]
    page_sizes: Sequence[int]
    derive: Callable[[Wanted], Derived | None] | None = None  # asks its worker, if it has one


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
        """Every mistake but in a name shows here, before a worker starts."""
        for name, most in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= most:
                flag = name.replace("_", "-")
                raise UsageError(f"--{flag} is {value}; it must be above 0 and at most {most:,}")
        choose("dtype", dtype_name(self.dtype or DTYPES[0]), DTYPES)
        choose("cache dtype", dtype_name(self.cache_dtype or "auto"), ("auto", *QUANTISED))
        for shape in self.shapes:
            _parse(shape)
        self._models(())

    def check_names(self, ops: Sequence[str]) -> None:
        """The works and ops that there are, depend on those that the targets define."""
        works = _works(ops)
        for name, _ in map(_parse, self.shapes):
            choose("work", name, works)
        if self.op is not None:
            known = (op for work in works.values() for op in (*work.ops, *work.latent_ops))
            choose("op to time", self.op, dict.fromkeys(known))

    def tasks(self, kernels: Sequence[Declared], on_cpu: bool) -> list[Task]:
        """Each shape of each model that one of these kernels has the op for."""
        ops = [kernel.op for kernel in kernels]
        works, found = _works(ops), list[Task]()
        for usual in self._models(ops):
            for work, size in self._sizes(works, usual, on_cpu):
                model = usual
                if work.usual_model and not self.models:
                    (model,) = models.named(work.usual_model)
                if able := [kernel for kernel in kernels if kernel.op in work.ops_of(model)]:
                    task = self._task(work, model, size, able)
                    found += [task] if work.lay_out else self._derived(task, able, on_cpu)
        return list(dict.fromkeys(found))

    def _derived(self, task: Task, able: Sequence[Declared], on_cpu: bool) -> Iterator[Task]:
        """Each kernel of a defined op proposes sizes, since it may list those that it takes."""
        work, size, sizes = task.work, task.size, task.model.axis_sizes(task.layer)
        sizes |= {axis: sizes[name] for axis, name in work.model_names.items()}
        asked = bool(self.models or self.heads or self.head_size or self.hidden_size)
        asked |= work.name in WORKS  # so that the figures of our own works are comparable
        wanted = Wanted(task.dtype, on_cpu, size.rows, dict(size.axes), sizes, asked, work.fields)
        askable = [kernel.derive for kernel in able if kernel.derive]
        for found in filter(None, (derive(wanted) for derive in askable)):
            yield replace(
                task,
                model=task.model if found.of_model else _NO_MODEL,
                size=size._replace(axes=tuple(found.sizes.items())),
                derived=[found.full, found.small],
            )

    def _task(self, work: Workload, model: Model, size: Size, able: Sequence[Declared]) -> Task:
        dtype = dtype_name(self.dtype or _usual(DTYPES[0], [each.dtypes for each in able]))
        caches = [["auto" if c in DTYPES else c for c in each.cache_dtypes] for each in able]
        cache = dtype_name(self.cache_dtype or _usual("auto", caches))
        pages = [each.page_sizes or [_PAGE_SIZE] for each in able]
        return Task(work, model, size, dtype, cache, self.page_size or _usual(_PAGE_SIZE, pages))

    def _sizes(
        self, works: dict[str, Workload], model: Model, on_cpu: bool
    ) -> Iterator[tuple[Workload, Size]]:
        latent = any(layer.cache == "latent" for layer in model.attention)
        usual = [(name, None) for name, work in works.items() if work.usual_if_latent or not latent]
        for name, given in [*map(_parse, self.shapes)] or usual:
            if work := works.get(name):
                sizes = [given] if given else work.cpu_sizes if on_cpu else work.sizes
                yield from ((work, size) for size in sizes)

    def _models(self, ops: Sequence[str]) -> list[Model]:
        """By default Llama 3, and DeepSeek if only latent attention is to be timed."""
        plain = {op for work in _works(ops).values() for op in work.ops}
        usual = "deepseek" if ops and plain.isdisjoint(ops) else "llama3"
        fields = ("head_size", "hidden_size", "window", "softcap")
        given = {name: value for name in fields if (value := getattr(self, name)) is not None}
        if self.heads is not None:
            given["heads"] = _heads(self.heads)
        chosen = [each for name in self.models or [usual] for each in models.named(name)]
        return [_changed(model, given, bool(self.models)) for model in chosen]


def _works(ops: Sequence[str]) -> dict[str, Workload]:
    """Ours, attention first, and one for each other op, which is timed if it is a defined one."""
    ours = sorted(WORKS.values(), key=lambda work: not work.in_sequences)
    done = {op for work in ours for op in (*work.ops, *work.latent_ops)}
    others = [Workload(op, (op,), latent_ops=(op,)) for op in ops if op not in done]
    return {_spelt(work.name): work for work in (*ours, *others)}


def _spelt(name: str) -> str:
    return name.lower().replace("-", "_")


def _parse(text: str) -> tuple[str, Size | None]:
    """`WORK`, `WORK:TOKENS`, `WORK:SEQSxTOKENS`, that with `+CACHED`, or `OP:AXIS=SIZE,...`."""
    name, colon, size = re.sub(r",(?=\d)", "", re.sub(r"\s", "", text)).partition(":")
    name, counts = _spelt(name), size.lower().replace("\xd7", "x").strip(",")
    if _SIZE.fullmatch(name.replace("\xd7", "x")):
        raise UsageError(f"--shape {text!r} needs its work, as in decode:{name}")
    if not colon:
        return name, None
    work, found = WORKS.get(name), _SIZE.fullmatch(counts)
    if _AXES.fullmatch(size) and not (work and work.lay_out):
        return name, Size(axes=tuple((x, int(n)) for x, n in re.findall(r"(\w+)=(\d+)", size)))
    if not found or (found[3] and not (work and work.takes_cached)):
        raise UsageError(
            f"cannot read the size in --shape {text!r}. Write it as in decode:8x8192,"
            " cache_write:16384, with cached tokens prefill:4x512+7680, or for a defined op"
            " rms_norm:rows=4096,width=7168"
        )
    seqs, tokens, cached = int(found[1] or 1), int(found[2]), int(found[3] or 0)
    if not (1 <= seqs <= MAX_SEQUENCES and 1 <= tokens <= MAX_TOKENS - cached):
        limits = f"1 to {MAX_SEQUENCES:,} sequences of 1 to {MAX_TOKENS:,} tokens"
        raise UsageError(f"--shape {text!r} is outside the limits: {limits}")
    return name, Size(seqs, tokens, cached)


def _usual(value: T, declared: Sequence[Sequence[T]]) -> T:
    """This value if a kernel takes it, and otherwise the one that most of them take."""
    counts = Counter(each for values in declared for each in values)
    return value if value in counts or not counts else counts.most_common(1)[0][0]


def _changed(model: Model, given: dict, named: bool) -> Model:
    if not given or not model.attention:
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
