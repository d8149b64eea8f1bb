"""`--model`: what a config says, and the cases that are drawn for it."""

import json

import pytest

import oracle
from oracle.core import registry
from oracle.core.laws import follower
from oracle.declare import declaration
from oracle.tools import zoo
from oracle.traffic import narrowing, run
from oracle.traffic.model_config import read_attention
from tests.traffic import kernels
from tests.traffic.helping import idle

LLAMA = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 192}
GEMMA = LLAMA | {
    "model_type": "gemma2",
    "head_dim": 48,
    "query_pre_attn_scalar": 64,
    "sliding_window": 700,
    "attn_logit_softcapping": 50.0,
    "torch_dtype": "float16",
}
LATENT = LLAMA | {"kv_lora_rank": 96, "qk_rope_head_dim": 16}
ATTEND = "q k_cache v_cache block_table seq_lens query_start scale window softcap"


def saved(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def plan_of(kernel, folder, config):
    arguments = json.loads(json.dumps(run.focus(model=saved(folder, config)).arguments))
    return narrowing.plan_for(registry.bind(declaration(kernel)), "quick", 0, False, **arguments)


@pytest.mark.parametrize(
    ("config", "facts"),
    [
        (LLAMA, {"heads": (6, 2), "head_size": 32, "dtype": None, "windows": (None,)}),
        (GEMMA, {"head_size": 48, "windows": (700, None), "softcap": 50, "scale": 1 / 8}),
        (
            GEMMA | {"attn_logit_softcapping": None, "head_dim": 64},
            {"softcap": None, "scale": None},
        ),
        (LLAMA | {"sliding_window": 4096}, {"windows": (4096,)}),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": "False"}, {"windows": (None,)}),
        (LLAMA | {"sliding_window": 4096, "max_position_embeddings": 2048}, {"windows": (None,)}),
        (LLAMA | {"sliding_window": 9, "layer_types": ["full_attention"]}, {"windows": (None,)}),
        (
            LLAMA | {"model_type": "gpt_oss", "sliding_window": 9},
            {"sinks": True, "windows": (9, None)},
        ),
        ({"n_head": 4, "hidden_size": 64, "model_type": "bloom"}, {"alibi": True, "heads": (4, 4)}),
        (LATENT, {"heads": (6, 1), "head_size": 112, "value_size": 96}),
        (
            {
                "dtype": "bfloat16",
                "text_config": {"model_type": "gemma3_text", "sliding_window": 9},
            },
            {"heads": (8, 4), "head_size": 256, "dtype": "bfloat16", "windows": (9, None)},
        ),
    ],
)
def test_a_config_gives_the_attention_of_its_model(config, facts, tmp_path):
    assert facts.items() <= vars(read_attention(saved(tmp_path, config))).items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_save_it(encoding, tmp_path):
    text = json.dumps(GEMMA | {"sliding_window": "700"}, indent=2).upper().replace("\n", "\r\n")
    (tmp_path / "mine.JSON").write_text(text, encoding=encoding)
    assert read_attention(tmp_path / "mine.JSON") == read_attention(saved(tmp_path, GEMMA))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_attention_heads": None, "model_type": "vit"}, "no num_attention_heads"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"sliding_window": -1}, "sliding_window must be"),
        ({"attn_logit_softcapping": "high"}, "attn_logit_softcapping must be"),
        ({"torch_dtype": "float61"}, "unknown dtype"),
        ({"head_dim": 10**9}, "the limits are"),
    ],
)
def test_a_bad_config_is_named_with_the_cause(change, words, tmp_path):
    with pytest.raises(oracle.UsageError, match=rf"config\.json: .*{words}"):
        oracle.check(kernels.attend, model=saved(tmp_path, GEMMA | change))


def test_a_file_that_is_missing_is_not_looked_for_on_the_hub():
    with pytest.raises(oracle.UsageError, match="cannot read"):
        run.focus(model="models/config.json")


def test_every_case_is_one_of_the_model_and_some_outgrow_its_window(tmp_path):
    plan = plan_of(zoo.attention_8_bit, tmp_path, GEMMA)
    cases = [plan.case(index) for index in range(plan.total)]
    assert not any(map(plan.op.refusal, cases))
    cases += [follower(plan.op, case) for case in cases]
    kinds = {(x.heads, x.head_size, x.dtype, x.softcap, x.sinks, x.alibi_slopes) for x in cases}
    assert kinds == {((6, 2), 48, "float16", 50, None, None)}
    assert {case.window for case in cases} == {None, 700}
    assert sum(case.max_seq_len > (case.window or 2**31) for case in cases) > len(cases) / 12
    assert {"window", "softcap"} <= plan.required.keys() and "sinks" in plan.op.untested()


@pytest.mark.parametrize(
    ("name", "config", "sizes"),
    [
        ("write_8_bit", GEMMA, {"kv_heads": 2, "head_size": 48, "dtype": "float16"}),
        ("norm_gemma", GEMMA, {"heads": (6, 2), "head_size": 48}),
        ("rms", GEMMA, {"width": 192}),
        ("rope_write", GEMMA, {"heads": (6, 2), "head_size": 48}),
        ("merge", GEMMA, {"q_heads": 6}),
        ("copy", GEMMA, {"head_size": 48}),
        ("mla", LATENT, {"heads": (6, 1), "head_size": 112, "v_lanes": 96}),
        ("page_size", GEMMA, {}),
    ],
)
def test_the_other_ops_get_the_sizes_that_concern_them(name, config, sizes, tmp_path):
    plan = plan_of(getattr(zoo, name), tmp_path, config)
    for case in map(plan.case, range(30)):
        assert not plan.op.refusal(case)
        assert {name: getattr(case, name) for name in sizes} == sizes


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (idle("paged_attention", ATTEND, head_sizes=[64]), "head_size 48"),
        (idle("paged_attention", ATTEND, heads=[(6, 1)]), "heads (6, 2)"),
        (idle("paged_attention", ATTEND, dtypes=["bfloat16"]), "dtype float16"),
        (idle("paged_attention", ATTEND, cache_dtypes=["bfloat16"]), "cannot hold"),
        (idle("paged_attention", ATTEND.replace("softcap", "")), "uses softcap"),
        (idle("paged_attention", ATTEND.replace("scale", "")), "uses scale"),
        (zoo.mla, "no latent attention"),
    ],
)
def test_a_kernel_that_cannot_serve_the_model_takes_no_case(kernel, words, tmp_path):
    plan = plan_of(kernel, tmp_path, GEMMA)
    (reason,) = {plan.op.refusal(plan.case(index)) for index in range(20)}
    assert "it cannot serve" in reason and words in reason


def test_a_check_finds_what_only_the_models_window_shows(tmp_path):
    targets = ["oracle.tools.zoo:mla", "oracle.tools.zoo:window_ignored"]
    flags = {"effort": "quick", "fail_fast": True, "jobs": 1, "out": tmp_path}
    config = GEMMA | {"sliding_window": 70}
    report = oracle.check(targets, model=saved(tmp_path, config), **flags)
    unfit, faulty = report.kernels
    assert (unfit.verdict, unfit.reason) == ("not_run", "the model has no latent attention")
    case = faulty.findings[0].trial.case
    assert (case["window"], case["seq_lens"], case["heads"]) == (70, [71], [6, 2])
    assert faulty.findings[0].explained and str(tmp_path) in report.scope
