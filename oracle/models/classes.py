"""Describes a config by building its model from transformers' own classes.

`python -m oracle.models.classes` does so for the JSON on its standard input, which keeps torch out
of the process that asks. No code of the model's own is ever run.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import json
import sys
import warnings
from dataclasses import replace

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from oracle.declare import UsageError
from oracle.models import probes, weightless
from oracle.models.config import MAX_LEN, Config, language_section, sections
from oracle.models.model import Model, grouped
from oracle.models.observe import ENCODER_TOKENS, Observer
from oracle.models.unread import refuse_unread


def describe(fields: Config, name: str) -> Model:
    """The language model of a config. Anything that goes wrong is a `UsageError`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            config = _config(fields)
            decoder = _language_model(config)
            model = _observed(decoder, config, name)
    except UsageError:
        raise
    except Exception as error:
        words = " ".join(str(error).split())[:300]
        raise UsageError(
            f"transformers {transformers.__version__} cannot run it"
            f" ({type(error).__name__}: {words})"
        ) from error
    kinds = (type(config), type(decoder.config), type(decoder))
    source = "".join(inspect.getsource(sys.modules[kind.__module__]) for kind in kinds)
    refuse_unread(sections(fields)[0], source, model, type(decoder.config).__name__)
    return model


def _config(fields: Config) -> PreTrainedConfig:
    """A wrapper that transformers does not have may still hold a language model that it has."""
    listed = fields.get("architectures")
    classes = listed if isinstance(listed, list) else []
    for family in (fields.get("model_type"), *map(_family_of, classes)):
        if family in transformers.CONFIG_MAPPING:
            known = PreTrainedConfig._decode_special_floats({**fields, "model_type": family})
            known.pop("quantization_config", None)
            return transformers.CONFIG_MAPPING[family].from_dict(_as_spelt(known))
    if (inner := language_section(fields)) is not None:
        return _config(inner)
    raise UsageError(
        f"transformers {transformers.__version__} has no model_type {fields.get('model_type')!r},"
        " and a model's own code is never run. Upgrade transformers, or describe the model by hand"
    )


def _family_of(architecture: object) -> str | None:
    if architecture not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return None
    return getattr(transformers, str(architecture)).config_class.model_type


def _as_spelt(fields: Config) -> dict[str, object]:
    """Keys come in lower case, and a few classes spell theirs otherwise, as in `H_cycles`."""
    family = fields.get("model_type")
    known = isinstance(family, str) and family in transformers.CONFIG_MAPPING
    names = (
        {name.lower(): name for name in dir(transformers.CONFIG_MAPPING[family])} if known else {}
    )
    return {
        names.get(key, key): _as_spelt(value) if isinstance(value, dict) else value
        for key, value in fields.items()
    }


def _language_model(config: PreTrainedConfig) -> PreTrainedModel:
    """The decoder without its head, on the meta device."""
    text = config.get_text_config(decoder=True)
    config = text if type(text) is not type(config) else config
    if type(config) in transformers.MODEL_MAPPING:
        kind = transformers.MODEL_MAPPING[type(config)]
        kind = kind[0] if isinstance(kind, tuple) else kind
    else:  # the part of a multimodal model
        module = importlib.import_module(
            type(config).__module__.replace(".configuration_", ".modeling_")
        )
        kinds = [
            each
            for name, each in vars(module).items()
            if getattr(each, "config_class", None) is type(config) and "PreTrained" not in name
        ]
        kind = kinds[0]
    with torch.device("meta"):
        model = kind._from_config(
            config, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        )
    decoder = model.get_decoder() if hasattr(model, "decoder") else model
    weightless.fill(decoder, model._init_weights)
    return decoder.eval()


def _observed(decoder: PreTrainedModel, config: PreTrainedConfig, name: str) -> Model:
    text, observer = decoder.config, Observer(decoder)
    width = getattr(text, "hidden_size", None)
    if config.is_encoder_decoder:
        observer.run(encoder_hidden_states=torch.ones(1, ENCODER_TOKENS, width or 0))
    else:
        observer.run()
    if not observer.attention and not observer.recurrences:
        raise UsageError("no attention and no recurrence was seen in it")
    layers = grouped(observer.attention)
    if table := next((x for x in decoder.modules() if getattr(x, "mrope_section", None)), None):
        layers = tuple(replace(x, rope=x.rope and probes.with_axes(x.rope, table)) for x in layers)
    return Model(
        name=name,
        attention=tuple(map(probes.image_masks(config), layers)),
        recurrences=grouped(each.described() for each in observer.recurrences.values()),
        hidden_size=width,
        norms=tuple(dict.fromkeys(observer.norms)),
        max_len=next((n for key in MAX_LEN if (n := getattr(text, key, 0) or 0) > 0), None),
    )


if __name__ == "__main__":
    request, answers = json.load(sys.stdin), sys.stdout
    sys.stdout = sys.stderr
    transformers.logging.set_verbosity_error()
    try:
        json.dump({"model": dataclasses.asdict(describe(**request))}, answers)
    except UsageError as refusal:
        json.dump({"refused": str(refusal)}, answers)
