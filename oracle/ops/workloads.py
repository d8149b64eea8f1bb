"""What models ask of the defined ops in this folder, beyond what their signatures say. No torch."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from oracle.core.workloads import Part, Size, Values, Workload, by_token, head_sizes

if TYPE_CHECKING:
    from oracle.models.model import Attention
    from oracle.models.steps import LayerNorm, Norm

_SMALL_ROWS = {"exponents": [-11, 3]}  # some rows are so small that eps matters


def _merged(layer: Attention) -> Values:
    return head_sizes(layer) | {"head_size": layer.value_size}


def _norm(norm: Norm) -> Values:
    """A residual is the engine's choice, so it is drawn as ever."""
    values: Values = {"gate": bool(norm.activation), "group_size": norm.group_size}
    values |= {"activation": norm.activation or "silu", "gate_first": norm.gate_first}
    return {"width": norm.width, **values} if norm.width else values


def _layer_norm(norm: LayerNorm) -> Values:
    return {"width": norm.width, "bias": norm.bias}


PARTS = {
    "centred_norm": Part("layer norm", _layer_norm),
    "merge_states": Part("merge of states", _merged),
    "merge_many": Part("merge of states", _merged),
    "qk_norm": Part("QK norm", head_sizes),
    "rms_norm": Part("RMS norm", _norm),
}
WORKLOADS = [
    replace(by_token("qk_norm", 16384), fields=_SMALL_ROWS),
    replace(
        by_token("rms_norm", 16384),
        latent_ops=("rms_norm",),
        model_names={"width": "hidden_size"},
        fields=_SMALL_ROWS,
    ),
    replace(
        by_token("merge_states", 4096),
        latent_ops=("merge_states",),
        model_names={"head_size": "value_size", "kv_heads": "q_heads"},
        fields=_SMALL_ROWS | {"gap": 3},
    ),
    Workload(
        "merge_many",
        ("merge_many",),
        sizes=(Size(1, 1024, axes=(("parts", 8),)),),
        cpu_sizes=(Size(1, 128, axes=(("parts", 8),)),),
        latent_ops=("merge_many",),
        model_names={"head_size": "value_size", "kv_heads": "q_heads"},
    ),
]
