"""The causal convolution and Mamba-2's recurrence, on one sequence."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from oracle.reference.conv import causal_conv
from oracle.reference.ssm import ssm
from properties.reference.drawing import assert_close, assert_same, normal, rngs

lengths = st.integers(0, 70)
widths = st.integers(2, 7)
sizes = st.integers(1, 3)
ROWS = ("x", "dt", "b", "c", "gate")


def conv_layer(rng, tokens, width, channels=3):
    shapes = {"x": (tokens, channels), "weight": (channels, width), "bias": (channels,)}
    shapes["state"] = (channels, width - 1)
    return {name: normal(rng, *shape) for name, shape in shapes.items()}


def ssm_layer(rng, tokens, groups=2, group_size=2, head=3, cells=5):
    heads = groups * group_size
    shapes = dict.fromkeys(("x", "gate"), (tokens, heads, head))
    shapes |= dict.fromkeys(("b", "c"), (tokens, groups, cells))
    shapes |= dict.fromkeys(("a", "dt_bias", "skip"), (heads,))
    shapes |= {"dt": (tokens, heads), "state": (heads, head, cells)}
    layer = {name: normal(rng, *shape) for name, shape in shapes.items()}
    return layer | {"a": -layer["a"].square()}


def cut(layer, rows):
    return {name: x[rows] if name in ROWS else x for name, x in layer.items()}


@given(rngs, lengths, lengths, widths, st.booleans())
def test_a_convolution_cut_anywhere_is_the_whole(rng, tokens, at, width, silu):
    layer = conv_layer(rng, tokens, width) | {"silu": silu}
    first = causal_conv(**cut(layer, slice(at)))
    second = causal_conv(**cut(layer, slice(at, None)) | {"state": first.state})
    whole = causal_conv(**layer)
    assert_close(torch.cat([first.out, second.out]), whole.out)
    assert_same(second.state, whole.state)


@given(rngs, widths)
def test_an_impulse_plays_the_weights_from_the_last_to_the_first(rng, width):
    weight = normal(rng, 1, width)
    out, _ = causal_conv(torch.eye(width, 1), weight, torch.zeros(1, width - 1))
    assert_close(out.T, weight.flip(1))


@given(rngs, lengths, lengths)
def test_a_recurrence_cut_anywhere_is_the_whole(rng, tokens, at):
    layer = ssm_layer(rng, tokens)
    first = ssm(**cut(layer, slice(at)))
    second = ssm(**cut(layer, slice(at, None)) | {"state": first.state})
    assert_close((torch.cat([first.out, second.out]), second.state), tuple(ssm(**layer)))


@given(rngs, lengths, sizes, sizes)
def test_the_blocks_are_the_formula_a_token_at_a_time(rng, tokens, groups, group_size):
    layer = ssm_layer(rng, tokens, groups, group_size)
    out, state = ssm(**layer)
    head = groups * group_size // 2
    a, dt_bias, skip, s = (layer[name][head] for name in ("a", "dt_bias", "skip", "state"))
    for t in range(tokens):
        x, dt, gate = (layer[name][t, head] for name in ("x", "dt", "gate"))
        b, c = (layer[name][t, head // group_size] for name in "bc")
        d = (dt + dt_bias).exp().log1p()
        s = (a * d).exp() * s + d * x.outer(b)
        assert_close(out[t, head], (s @ c + skip * x) * gate * gate.sigmoid())
    assert_close(state[head], s)


@given(rngs, lengths)
def test_a_recurrence_is_linear_in_x_and_the_state(rng, tokens):
    layer, other = ssm_layer(rng, tokens), ssm_layer(rng, tokens)
    second = layer | {name: other[name] for name in ("x", "state")}
    both = layer | {name: layer[name] - 2 * other[name] for name in ("x", "state")}
    expected = [one - 2 * two for one, two in zip(ssm(**layer), ssm(**second), strict=True)]
    assert_close(list(ssm(**both)), expected)


@given(rngs, lengths)
def test_steps_of_0_keep_the_state(rng, tokens):
    layer = ssm_layer(rng, tokens)
    assert_close(ssm(**layer | {"dt": layer["dt"] - 256}).state, layer["state"])
