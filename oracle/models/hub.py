"""Reaching the Hugging Face hub, with nothing reported to it."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path
from types import ModuleType

from oracle.declare import UsageError

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def library(name: str) -> ModuleType:
    """`transformers` or `huggingface_hub`. Both read their switches when they are imported."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or it asks the hub to convert a model
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"{error}. Install the extra kernel-oracle[models]") from None


def is_hub_name(model: str) -> bool:
    """Whether the text can name a model on the hub, and names nothing here."""
    named = _NAME.fullmatch(model) and not model.lower().endswith(".json")
    return bool(named) and not os.path.lexists(model)


def config_of(model: str) -> Path:
    """A config.json or its folder. Of a model on the hub, that file alone is fetched."""
    if not is_hub_name(model):
        return Path(model).expanduser()
    hub = library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, "config.json"))
    except Exception as error:
        # This error blames the connection, also in offline mode. Its cause has the real reason.
        unreached = isinstance(error, library("huggingface_hub.errors").LocalEntryNotFoundError)
        reason = (error.__cause__ or error) if unreached else error
        raise UsageError(
            f"{model} is no file or folder here, and its config.json could not be fetched from"
            f" the hub: {first_line(reason)}"
        ) from None


def first_line(error: BaseException) -> str:
    return next(filter(str.strip, str(error).splitlines()), type(error).__name__)[:300]
