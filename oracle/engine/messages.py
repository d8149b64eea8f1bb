"""What the engine and its workers say to each other. No torch.

A message is one line: a pickle in base64. An answer holds only plain values, these types and those
of `core.results`, so that reading it imports nothing.
"""

from __future__ import annotations

import base64
import enum
import pickle
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from oracle.core.results import Recipe


def encoded(message: object) -> bytes:
    return base64.b64encode(pickle.dumps(message, protocol=5)) + b"\n"


def decoded(line: bytes) -> object:
    return pickle.loads(base64.b64decode(line))


class NewService(NamedTuple):
    """A worker's first message. The class, as in `module:Name`, is imported only there."""

    name: str
    args: tuple[object, ...] = ()

    def made(self, send: Send) -> object:
        return pkgutil.resolve_name(self.name)(send, *self.args)


class Request(NamedTuple):
    """The worker calls `function(service, *args, **kwargs)`."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]


class Answer(NamedTuple):
    value: object


class Error(NamedTuple):
    """A request raised: a `UsageError` if `usage`, and otherwise an error of our own."""

    text: str
    usage: bool


class Calling(NamedTuple):
    """The kernel's code begins or ends, and with it the time limit of a call."""

    running: bool
    compiling: bool = False


class Exited(NamedTuple):
    """The zygote sends this for a worker that has ended."""

    status: int


Send = Callable[[Calling], None]


class Environment(NamedTuple):
    accelerator: bool
    gpus: list[str]
    ops: list[str]  # our own
    versions: dict[str, str]


class Inspected(NamedTuple):
    """One kernel of a target. It is `invalid`, or it runs on `device` unless that is `missing`."""

    name: str
    op: str | None  # None if no registered op has its name
    invalid: str | None = None
    missing: str | None = None
    judge: str | None = None
    device: str | None = None
    device_name: str | None = None
    declares_device: bool = False
    arguments: Sequence[str] = ()  # that it names


class Contents(NamedTuple):
    """What a target holds. `siblings` has the op of each kernel, also of those not asked for."""

    kernels: list[Inspected]
    version: str | None
    siblings: dict[str, str]
    sources: dict[str, str]


class Outline(NamedTuple):
    """A search before it begins. It has `total` indices, which are dealt out by the `block`."""

    laws: Sequence[str] = ()  # those that are drawn, the main one first
    total: int = 0
    block: int = 1
    goals: Sequence[str] = ()  # the report says which were reached
    required: Sequence[str] = ()  # the goals that a pass must have reached
    waived: Sequence[str] = ()
    not_applicable: Sequence[str] = ()
    untested: Sequence[str] = ()
    constants: Sequence[int] = ()  # of the kernel's code, that cases are aimed at
    promised: Mapping[str, str] = {}  # further required goals, each with the law that reaches it


class Feature(NamedTuple):
    """A `Condition` of a case. `without` is None if the kernel does not take that case."""

    name: str
    phrase: str
    without: Recipe | None
    waiver: str | None


class Stage(enum.IntEnum):
    """The order of a shrinker's moves.

    Conditions are taken out while the error is still large, because a marginal error seems to
    need them all. Choices come late, because each of them needs a new compilation.
    """

    ITEMS = enum.auto()  # fewer entries in a list, such as the sequences of a batch
    CONDITIONS = enum.auto()
    PLAINER = enum.auto()
    SIZES = enum.auto()
    CHOICES = enum.auto()
    OTHER_VALUES = enum.auto()


class Move(NamedTuple):
    """One way to make a case simpler."""

    stage: Stage
    name: str = ""


class Choice(NamedTuple):
    """A size or a dtype that comes from a list, and the case with each value, the simplest first.

    `option` is the keyword with which the kernel could declare its values, unless it has done so.
    """

    axis: str
    option: str | None
    variants: list[tuple[object, Recipe]]


class Cause(NamedTuple):
    """A tested explanation of a failure. `id` is stable, and `remedy` is a declaration."""

    id: str
    headline: str
    details: Sequence[str] = ()
    remedy: str | None = None
