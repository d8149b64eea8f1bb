"""What this year's models need of kernels, and which declarations can serve that."""

import pytest

from oracle.core import registry
from oracle.core.one_kind import OneKind
from oracle.engine.discovery import kernels_of
from oracle.models.needs import goal, needs
from oracle.models.read import read_model
from oracle.traffic import run
from tests.models import configs
from tests.traffic.helping import idle, obstacles

pytestmark = pytest.mark.usefixtures("transformers")

NEEDS = {
    "QWEN_3_5": [
        "paged_attention: heads (32, 2), head_size 256, value_size 256",
        "cache_write: heads (32, 2), head_size 256, value_size 256",
        "qk_norm: q_heads 32, kv_heads 2, head_size 256",
        "rope: heads (32, 2), head_size 256, rotary_factor 0.25",
        "rope: heads (32, 2), head_size 256, rotary_factor 0.25, sections (11, 11, 10),"
        " section_style interleaved",
        "causal_conv: channels 12288, width 4, silu",
        "delta_rule: k_heads 16, v_heads 64, head_size 128, value_size 128, l2norm, max_beta 1.0",
        "rms_norm: width 4096",
        "rms_norm: width 128, gate, activation silu",
    ],
    "DEEPSEEK_3_2": [
        "mla_attention: heads (128, 1), head_size 576, value_size 512, scale 0.135234, topk 2048",
        "indexer_logits: q_heads 64, kv_heads 1, head_size 128",
        "rope: heads (64, 1), head_size 64, rotary_factor 1.0",
        "top_k: k 2048, dtype float32",
        "cache_write: heads (128, 1), head_size 512, value_size 64, row 576",
        "rope: heads (128, 1), head_size 64, rotary_factor 1.0, interleaved",
        "centred_norm: width 128, bias",
        *(f"rms_norm: width {width}" for width in (7168, 1536, 512)),
    ],
    "GEMMA_4": [
        "paged_attention: heads (16, 8), head_size 256, value_size 256, scale 1.0, window 1024",
        "paged_attention: heads (16, 8), head_size 256, value_size 256, scale 1.0, window 1024,"
        " spans, window_cuts_spans",
        "cache_write: heads (16, 8), head_size 256, value_size 256",
        "qk_norm: q_heads 16, kv_heads 8, head_size 256",
        "rope: heads (16, 8), head_size 256, rotary_factor 1.0",
        "paged_attention: heads (16, 2), head_size 512, value_size 512, scale 1.0",
        "cache_write: heads (16, 2), head_size 512, value_size 512",
        "qk_norm: q_heads 16, kv_heads 2, head_size 512",
        "rope: heads (16, 2), head_size 512, rotary_factor 1.0",
        *(f"rms_norm: width {width}" for width in (2816, 256, 512)),  # the last two are V's
    ],
    "LLAMA_4": [
        "paged_attention: heads (40, 8), head_size 128, value_size 128, chunk_size 8192",
        "cache_write: heads (40, 8), head_size 128, value_size 128",
        "qk_norm: q_heads 40, kv_heads 8, head_size 128",
        "rope: heads (40, 8), head_size 128, rotary_factor 1.0, interleaved",
        "paged_attention: heads (40, 8), head_size 128, value_size 128",
        "rms_norm: width 5120",
    ],
    "GPT_OSS": [
        "paged_attention: heads (64, 8), head_size 64, value_size 64, window 128, sinks",
        "cache_write: heads (64, 8), head_size 64, value_size 64",
        "rope: heads (64, 8), head_size 64, rotary_factor 1.0",
        "paged_attention: heads (64, 8), head_size 64, value_size 64, sinks",
        "rms_norm: width 2880",
    ],
    "MIMO": [
        "paged_attention: heads (64, 4), head_size 192, value_size 128",
        "cache_write: heads (64, 4), head_size 192, value_size 128",
        "rope: heads (64, 4), head_size 192, rotary_factor 0.333333",
        "paged_attention: heads (64, 8), head_size 192, value_size 128, window 129, sinks",
        "cache_write: heads (64, 8), head_size 192, value_size 128",
        "rope: heads (64, 8), head_size 192, rotary_factor 0.333333",
        "rms_norm: width 4096",
    ],
    "NEMOTRON_H": [
        "paged_attention: heads (32, 8), head_size 128, value_size 128",
        "cache_write: heads (32, 8), head_size 128, value_size 128",
        "causal_conv: channels 10240, width 4, bias, silu",
        "ssm: q_heads 128, groups 8, head_size 64, state_size 128, dt_bias, skip",
        "rms_norm: width 4096",
        "rms_norm: width 8192, gate, group_size 1024, activation silu, gate_first",
    ],
    "QWEN_3_VL": [
        "paged_attention: heads (32, 8), head_size 128, value_size 128",
        "cache_write: heads (32, 8), head_size 128, value_size 128",
        "qk_norm: q_heads 32, kv_heads 8, head_size 128",
        "rope: heads (32, 8), head_size 128, rotary_factor 1.0",
        "rope: heads (32, 8), head_size 128, rotary_factor 1.0, sections (24, 20, 20),"
        " section_style interleaved",
        "rms_norm: width 4096",
    ],
}


def in_words(need):
    op, values = next(iter(need.ops.items()))
    words = goal(values).removeprefix("the model's ").replace(" and ", ", ")
    words = words.replace(", section_style blocks", "")
    return f"{op}: {words if values.get('gate') else words.replace(', activation silu', '')}"


@pytest.mark.parametrize("name", NEEDS)
def test_a_model_needs_what_its_config_says(name, saved):
    wanted = [x for x in needs(read_model(saved(getattr(configs, name)))) if not x.optional]
    assert list(dict.fromkeys(map(in_words, wanted))) == NEEDS[name]


@pytest.mark.parametrize("name", NEEDS)
def test_the_triton_target_declares_a_kernel_for_each_need(name, saved):
    ours = pytest.importorskip("oracle.targets.triton", exc_type=ImportError)
    focus, served = run.focus(model=saved(getattr(configs, name))), set()
    for kernel in kernels_of(ours)[0].values():
        if focus.demands.kinds.get(kernel.op):
            plan = focus.planner(registry.bind(kernel), "quick", 0, True, False)
            for index, kind in enumerate(getattr(plan, "kinds", ())):
                cases = [plan.plans[index].case(number) for number in (7, 20)]
                assert not any(map(plan.op.refusal, cases))
                assert all(kind.goal in plan.reached(case) for case in cases)
                served.add((kernel.op, kind.goal))
    for need in (each for each in focus.needs if not each.optional):
        assert served & {(op, goal(values)) for op, values in need.ops.items()}, need


def family(name, layers=4, **fields):
    return {"model_type": name, "num_hidden_layers": layers, **fields}


GATES = "q k v state state_slots l2norm"
BY_HEAD, BY_CHANNEL = f"{GATES} beta log_decay", f"{GATES} beta channel_log_decay"
ROW = "key kv_cache slots"
ROPE = "q k positions cos_sin"
DECODE = "q kv_cache block_table seq_lens scale"
KIMI, OLMO = family("kimi_linear", 5), family("olmo_hybrid")
ERNIE = family("ernie4_5_vl_moe_text", 1)


@pytest.mark.parametrize(
    ("config", "kernel", "reasons"),
    [
        (configs.QWEN_3_5, idle("delta_rule", BY_HEAD, max_beta=2), [None]),
        (configs.QWEN_3_5, idle("delta_rule", BY_HEAD.replace("l2norm", "")), ["l2norm=True"]),
        (configs.QWEN_3_5, idle("delta_rule", BY_HEAD, head_sizes=[64]), ["head_size 128"]),
        (configs.QWEN_3_5, idle("delta_rule", BY_CHANNEL), ["one for each head"]),
        (KIMI, idle("delta_rule", BY_HEAD), ["uses channel_log_decay"]),
        (KIMI, idle("delta_rule", BY_CHANNEL), [None]),
        (KIMI, idle("delta_rule", BY_CHANNEL, min_log_decay=-5), ["min_log_decay=None"]),
        (OLMO, idle("delta_rule", BY_HEAD), ["max_beta=2"]),
        (configs.NEMOTRON_H, idle("causal_conv", "x weight state silu"), ["uses bias"]),
        (configs.NEMOTRON_H, idle("rms_norm", "x weight gate gate_first"), [None, "group_size"]),
        (configs.DEEPSEEK_3_2, idle("cache_write", ROW, layout="ds_656"), [None]),
        (configs.DEEPSEEK_3_2, idle("cache_write", ROW, layout="ds_584"), ["head_size 576"]),
        (configs.GEMMA_4, idle("cache_write", ROW, layout="ds_584"), ["has K and V"] * 2),
        (configs.LLAMA_4, idle("rope", ROPE), ["uses interleaved"]),
        (configs.QWEN_3_VL, idle("rope", f"{ROPE} sections"), [None, "uses section_style"]),
        (configs.QWEN_3_VL, idle("rope", f"{ROPE} axis_map"), [None, None]),
        (ERNIE, idle("rope", f"{ROPE} interleaved sections"), [None, "only as `axis_map`"]),
        (configs.DEEPSEEK_3_2, idle("mla_attention", DECODE), ["uses topk_indices"]),
        (family("deepseek_v3"), idle("mla_attention", f"{DECODE} topk_slots"), ["a selection"]),
    ],
)
def test_a_kernel_serves_a_layer_only_with_its_features(config, kernel, reasons, saved):
    found = obstacles(kernel, saved(config))
    for words, reason in zip(reasons, found, strict=True):
        assert words in reason if words else reason is None


@pytest.mark.parametrize(
    ("config", "gap"),
    [
        (family("mamba", 1), "a scan with a decay for each state (Mamba-1)"),
        (family("mamba2", 1, time_step_limit=[0.001, 0.1]), "a scan with clamped steps"),
        (family("minimax", 2), "recurrent state of this kind"),
        (family("deepseek_v4", 1, compress_ratios=[4]), "an indexer with compressed keys"),
    ],
)
def test_what_no_op_computes_is_a_gap(config, gap, saved):
    assert gap in [each.gap for each in needs(read_model(saved(config))) if each.mixes]


def test_a_config_that_borrows_another_familys_classes_is_read(saved):
    assert read_model(saved(family("internlm3", 1))).attention


def test_narrowing_hides_no_attribute_of_an_op():
    own = {*vars(OneKind), "whole", "layer", "goal", "kinds", "idle", "absent"}
    own = {name for name in own if "__" not in name} - {"axes", "generate", "mismatch", "_abc_impl"}
    for name in registry.ops():
        assert not own & set(dir(registry.unbound(name))), name
