"""The references of `causal_conv` and `ssm` agree with transformers, and refuse bad input."""

import inspect

import pytest
import torch

from oracle.reference.conv import causal_conv
from oracle.reference.ssm import ssm
from properties.reference.drawing import assert_close, assert_same
from properties.reference.test_mamba_laws import conv_layer, ssm_layer


def rng():
    return torch.Generator().manual_seed(0)


def plain_torch(model, name):
    """transformers' own function, and not a kernel that may stand in for it."""
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    return inspect.unwrap(getattr(module, name))


def assert_close_in_float32(ours, theirs):
    """transformers rounds parts of its recurrence to float32, whatever it is given."""
    torch.testing.assert_close(ours, theirs.double(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model", ["qwen3_next", "nemotron_h"])
@pytest.mark.parametrize(("tokens", "width", "activation"), [(1, 4, "silu"), (9, 3, None)])
def test_the_convolution_is_that_of_transformers(model, tokens, width, activation):
    layer = conv_layer(rng(), tokens, width)
    x, state = layer["x"].T[None], layer["state"][None].clone()
    others = layer["weight"], layer["bias"], activation
    ours = causal_conv(**layer, silu=bool(activation))
    assert_close(ours.out, plain_torch(model, "causal_conv1d_update")(x, state, *others)[0].T)
    assert_same(ours.state, state[0])
    fresh = causal_conv(**layer | {"state": 0 * layer["state"]}, silu=bool(activation))
    assert_close(fresh.out, plain_torch(model, "causal_conv1d_fn")(x, *others)[0].T)


@pytest.mark.parametrize("model", ["mamba2", "nemotron_h"])
def test_a_prefill_is_the_chunked_scan_of_transformers(model):
    layer = ssm_layer(rng(), 75, groups=2, group_size=3) | {"gate": None}
    x, dt, b, c, state = (layer[name][None].float() for name in ("x", "dt", "b", "c", "state"))
    a, skip, dt_bias = (layer[name].float() for name in ("a", "skip", "dt_bias"))
    theirs = plain_torch(model, "mamba2_chunk_scan")(
        x, dt, a, b, c, 16, skip, dt_bias, state, dt_softplus=True, return_final_states=True
    )
    for our_part, part in zip(ssm(**layer), theirs, strict=True):
        assert_close_in_float32(our_part, part[0])


def test_a_gated_decode_is_the_update_of_transformers():
    layer = ssm_layer(rng(), 1, groups=2, group_size=3)
    x, state = layer["x"], layer["state"][None].clone()
    out = plain_torch("nemotron_h", "mamba2_selective_state_update")(
        *(state, x, layer["dt"][..., None], layer["a"][:, None, None], layer["b"], layer["c"]),
        *(layer["skip"][:, None], layer["dt_bias"][:, None], True, layer["gate"]),
    )
    ours = ssm(**layer)
    assert_close_in_float32(ours.out, out)
    assert_close_in_float32(ours.state, state[0])


CONV, SSM = conv_layer(rng(), 5, 4), ssm_layer(rng(), 5)


@pytest.mark.parametrize(
    ("function", "arguments", "words"),
    [
        (causal_conv, CONV | {"weight": CONV["weight"].T}, "weight must have the shape"),
        (causal_conv, CONV | {"weight": CONV["weight"][:, :1]}, "width must be at least 2"),
        (causal_conv, CONV | {"state": CONV["weight"]}, r"state must have the shape \[3, 3\]"),
        (ssm, SSM | {"b": torch.zeros(5, 3, 5)}, "groups that divide the 4 heads; got 3"),
        (ssm, SSM | {"state": SSM["state"].mT}, r"state must have the shape \[4, 3, 5\]"),
        (ssm, SSM | {"a": -SSM["a"]}, "a must be at most 0"),
    ],
)
def test_bad_input_is_refused_by_name(function, arguments, words):
    with pytest.raises(ValueError, match=words):
        function(**arguments)
