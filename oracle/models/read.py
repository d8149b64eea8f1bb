"""From a config.json to a `Model`. No torch: transformers runs in a process of its own."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from oracle.core.typed import read_json, structure
from oracle.declare import DTYPES, MAX_HEAD_SIZE, MAX_HEADS, UsageError, choose, dtype_name
from oracle.models import by_hand
from oracle.models.config import MAX_LAYERS, Config, number, sections, size, tidied
from oracle.models.model import Model, grouped

_SECONDS = 300
_PLAIN_FAMILIES = (None, "chatglm")  # transformers lacks ChatGLM, whose keys say all
_LIMITS = {
    "num_hidden_layers": MAX_LAYERS,
    "num_attention_heads": MAX_HEADS,
    "num_key_value_heads": MAX_HEADS,
    "head_dim": MAX_HEAD_SIZE,
    "hidden_size": 2**17,
}


def read_model(path: Path, name: str | None = None) -> Model:
    """The language model of a config.json, or of a folder that holds one."""
    path = path / "config.json" if path.is_dir() else path
    fields = read_json(path, "a model's config.json")
    try:
        return _model(tidied(fields), name or str(path))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply to be a model's config.json") from None


def _model(config: Config, name: str) -> Model:
    parts = sections(config)
    _check_sizes(parts[0])
    named = any(part.get("model_type") not in _PLAIN_FAMILIES for part in parts)
    if named or (config.get("architectures") and not config.get("model_type")):
        model = _from_transformers(config, name)
    else:
        model = by_hand.describe(parts[0], name)
    dtypes = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    dtype = next((str(each) for each in dtypes if each and each != "auto"), None)
    longest = min(model.max_len or 2**31, 2**31)  # a window that no context can outgrow is none
    layers = (
        replace(each, window=None) if (each.window or 0) >= longest else each
        for each in model.attention
    )
    return replace(
        model,
        attention=grouped(layers),
        dtype=dtype,
        intermediate_size=_plain_size(parts[0], "intermediate_size", "ffn_hidden_size", "ffn_dim"),
        vocab_size=_plain_size(parts[0], "vocab_size"),
        num_experts=_plain_size(parts[0], "num_experts", "num_local_experts", "n_routed_experts"),
    )


def _plain_size(config: Config, *names: str) -> int | None:
    """None also where a config lists one for each layer."""
    return next((x for x in map(config.get, names) if type(x) is int and 0 < x < 2**31), None)


def _check_sizes(config: Config) -> None:
    """The commonest mistakes, named before anything is built."""
    for key, most in _LIMITS.items():
        if key == "head_dim" and config.get(key) == 0:  # as some models of latent attention have
            continue
        if (size(config, key) or 0) > most:
            raise UsageError(f"{key} is {config[key]:,}, and the limit is {most:,}")
    if config.get("sliding_window") and not isinstance(config["sliding_window"], list):
        size(config, "sliding_window")
    number(config, "attn_logit_softcapping")
    q_heads, kv_heads = size(config, "num_attention_heads"), size(config, "num_key_value_heads")
    if q_heads and kv_heads and q_heads % kv_heads:
        raise UsageError(f"{kv_heads} KV heads do not divide {q_heads} query heads")


def _from_transformers(config: Config, name: str) -> Model:
    if not importlib.util.find_spec("transformers"):
        raise UsageError(
            "a config with a model_type is read by transformers."
            " Install the extra kernel-oracle[models]"
        )
    home = str(Path(__file__).parents[2])
    paths = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), home)))
    switches = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "USE_HUB_KERNELS": "0"}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "oracle.models.classes"],
            input=json.dumps({"fields": config, "name": name}),
            env={**os.environ, **switches, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"transformers did not build it within {_SECONDS} s") from None
    if child.returncode:
        last = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise UsageError(f"transformers could not read it ({last}). See kernel-oracle[models]")
    answer = json.loads(child.stdout)
    if "refused" in answer:
        raise UsageError(answer["refused"])
    return structure(Model, answer["model"], name)


def for_kernels(model: Model) -> Model:
    """The model, once it is known to have all that a kernel's cases need."""
    for layer in model.attention:
        q_heads, kv_heads = layer.heads
        if not q_heads or not kv_heads:
            raise UsageError(f"{model.name}: it has no num_attention_heads")
        if not layer.head_size:
            raise UsageError(
                f"{model.name}: it has no head_dim, and no hidden_size that heads divide"
            )
        if q_heads % kv_heads:
            raise UsageError(
                f"{model.name}: {kv_heads} KV heads do not divide {q_heads} query heads"
            )
        if q_heads > MAX_HEADS or layer.head_size > MAX_HEAD_SIZE:
            raise UsageError(f"{model.name}: the limits are {MAX_HEADS} heads of {MAX_HEAD_SIZE}")
    try:
        return replace(
            model, dtype=model.dtype and choose("dtype", dtype_name(model.dtype), DTYPES)
        )
    except UsageError as error:
        raise UsageError(f"{model.name}: {error}") from None
