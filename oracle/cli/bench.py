"""`oracle bench`."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from oracle.cli.flags import LATEST, Targets, with_settings
from oracle.cli.terminal import say
from oracle.core.workloads import WORKS
from oracle.engine.settings import HELP, Settings
from oracle.models.presets import MODELS
from oracle.report.files import Folder
from oracle.report.text import printable
from oracle.report.timings import Shape
from oracle.report.writing import Output, reserved
from oracle.tools.bench import run, text
from oracle.tools.bench.request import Request


def _option(flag: str, metavar: str, words: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar=metavar, help=words)


_SHAPE = (
    "WORK, or WORK:SIZE as in decode:8x8192, prefill:4x512+7680 or qk_norm:16384. A defined op"
    " is a work too, as in swiglu:rows=4096,width=14336. May be repeated. By default, the usual"
    f" sizes of each work that the targets do. Ours: {', '.join(WORKS)}."
)
_MODEL = f"May be repeated: {', '.join(each.name for each in MODELS)}, a family or a config."
_INSTEAD = "Instead of the model's."
_MARK = r'\A\W*"format": \d+,\s*"kind": "bench"'


@with_settings("jobs timeout compile_timeout require_hardware python")
def bench(
    settings: Settings,
    target: Targets = None,
    against: Annotated[
        list[str] | None, _option("--against", "T", "A peer, named like a target. May be repeated.")
    ] = None,
    shape: Annotated[list[str] | None, _option("--shape", "SHAPE", _SHAPE)] = None,
    model: Annotated[list[str] | None, _option("--model", "NAME", _MODEL)] = None,
    op: Annotated[str | None, _option("--op", "OP", HELP["op"])] = None,
    heads: Annotated[str | None, _option("--heads", "Q/KV", _INSTEAD)] = None,
    head_size: Annotated[int | None, _option("--head-size", "N", _INSTEAD)] = None,
    hidden_size: Annotated[int | None, _option("--hidden-size", "N", _INSTEAD)] = None,
    window: Annotated[int | None, _option("--window", "N", "The keys that a query sees.")] = None,
    softcap: Annotated[float | None, _option("--softcap", "C", "The cap on logits.")] = None,
    page_size: Annotated[int | None, _option("--page-size", "N", "By default 16.")] = None,
    dtype: Annotated[str | None, _option("--dtype", "NAME", "By default bfloat16.")] = None,
    cache_dtype: Annotated[
        str | None, _option("--cache-dtype", "NAME", "float8_e4m3fn, float8_e5m2 or int8.")
    ] = None,
    out: Annotated[Path, _option("--out", "DIR", "Where bench.json goes.")] = LATEST,
) -> None:
    """Check kernels on a model's shapes, and time the right ones beside their peers."""
    request = Request(
        *(shape or (), model or (), op, heads, head_size, hidden_size),
        *(window, softcap, page_size, dtype, cache_dtype),
    )
    python = str(settings.python) if settings.python else None
    folder, figures = Folder(out), Output(out / "bench.json", _MARK)

    def show(done: Shape) -> None:
        say(printable(text.shape_text(done, out, python)) + "\n")

    with reserved(out):
        benchmark = run.bench(target or [], against or [], request, settings, folder, show)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not lose the figures
        figures.write(json.dumps(benchmark.to_json(), indent=1, allow_nan=False) + "\n")
    for error in benchmark.errors:
        print(f"oracle: an error of our own:\n{printable(error)}", file=sys.stderr)
    say(printable(f"{text.summary_text(benchmark)}. Figures: {figures.path}"))
    raise typer.Exit(benchmark.exit_code)
