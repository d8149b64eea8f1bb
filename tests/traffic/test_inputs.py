"""A model's own activations: recorded as the model used them, and fair to right kernels."""

import json
import os

import pytest
import torch

import oracle
from oracle.cli.capture import capture as capture_command
from oracle.core import registry
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.models.hub import config_of, library
from oracle.models.read import read_model
from oracle.tools import zoo
from oracle.tools.audit.grids import has_grid
from oracle.traffic import huggingface, run, worker
from tests.traffic import kernels
from tests.traffic.helping import bench_of, reopened

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    **{"initializer_range": 0.3, "pad_token_id": 0},
}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ATTENTION = ("paged_attention", "write_attention", "partitioned_decode")
# Those without a grid have a mask, a narrow V or a cache that the model does not have.
HONEST = [
    name
    for name, x in zoo.ENTRIES.items()
    if not x.kind and x.plain.op in ATTENTION and not x.needs_gpu
    if has_grid(declaration(x.declared()))
]


@pytest.fixture(scope="module")
def transformers():
    try:
        return library("transformers")
    except oracle.UsageError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def smol(transformers, tmp_path_factory):
    """Layers whose activations have outliers and sinks. CI must have the model."""
    folder = tmp_path_factory.mktemp("smol")
    try:
        config = config_of(SMOL)
    except oracle.UsageError as error:
        if os.environ.get("ORACLE_NEEDS_TOOLS"):
            raise
        pytest.skip(str(error))
    assert read_model(config).attention[0].heads == (9, 3)
    capture_command(SMOL, folder, tokens=40, steps=1, layers="0,12,28-29")
    return folder


def tiny(transformers, family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **TINY | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, weight in model.named_parameters():
        if "_norm" in name:
            torch.nn.init.normal_(weight)
    return model.eval()


def plan_of(kernel, folder):
    op = registry.bind(declaration(kernel))
    return worker.plan_for(op, "quick", 0, True, **run.focus(inputs=folder).planner.keywords)


def judged(plan, count):
    """The benches of the plan's first cases. A failure raises `Violation`."""
    for index in range(count):
        case, bench = plan.case(index), bench_of(plan.op)
        assert not plan.op.refusal(case)
        plan.laws[plan.law(index)].check(bench, case)
        yield bench


@pytest.mark.parametrize(
    ("family", "changes", "norms"),
    [
        ("qwen3", {}, True),
        ("gemma3_text", WINDOWED | {"query_pre_attn_scalar": 9}, True),
        ("gemma2", WINDOWED | {"attn_logit_softcapping": 2.0}, False),
        ("gpt_oss", WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 1}, False),
    ],
)
def test_the_reference_on_a_capture_is_what_the_model_computed(
    family, changes, norms, transformers, tmp_path
):
    model, outs, normed = tiny(transformers, family, **changes), [], []
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x: outs.append(x[0]))
        if norms:
            layer.self_attn.k_norm.register_forward_hook(lambda *x: normed.append(x[2]))
    capture = oracle.capture(tmp_path)
    huggingface.record(model, torch.arange(1, 12), capture, steps=2)
    ops = [json.loads(path.read_text())["op"] for path in capture.paths]
    assert ops == ["qk_norm", "paged_attention"][not norms :] * 6 and not capture.skipped
    assert model.config._attn_implementation == "eager"
    for path, out in zip(capture.paths[norms :: 1 + norms], outs, strict=True):
        op, case = reopened(path, zoo.attention_float32_hnd)
        assert op.judge(op.build(case), {"out": out.reshape(-1, 4, 16)}).width < 0.01
    for path, k in zip(capture.paths[::2], normed[:6], strict=False):
        op, case = reopened(path, zoo.norm_serial_sum)
        inputs = op.build(case)
        k = k.transpose(1, 2) if "gemma" in family else k
        own = kernels.support.norm(inputs.tensors["k"], inputs.tensors["k_weight"], case.eps)
        torch.testing.assert_close(own, k.reshape(own.shape))


def test_offline_mode_is_named_when_it_keeps_a_config_away(transformers, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(oracle.UsageError, match="offline"):
        config_of(SMOL)


def test_norms_are_checked_on_a_model_from_a_folder(transformers, tmp_path):
    tiny(transformers, "qwen3").save_pretrained(tmp_path / "model")
    capture_command(str(tmp_path / "model"), tmp_path / "calls", tokens=9, dtype="BF16")
    for name in ("norm_cast_first", "norm_gemma"):
        assert all(
            x.score.informative for x in judged(plan_of(getattr(zoo, name), tmp_path / "calls"), 20)
        )
    with pytest.raises(oracle.UsageError, match="no layer 2"):
        capture_command(str(tmp_path / "model"), tmp_path / "calls", layers="0-2")


@pytest.mark.parametrize("name", HONEST)
def test_no_honest_kernel_is_accused_on_real_activations(name, smol):
    assert all(bench.score.informative for bench in judged(plan_of(getattr(zoo, name), smol), 12))


@pytest.mark.parametrize(
    "name", ["causal_sees_next_key", "heads_by_modulo", "tail_times_zero", "v_takes_k_scale"]
)
def test_a_planted_fault_shows_on_real_activations(name, smol):
    with pytest.raises(Violation):
        list(judged(plan_of(getattr(zoo, name), smol), 30))


def test_a_check_on_inputs_shrinks_and_leaves_other_ops_out(smol, tmp_path):
    flags = {"effort": "quick", "jobs": 1, "shard": "1/4", "out": tmp_path}
    report = oracle.check(kernels.__file__, inputs=smol, **flags)
    verdicts = {"attend": "pass", "loses_a_key": "fail", "elsewhere": "pass"}
    assert {each.name: each.verdict for each in report.kernels} == verdicts
    finding = report.kernels[1].findings[0]
    assert "1 head of 64" in finding.smallest and "(layer " in finding.smallest
    assert (tmp_path / "cases" / finding.trial.case["tensors"]).stat().st_size < 10_000
    assert str(smol) in report.scope
