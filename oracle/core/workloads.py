"""What models ask of our ops: the part of a layer that each does, and the work that is timed.

A `workloads.py` beside the ops says it, in `PARTS` and `WORKLOADS`. No check depends on those
files. They import no torch, and neither does this one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from oracle.core.results import Recipe
from oracle.declare import QUANTISED

if TYPE_CHECKING:
    from oracle.core.case import Case
    from oracle.models.model import Attention, Model
    from oracle.models.steps import Recurrent


# Sizes and features of an op's cases. None is off, and True is on with values that are drawn.
Values = dict[str, bool | int | float | str | tuple[int, ...] | None]


class Part(NamedTuple):
    """The part of a layer that an op does, under its name in `oracle.models.needs`.

    `values` takes the model's description of that part, and gives None if the op cannot do it. It
    uses the names of a defined op's signature, and otherwise those of the case's fields.
    """

    name: str
    values: Callable[..., Values | None]
    one_kind: str | None = None  # a subclass of `OneKind` that the op needs, as `module:Class`


class Size(NamedTuple):
    """Sequences of `tokens` each, after `cached` ones. A defined op has named `axes` instead."""

    seqs: int = 1
    tokens: int = 0
    cached: int = 0
    axes: tuple[tuple[str, int], ...] = ()

    @property
    def rows(self) -> int:
        return self.seqs * self.tokens


@dataclass(frozen=True)
class Layout:
    """A case, the probes to fill it with, and its cost. The last probe is the one that is timed."""

    case: Recipe
    probes: list[Recipe]
    description: str
    bytes: int
    flops: int = 0

    @property
    def cases(self) -> list[Recipe]:
        return [self.case | probe for probe in self.probes]


@dataclass(frozen=True)
class Wanted:
    """What a worker is asked to lay out for a defined op."""

    dtype: str
    on_cpu: bool
    tokens: int  # the size of its first free axis, unless this is 0
    axes: dict[str, int]
    model: dict[str, int]  # by the name of an axis
    model_is_asked: bool  # otherwise its sizes give way where they do not suit the op
    fields: Recipe


@dataclass(frozen=True)
class Derived:
    """The worker's answer."""

    sizes: dict[str, int]
    of_model: bool  # whether any of them is the model's
    full: Layout
    small: Layout


@dataclass(frozen=True, eq=False)
class Workload:
    """A kind of work that `oracle bench` times, and the ops that can do it.

    Without `lay_out` it is that of a defined op, whose cases follow from its signature.
    """

    name: str
    ops: tuple[str, ...]
    lay_out: Callable[[Task, Sequence[Size]], Layout] | None = None
    sizes: tuple[Size, ...] = (Size(),)  # by default, on an accelerator
    cpu_sizes: tuple[Size, ...] = (Size(),)
    latent_ops: tuple[str, ...] = ()  # those that do it for a model with a latent cache
    usual_if_latent: bool = True  # otherwise such a model does it only if `--shape` asks
    in_sequences: bool = False  # whether its size counts sequences, and not only tokens
    takes_cached: bool = False
    # Given its inputs and a function that moves tensors to the device, the inputs to pack from.
    staged: Callable[..., object] | None = None
    # For a defined op: the model's name for an axis that has another, and values for its cases.
    model_names: Mapping[str, str] = field(default_factory=dict)
    fields: Recipe = field(default_factory=dict)
    # Given a kernel's op and a case, the same work in the form that the kernel takes.
    fitted: Callable[..., Case] | None = None
    # For a recurrent step: the preset that is timed if no model is named.
    usual_model: str | None = None

    def ops_of(self, model: Model) -> tuple[str, ...]:
        if self.usual_model:
            return self.ops if self.step_of(model) else ()
        if not model.attention:
            return ()
        return self.latent_ops if model.attention[0].cache == "latent" else self.ops

    def step_of(self, model: Model) -> Recurrent | None:
        """The model's first recurrent step that this work does."""
        steps = (step for kind in model.recurrences for step in kind.steps if not step.unusual)
        return next((step for step in steps if step.part == PARTS[self.ops[0]].name), None)


def work_of(op: str) -> Workload | None:
    return next((work for work in WORKS.values() if op in (*work.ops, *work.latent_ops)), None)


def by_token(
    op: str, tokens: int, lay_out: Callable[[Task, Sequence[Size]], Layout] | None = None
) -> Workload:
    """The work of one op on so many tokens, or on 512 on a CPU."""
    return Workload(op, (op,), lay_out, (Size(1, tokens),), (Size(1, 512),))


@dataclass(frozen=True)
class Task:
    """One work on one model at one size. The model has one kind of layer."""

    work: Workload
    model: Model
    size: Size
    dtype: str
    cache_dtype: str
    page_size: int
    # The full and the small layout of a defined op, which a worker has derived.
    derived: Sequence[Layout] = field(default=(), compare=False)

    @property
    def layer(self) -> Attention:
        return self.model.attention[0]

    @property
    def ops(self) -> Sequence[str]:
        return self.work.ops_of(self.model)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def cache_itemsize(self) -> int:
        return 1 if self.cache_dtype in QUANTISED else self.itemsize

    @property
    def size_in_words(self) -> str:
        seqs, tokens, cached, axes = self.size
        if not tokens:
            return ",".join(f"{name}={size}" for name, size in axes)
        counted = f"{seqs} x {tokens}" if seqs > 1 or self.work.in_sequences else str(tokens)
        return f"{counted} + {cached}" if cached else counted

    @property
    def heads_in_words(self) -> str:
        return "{}/{} heads of {}".format(*self.layer.heads, self.layer.head_size)

    @property
    def pool_in_words(self) -> str:
        cache = f", {self.cache_dtype} cache" if self.cache_dtype in QUANTISED else ""
        return f"page {self.page_size}, {self.dtype}{cache}"

    def lay_out(self, *, uneven: bool = False) -> Layout:
        """With `uneven`, a small batch whose lengths end inside pages and tiles."""
        if not self.work.lay_out:
            return self.derived[uneven]
        odd = [Size(1, tokens) for tokens in (1, self.page_size + 1, 131)]
        return self.work.lay_out(self, odd if uneven else [self.size])

    def paged(self, sizes: Sequence[Size]) -> Recipe:
        """The fields of a case that has these sequences in shuffled pages."""
        sequences = [size for size in sizes for _ in range(size.seqs)]
        scales = {"k_scale": 0.046875, "v_scale": 0.078125}
        return {
            "dtype": self.dtype,
            "cache_dtype": self.cache_dtype,
            "heads": list(self.layer.heads),
            "head_size": self.layer.head_size,
            "page_size": self.page_size,
            "query_lens": [each.tokens for each in sequences],
            "seq_lens": [each.tokens + each.cached for each in sequences],
            "page_seed": 1,
            **(scales if self.cache_dtype in QUANTISED else {}),
        }


def head_sizes(layer: Attention) -> Values:
    """Under the names that a defined op's axes have."""
    return {"q_heads": layer.heads[0], "kv_heads": layer.heads[1], "head_size": layer.head_size}


def usual_values(width: int) -> int:
    """The `value_size` of a latent row for a kernel that does not name it: a power of two."""
    return 1 << (width - 1).bit_length() >> 1


def _loaded(path: Path) -> ModuleType:
    """By its path, since importing it by name would import its op, and so torch."""
    module = ModuleType(path.stem)
    SourceFileLoader(path.stem, str(path)).exec_module(module)
    return module


_FILES = [_loaded(path) for path in sorted(Path(__file__).parents[1].glob("ops/**/workloads.py"))]
PARTS: dict[str, Part] = {op: part for file in _FILES for op, part in file.PARTS.items()}
WORKS: dict[str, Workload] = {work.name: work for file in _FILES for work in file.WORKLOADS}
