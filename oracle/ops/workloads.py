"""What models ask of the defined ops in this folder, beyond what their signatures say. No torch."""

from dataclasses import replace

from oracle.core.workloads import Part, by_token

_SMALL_ROWS = {"exponents": [-11, 3]}  # some rows are so small that eps matters

PARTS = {
    "merge_states": Part("merge of states"),
    "qk_norm": Part("QK norm"),
    "rms_norm": Part("RMS norm"),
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
]
