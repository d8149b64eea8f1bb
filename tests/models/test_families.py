"""Configs as the hub has them, against what is known of their models."""

import pytest
import torch

from oracle.cli.pages import pages
from oracle.core import registry
from oracle.declare import UsageError, declaration
from oracle.models import read
from oracle.models.cache import Flags, cache_sizes
from oracle.models.read import read_model
from oracle.tools import zoo
from oracle.tools.pages.plan import plan_pages
from oracle.traffic import run
from tests.models.configs import GEMMA_4, MIMO
from tests.traffic.helping import idle, obstacles

DEEPSEEK_4 = {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
NANO = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
PLAIN = "q k_cache v_cache block_table seq_lens"

pytestmark = pytest.mark.usefixtures("transformers")


def shallow(family, layers=2, **fields):
    return {"model_type": family, "num_hidden_layers": layers, **fields}


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        (GEMMA_4, ["5 16/8 heads of 256, window 1024, scale 1", "1 16/2 heads of 512, scale 1"]),
        (
            MIMO,
            [
                "2 64/4 heads of 192, values of 128",
                "4 64/8 heads of 192, values of 128, window 129, sinks",
            ],
        ),
        (
            DEEPSEEK_4,
            [
                "1 64/1 heads of 512, window 128, sinks, K is also V",
                "1 64/1 heads of 512, window 128, keys compressed 4 to 1, top 512, sinks, K is also V",  # noqa: E501
                "1 64/1 heads of 512, window 128, keys compressed 128 to 1, sinks, K is also V",
            ],
        ),
        (shallow("deepseek_v32"), ["2 128/1 heads of 576, values of 512, top 2048, scale 0.07217"]),
        (
            shallow("a_copy", architectures=["DeepseekV3ForCausalLM"], auto_map={"a": "b.C"}),
            ["2 128/1 heads of 576, values of 512, scale 0.07217"],
        ),
        (shallow("llama4_text", 4), ["3 40/8 heads of 128, chunks of 8192", "1 40/8 heads of 128"]),
        (
            shallow("gpt_oss"),
            ["1 64/8 heads of 64, window 128, sinks", "1 64/8 heads of 64, sinks"],
        ),
        ({"model_type": "a_wrapper", "llm_config": shallow("mixtral")}, ["2 32/8 heads of 128"]),
        ({"model_type": "bloom", "n_head": 4, "n_embed": 64}, ["2 4/4 heads of 16, ALiBi"]),
        (shallow("falcon", alibi=True, bias=True), ["2 71/1 heads of 64, ALiBi"]),
        (shallow("hrm_text", H_cycles=1, L_cycles=2), ["6 12/12 heads of 128"]),
        ({"MODEL_TYPE": "OPT", "num_hidden_layers": "2"}, ["2 12/12 heads of 64"]),
    ],
)
def test_each_kind_of_layer_has_its_own_sizes_and_mask(config, kinds, saved):
    found = read_model(saved(config)).attention
    assert [f"{each.count} {str(each).partition(', ')[2]}" for each in found] == kinds


@pytest.mark.parametrize(
    ("family", "changes", "token_bytes"),
    [
        ("longcat_flash", {}, 64_512),
        ("mimo_v2_flash", {}, 222_720),
        ("gemma4_text", {}, 143_360),
        ("gemma3n_text", {}, 20 * 2 * 2 * 256 * 2),
        ("nemotron_h", {"hybrid_override_pattern": NANO, "num_key_value_heads": 2}, 6_144),
        ("bamba", {"attn_layer_indices": [9, 18, 27]}, 12_288),
        ("jamba", {}, 4 * 2 * 8 * 128 * 2),
        ("recurrent_gemma", {"num_key_value_heads": 1}, 8_192),
        ("whisper", {}, 4 * 2 * 384 * 2),
    ],
)
def test_pages_counts_the_layers_that_cache(family, changes, token_bytes, saved):
    model = read_model(saved({"model_type": family, **changes}))
    plan = plan_pages(cache_sizes(model, Flags(max_len=4096, dtype="bf16")))
    assert plan.token_bytes == token_bytes
    assert (family == "recurrent_gemma") == any("recurrent state" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("config", "flags", "token_bytes"),
    [
        (shallow("deepseek_v32"), {}, 2 * (1152 + 132)),
        (shallow("deepseek_v32"), {"dtype": "ds_656", "layers": 61}, 61 * (656 + 132)),
        (DEEPSEEK_4, {}, 3 * 1024 + 1024 // 4 + 132 // 4 + 1024 // 128),
    ],
)
def test_pages_counts_the_indexer_and_compressed_keys(config, flags, token_bytes, saved):
    plan = plan_pages(cache_sizes(read_model(saved(config)), Flags(**flags)))
    assert plan.token_bytes == token_bytes


def test_a_sequence_has_its_state_and_the_pages_leave_room_for_it(saved):
    sizes = cache_sizes(read_model(saved(shallow("qwen3_5_text", 4))), Flags(max_len=1024))
    state, page = 3 * (32 * 128 * 128 * 4 + 8192 * 3 * 2), 16 * 4 * 2 * 256 * 2
    plan = plan_pages(sizes, memory_bytes=5 * (state + 64 * page) + page)
    assert (plan.state_bytes, plan.seq_bytes) == (state, state + 64 * page)
    assert (plan.budget.seqs, plan.budget.pages) == (5, 5 * 64 + 1)
    shard = plan_pages(sizes, tensor_parallel=4, state_dtype="bf16")
    assert shard.state_bytes == 3 * (8 * 128 * 128 * 2 + 2048 * 3 * 2)


def test_a_model_without_attention_has_only_its_state(saved, capsys):
    pages(str(saved(shallow("mamba2"))), memory="1GiB")
    assert capsys.readouterr().out.splitlines() == [
        "State             2 layers (Mamba2Mixer), each 4 MiB recurrent and 60 KiB of convolution"
        " for a sequence",
        "A sequence        8.1172 MiB, at any length",
        "In 1 GiB          126 sequences",
    ]


def test_pages_refuses_what_it_cannot_count(saved):
    with pytest.raises(UsageError, match="keeps no KV cache"):
        cache_sizes(read_model(saved(shallow("rwkv"))), Flags(max_len=9))
    with pytest.raises(UsageError, match="--layers does not say which"):
        cache_sizes(read_model(saved(GEMMA_4)), Flags(layers=3))


@pytest.mark.parametrize("family", ["qwen3_next", "gemma3_text", "deepseek_v3", "mimo_v2_flash"])
def test_a_small_model_with_weights_caches_what_was_read(family, transformers, saved):
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size")
    fields = shallow(family, 4, first_k_dense_replace=4, vocab_size=16, pad_token_id=0)
    experts = dict.fromkeys(("num_experts", "n_routed_experts"), 16)
    folder = saved(fields | dict.fromkeys(widths, 64) | experts)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
    output = model(torch.ones(1, 3, dtype=torch.long), use_cache=True)
    (cache,) = (each for each in output.values() if isinstance(each, transformers.Cache))
    held = [each for each in cache.layers if getattr(each, "keys", None) is not None]
    elements = sum(each.keys.numel() + each.values.numel() for each in held)
    plan = plan_pages(cache_sizes(read_model(folder), Flags(dtype="fp8")))
    assert 3 * plan.token_bytes == elements
    states = [x for each in cache.layers for x in getattr(each, "recurrent_states", {}).values()]
    assert sum(x.layers * x.recurrent_bytes for x in plan.states) == sum(x.nbytes for x in states)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (shallow("next_years_model"), "has no model_type 'next_years_model'"),
        (shallow("llama", attn_logit_softcapping=50), "softcapping = 50, which .* does not read"),
        (shallow("llama", attention_sinks=True), "attention_sinks = True"),
        (MIMO | {"swa_num_key_value_heads": 16}, "swa_num_key_value_heads = 16"),
        (shallow("qwen3", layer_types=["full_attention", "new"]), "cannot run it"),
        (shallow("vit"), "cannot run it"),
        (shallow("llama", 10**6), "the limit is 1,024"),
    ],
)
def test_what_is_not_understood_is_refused(config, words, saved):
    with pytest.raises(UsageError, match=words):
        read_model(saved(config))


def test_the_process_that_asks_gets_the_same_model_and_runs_no_code_of_its(saved, monkeypatch):
    folder = saved(GEMMA_4 | {"auto_map": {"AutoConfig": "own.Config"}})
    (folder / "own.py").write_text("raise SystemExit('this must not run')")
    here = read_model(folder)
    monkeypatch.undo()
    monkeypatch.chdir(folder)
    assert read_model(folder) == here
    monkeypatch.setattr(read.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"kernel-oracle\[models\]"):
        read_model(folder)


def cases_of(kernel, folder):
    plan = run.focus(model=folder).planner(
        registry.bind(declaration(kernel)), "quick", 0, False, False
    )
    cases = [plan.case(index) for index in range(plan.total)]
    assert not any(map(plan.op.refusal, cases))
    return cases


def test_no_case_mixes_two_kinds_of_layer(saved):
    wide = idle("paged_attention", f"{PLAIN} scale", head_sizes=[512])
    local, full = ((16, 8), 256, 1024, 1), ((16, 2), 512, None, 1)
    for kernel, kinds in (zoo.attention_8_bit, {local, full}), (wide, {full}):
        cases = cases_of(kernel, saved(GEMMA_4))
        assert {(x.heads, x.head_size, x.window, x.scale) for x in cases} == kinds


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (shallow("qwen3_5_text", 4), {((16, 4), 256, 64)}),
        (shallow("deepseek_v3"), {((128, 1), 64, 64)}),
        (MIMO, {((64, 4), 192, 64), ((64, 8), 192, 64)}),
    ],
)
def test_rope_gets_the_models_rotary_size(config, sizes, saved):
    cases = cases_of(idle("rope", "q k positions cos_sin interleaved"), saved(config))
    assert {(x.heads, x.head_size, x.rotary_size) for x in cases} == sizes


def test_norms_get_each_width_of_the_model(saved):
    assert {x.sizes["width"] for x in cases_of(zoo.rms, saved(shallow("deepseek_v3")))} == {
        7168,
        1536,
        512,
    }


def test_deepseek_v4_needs_a_window_and_sinks(saved):
    reasons = obstacles(idle("paged_attention", PLAIN), saved(DEEPSEEK_4))
    assert reasons == ["the model uses window and sinks, which it does not name"]
