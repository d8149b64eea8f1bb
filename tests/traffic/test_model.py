"""`--model`: what a config says, and the cases that are drawn for it."""

import json

import pytest
import torch
from jaxtyping import Float

import oracle
from oracle.core import registry
from oracle.core.laws import follower
from oracle.declare import declaration
from oracle.models.read import read_model
from oracle.report.layers import layers_text
from oracle.report.text import summary_text
from oracle.tools import zoo
from oracle.traffic import run
from tests.traffic import kernels
from tests.traffic.helping import idle, obstacles

LLAMA = {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 192}
GEMMA = LLAMA | {
    "sliding_window_pattern": 2,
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
    op = registry.bind(declaration(kernel))
    return run.focus(model=saved(folder, config)).planner(op, "quick", 0, False, False)


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        (LLAMA, ["6/2 heads of 32"]),
        (
            GEMMA,
            [
                "6/2 heads of 48, window 700, scale 0.125, softcap 50",
                "6/2 heads of 48, scale 0.125, softcap 50",
            ],
        ),
        (
            LLAMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": None},
            ["6/2 heads of 32"],
        ),
        (LLAMA | {"sliding_window": 4096}, ["6/2 heads of 32, window 4096"]),
        (LLAMA | {"sliding_window": 4096, "use_sliding_window": "False"}, ["6/2 heads of 32"]),
        (LLAMA | {"sliding_window": 4096, "max_position_embeddings": 2048}, ["6/2 heads of 32"]),
        (LLAMA | {"sliding_window": 9, "layer_types": ["full_attention"]}, ["6/2 heads of 32"]),
        ({"n_head": 4, "hidden_size": 64, "alibi": True}, ["4/4 heads of 16, ALiBi"]),
        (LATENT, ["6/1 heads of 112, values of 96"]),
    ],
)
def test_a_config_by_hand_gives_its_kinds_of_layer(config, kinds, tmp_path):
    found = read_model(saved(tmp_path, config)).attention
    assert [str(each).partition(", ")[2] for each in found] == kinds


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_people_save_it(encoding, tmp_path):
    text = json.dumps(GEMMA | {"sliding_window": "700"}, indent=2).upper().replace("\n", "\r\n")
    (tmp_path / "mine.JSON").write_text(text, encoding=encoding)
    assert read_model(tmp_path / "mine.JSON", "m") == read_model(saved(tmp_path, GEMMA), "m")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_attention_heads": None}, "no num_attention_heads"),
        ({"num_key_value_heads": 4}, "do not divide"),
        ({"sliding_window": -1}, "sliding_window must be"),
        ({"attn_logit_softcapping": "high"}, "attn_logit_softcapping must be"),
        ({"torch_dtype": "float61"}, "unknown dtype"),
        ({"head_dim": 10**9}, "the limit is"),
        ({"layer_types": ["chunked_attention"]}, "unknown kind of layer"),
    ],
)
def test_a_bad_config_is_named_with_the_cause(change, words, tmp_path):
    with pytest.raises(oracle.UsageError, match=rf"{tmp_path.name}.*: .*{words}"):
        oracle.check(kernels.attend, model=saved(tmp_path, GEMMA | change))


def test_a_file_that_is_missing_is_not_looked_for_on_the_hub():
    with pytest.raises(oracle.UsageError, match="cannot read"):
        run.focus(model="models/config.json")


def test_every_case_is_one_of_the_model_and_some_outgrow_its_window(tmp_path):
    plan = plan_of(zoo.attention_8_bit, tmp_path, GEMMA)
    cases = [plan.case(index) for index in range(plan.total)]
    assert not any(map(plan.op.refusal, cases))
    cases += [follower(plan.op, case) for case in cases]
    kinds = {(x.heads, x.head_size, x.dtype, x.softcap, x.scale, x.sinks) for x in cases}
    assert kinds == {((6, 2), 48, "float16", 50, 0.125, None)}
    assert {case.window for case in cases} == {None, 700}
    assert sum(case.max_seq_len > (case.window or 2**31) for case in cases) > len(cases) / 12
    assert {"window", "softcap"} <= plan.required.keys()
    assert not {"sinks", "alibi_slopes", "causal"} & {*plan.op.untested(), *plan.required}


@pytest.mark.parametrize(
    ("name", "config", "sizes"),
    [
        ("write_8_bit", GEMMA, {"kv_heads": 2, "head_size": 48, "dtype": "float16"}),
        ("norm_gemma", GEMMA, {"heads": (6, 2), "head_size": 48}),
        ("rms", GEMMA, {"head_size": 192}),
        ("rope_write", GEMMA, {"heads": (6, 2), "head_size": 48}),
        ("merge", GEMMA, {"heads": (6, 2), "head_size": 48}),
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
        (idle("paged_attention", ATTEND, supports=lambda head_size: head_size > 48), "`supports`"),
    ],
)
def test_a_kernel_that_cannot_serve_the_model_is_not_run(kernel, words, tmp_path):
    reasons = obstacles(kernel, saved(tmp_path, GEMMA))
    assert len(reasons) == 2 and all(words in reason for reason in reasons)


def test_a_users_op_gets_the_sizes_that_its_axes_name(tmp_path):
    @oracle.op(head_size=[32, 64])
    def spread(
        x: Float[torch.Tensor, "tokens head_size"], y: Float[torch.Tensor, " hidden_size"]
    ) -> Float[torch.Tensor, "tokens head_size"]:
        return x * y[0]

    cases = list(map(plan_of(idle(spread, "x y"), tmp_path, GEMMA).case, range(30)))
    assert {(x.sizes["hidden_size"], x.dtype) for x in cases} == {(192, "float16")}
    assert {x.sizes["head_size"] for x in cases} == {32, 64}  # it cannot have the model's 48


def test_a_kernel_gets_the_kinds_that_it_can_serve(tmp_path):
    plan = plan_of(idle("paged_attention", ATTEND.replace("window", "")), tmp_path, GEMMA)
    assert {plan.case(index).window for index in range(60)} == {None}
    assert "window" in plan.op.untested()


def test_a_run_says_what_it_covered(tmp_path):
    @oracle.kernel("paged_attention", supports=lambda window: not window)
    def full(q, k_cache, v_cache, block_table, seq_lens, window):
        out = torch.zeros_like(q)
        for s, length in enumerate(seq_lens.tolist()):
            at, page = torch.arange(length), k_cache.shape[1]
            pages = block_table[s, at // page].long()
            k, v = (each[pages, at % page].transpose(0, 1).float() for each in (k_cache, v_cache))
            grouped = q[s].float().unflatten(0, (len(k), -1))
            out[s] = ((grouped @ k.mT / q.shape[2] ** 0.5).softmax(2) @ v).flatten(0, 1)
        return out

    kinds = ["linear_attention", "sliding_attention", "full_attention"]
    model = saved(tmp_path, LLAMA | {"sliding_window": 9, "layer_types": kinds})
    report = oracle.check(full, model=model, effort="quick", jobs=1, out=tmp_path / "out")
    assert [each.verdict for each in report.kernels] == ["pass"]
    window, whole, state = (each for each in report.layers if each.mixes)
    assert window.missed and "`supports` is false" in window.reasons[0]
    assert whole.kernels and not state.missed and not state.kernels
    assert "NOT COVERED: there is no op yet for recurrent state" in layers_text(report)
    assert report.exit_code == 3
    assert summary_text(report).endswith("covered: 1 of 3, so NOT the whole model")


def test_a_check_finds_what_only_the_models_window_shows(tmp_path):
    targets = ["oracle.tools.zoo:mla", "oracle.tools.zoo:window_ignored"]
    flags = {"effort": "quick", "fail_fast": True, "jobs": 1, "out": tmp_path}
    config = GEMMA | {"sliding_window": 70}
    report = oracle.check(targets, model=saved(tmp_path, config), **flags)
    unfit, faulty = report.kernels
    assert unfit.verdict == "not_run" and "does not need mla_attention" in unfit.reason
    case = faulty.findings[0].trial.case
    assert (case["window"], case["seq_lens"], case["heads"]) == (70, [71], [6, 2])
    assert faulty.findings[0].explained and str(tmp_path) in report.scope
