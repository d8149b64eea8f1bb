"""`oracle capture`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from oracle.core.sizes import counted
from oracle.declare import DTYPES, UsageError, choose, dtype_name
from oracle.report.text import printable
from oracle.traffic.prompt import PROMPT

_MOST_LAYERS = 10_000


def capture(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face model: its name, or its folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the captures go.")] = Path(
        "captures"
    ),
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="By default, a page of prose and code.")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(min=1, max=2**24, help="Cut or repeat the prompt to this length.")
    ] = None,
    steps: Annotated[int, typer.Option(min=0, max=2**20, help="Decodes after the prefill.")] = 2,
    layers: Annotated[
        str | None, typer.Option(metavar="LIST", help="Only these layers, such as 0,4-7.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the model's own.")
    ] = None,
    max_bytes: Annotated[int, typer.Option(min=1, help="The cap on the folder's size.")] = 2**30,
) -> None:
    """Record the inputs of a model's attention and QK norms, for `check --inputs`."""
    chosen = None if layers is None else _layers(layers)
    dtype = dtype and choose("dtype", dtype_name(dtype), DTYPES)
    from oracle.traffic import huggingface
    from oracle.traffic.capturing import Capture

    recorder = Capture(out, max_bytes)
    network, tokenizer = huggingface.load(model, dtype)
    ids = huggingface.token_ids(network, tokenizer, PROMPT if prompt is None else prompt, tokens)
    huggingface.record(network, ids, recorder, steps=steps, layers=chosen)
    if not recorder.paths:
        unseen = "its attention does not go through transformers' attention interface"
        raise UsageError(f"nothing of {model} was recorded: {next(iter(recorder.skipped), unseen)}")
    left = f", and left out {recorder.skipped.total():,}" if recorder.skipped else ""
    print(f"Recorded {counted(len(recorder.paths), 'call')} on {counted(len(ids), 'token')}{left}.")
    print(printable(f"Check a kernel on them: oracle check --inputs {shlex.quote(str(out))}"))


def _layers(text: str) -> set[int]:
    layers: set[int] = set()
    for part in text.replace(" ", "").split(","):
        found = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= _MOST_LAYERS:
            raise UsageError(f"--layers takes numbers and ranges, such as 0,4-7; got {text!r}")
        layers.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return layers
