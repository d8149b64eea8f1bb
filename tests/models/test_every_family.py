"""Each causal language model of transformers is read rightly, or refused.

The reader watches a model run. The judge here runs nothing: it builds the model apart, and looks at
its projections, its modules' attributes and its config.
"""

import contextlib
import json
import re

import pytest
import torch

from oracle.declare import UsageError
from oracle.models.read import read_model

DEPTH = 6  # deeper models are cut to this, which keeps each kind of layer of nearly all
K_OR_V = re.compile(r"(k|v|kv)_(proj|lin)\w*|key|value|W[kv]|kv_a_proj_with_mqa")
FUSED = re.compile(r"qkv_proj|query_key_value|c_attn|Wqkv")
OUT = re.compile(r"o_proj|out_proj|dense|c_proj")
CROSS = re.compile(r"encoder_attn|cross_?att")

LOOPED = ("dory", "hrm_text", "inkling2_loop_text")  # they run a module twice, so it cannot judge

pytestmark = pytest.mark.filterwarnings("ignore")


def shallow(fields):
    fields = {k: shallow(v) if k == "text_config" and v else v for k, v in fields.items()}
    depth = fields.get("num_hidden_layers")
    by_index = any(fields.get(key) for key in ("num_kv_shared_layers", "kv_sharing_modes"))
    if not isinstance(depth, int) or depth <= DEPTH or by_index:
        return fields
    cut = {k: v[:DEPTH] for k, v in fields.items() if isinstance(v, list) and len(v) == depth}
    return fields | cut | {"num_hidden_layers": DEPTH}


def built(transformers, family, saved):
    """The default config's folder and its model, unless transformers cannot build that itself."""
    for change in (shallow, dict):
        with contextlib.suppress(Exception), torch.device("meta"):
            folder = saved(
                change(json.loads(transformers.CONFIG_MAPPING[family]().to_json_string()))
            )
            config = transformers.AutoConfig.from_pretrained(folder)
            return folder, transformers.AutoModelForCausalLM.from_config(config)
    return None


def self_attention(model):
    """The modules that project q, K and V, and are of the language model."""
    for path, module in model.named_modules():
        kind = type(module).__name__
        elsewhere = CROSS.search(path) or re.search("vision|visual|image|audio|indexer", path)
        recurrent = re.search("Delta|Lightning|Rwkv", kind)
        if kind.endswith(("Attention", "MLA")) and not elsewhere and not recurrent:
            inner = [type(each).__name__ for each in module.children()]
            if not any(name.endswith("Attention") for name in inner):
                yield module


def lanes(module):
    """The width of K and V together, as its projections give them."""
    parts = {}
    for path, each in module.named_modules():
        weight = getattr(each, "weight", None)
        if weight is not None and weight.dim() == 2 and not re.search("indexer|compressor", path):
            name = path.removesuffix(".linear").rpartition(".")[2]
            parts[name] = weight.shape if hasattr(each, "nf") else weight.shape[::-1]  # in, out
    if fused := next(filter(FUSED.fullmatch, parts), None):
        return parts[fused][1] - parts[next(filter(OUT.fullmatch, parts))][0]
    return sum(parts[name][1] for name in filter(K_OR_V.fullmatch, parts))


def faults(ours, model):
    config = model.config.get_text_config(decoder=True)
    modules = list(self_attention(model))
    layers = [each for each in ours.attention if each.cache != "cross"]
    rows = {"latent": 0, "tied": 0}
    width = sum(
        each.count * each.heads[1] * (each.head_size + rows.get(each.cache, each.value_size))
        for each in layers
        if each.cache != "shared"
    )
    if width != sum(map(lanes, modules)):
        yield f"K and V have {sum(map(lanes, modules))} lanes, not {width}"
    scales = {round(x.scaling, 6) for x in modules if isinstance(getattr(x, "scaling", 0), float)}
    if scales and scales != {round(x.scale or x.head_size**-0.5, 6) for x in layers}:
        yield f"its scales are {scales}"
    sinks = sum(any("sink" in name for name, _ in x.named_parameters()) for x in modules)
    if sinks != sum(each.count for each in layers if each.sinks):
        yield f"{sinks} layers have sinks"
    outgrown = (getattr(config, "sliding_window", 0) or 0) < (ours.max_len or 2**31)
    if outgrown and (kinds := getattr(config, "layer_types", None)):
        local = sum(bool(re.search("sliding|chunked|compressed", kind)) for kind in kinds)
        if local != sum(each.count for each in layers if each.window or each.chunk):
            yield f"{local} layers are local"
    sizes = {getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size")}
    sizes |= {getattr(config, key, None) for key in ("window_size", "sliding_window_size")}
    if not {each.window or each.chunk for each in layers} <= sizes | {None}:
        yield f"its windows are {sizes}"


def test_nine_in_ten_are_right_and_none_is_wrong(transformers, saved):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    right, refused, wrong, unbuilt = [], [], {}, []
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if family in LOOPED:
            continue
        if not (found := built(transformers, family, saved)):
            unbuilt.append(family)
            continue
        try:
            ours = read_model(found[0])
        except UsageError:
            refused.append(family)
            continue
        if mistakes := list(faults(ours, found[1])):
            wrong[family] = mistakes
        else:
            right.append(family)
    print(f"{len(right)} right; refused: {refused}; transformers cannot build: {unbuilt}")
    assert not wrong, json.dumps(wrong)
    assert len(right) >= 0.9 * (len(right) + len(refused) + len(LOOPED)) and len(right) > 5 * len(
        unbuilt
    )
