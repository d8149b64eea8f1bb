"""The gated norms and RoPE on three axes agree with the models' own code in transformers."""

import importlib

import pytest
import torch

import oracle
from oracle import reference

transformers = pytest.importorskip("transformers")


def modeling(model):
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("model", "layer", "sizes", "features"),
    [
        ("qwen3_next", "Qwen3NextRMSNormGated", [96], {}),
        ("mamba2", "Mamba2RMSNormGated", [96, 96], {"gate_first": True}),
        ("mamba2", "Mamba2RMSNormGated", [96, 32], {"gate_first": True, "group_size": 32}),
    ],
)
def test_a_gated_norm(model, layer, sizes, features):
    norm = getattr(modeling(model), layer)(*sizes, eps=1e-2).requires_grad_(False)
    x, gate, weight = normal(5, 96), 8 * normal(5, 96, seed=1), normal(96, seed=2)
    norm.weight.copy_(weight)
    expected = reference.rms_norm(x, weight, eps=1e-2, gate=gate, **features)
    torch.testing.assert_close(norm(x, gate), expected.float())
    x, gate, weight = (each.bfloat16() for each in (x, gate, weight))
    rounded = norm.bfloat16()(x, gate)
    given = {"x": x, "weight": weight, "gate": gate, "eps": 1e-2}
    assert oracle.verify("rms_norm", rounded, **given, **features).share <= 1


@pytest.mark.parametrize(
    ("model", "prefix", "embedding", "sections", "style"),
    [
        ("qwen2_vl", "Qwen2VL", "RotaryEmbedding", (16, 24, 24), "blocks"),
        ("qwen3_vl", "Qwen3VL", "TextRotaryEmbedding", (24, 20, 20), "interleaved"),
    ],
)
def test_a_rotation_on_three_axes(model, prefix, embedding, sections, style):
    code = modeling(model)
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": list(sections)}
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128}
    config = getattr(transformers, f"{prefix}TextConfig")(**sizes, rope_parameters=rope)
    x, positions = normal(7, 2, 128), torch.arange(21).view(3, 7) * 5 % 17
    cos, sin = getattr(code, prefix + embedding)(config)(x, positions[:, None])
    theirs, _ = code.apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)
    table = reference.rope_table(17, 128, base=10.0)
    ours = reference.rope(x, positions, table, sections=sections, section_style=style)
    torch.testing.assert_close(theirs[0], ours.float())


def test_the_norm_comes_before_the_rotation_as_in_qwen3_vl():
    code, x, weight = modeling("qwen3_vl"), normal(7, 2, 32), normal(32, seed=1)
    norm = code.Qwen3VLTextRMSNorm(32, eps=1e-2).requires_grad_(False)
    norm.weight.copy_(weight)
    table, positions = reference.rope_table(7, 32), torch.arange(7)
    cos, sin = (half.repeat(1, 2) for half in table.chunk(2, 1))
    theirs, _ = code.apply_rotary_pos_emb(norm(x), x, cos, sin)
    ours, _ = reference.norm_rope(x, x, weight, weight, positions, table, eps=1e-2)
    torch.testing.assert_close(theirs, ours.float())
