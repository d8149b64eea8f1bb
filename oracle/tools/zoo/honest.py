"""Right kernels that round or compute differently. The oracle must accuse none of them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from oracle.tools.zoo import attention, caches, indices
from oracle.tools.zoo.attention import ATTENTION, ATTENTION_8, DECODE, PREFILL, WITH_LSE
from oracle.tools.zoo.caches import EIGHT_BITS, WRITE, WRITE_8, in_one_tensor
from oracle.tools.zoo.entry import Steps
from oracle.tools.zoo.rows import MERGE, NORM, RMS, ROPE, ROPE_WRITE

LOG2_E = math.log2(math.e)


def _in_dtype(step: str, like: str = "q") -> dict[str, Any]:
    """A hook that rounds a step to the dtype of the inputs."""
    return {step: lambda s: getattr(s, step).to(getattr(s, like).dtype).float()}


def _cap_by_sigmoid(s: Steps) -> Tensor:
    return s.softcap * (2 * (2 * s.scaled / s.softcap).sigmoid() - 1) if s.softcap else s.scaled


def _half_away(s: Steps) -> Tensor:
    if s.code.is_floating_point():
        return s.code
    return (s.clamped + s.clamped.sign() / 2).trunc().to(torch.int8)


_PRESCALED = {
    "queries": lambda s: (s.queries * s.softmax_scale).to(s.q.dtype).float(),
    "scaled": lambda s: s.dots,
}
_EXP2 = {"exps": lambda s: (s.shifted * LOG2_E).exp2()}
_RUNNING_MAXIMUM = {"peaks": lambda s: s.peaks.cummax(2).values}
_CAST_FIRST = _in_dtype("unit", "given")

ATTENTION.honest("attention_split_512")
ATTENTION.honest("attention_one_pass", partition_size=2**30, **_in_dtype("weights"))
ATTENTION.honest("attention_online_64", partition_size=64, query_tile=64, **_RUNNING_MAXIMUM)
ATTENTION.honest("attention_prescaled_q", **_PRESCALED)
ATTENTION.honest("attention_exp2", capped=_cap_by_sigmoid, partition_size=128, **_EXP2)
ATTENTION.honest("attention_16_bit_partials", partition_size=256, **_in_dtype("partials"))
ATTENTION.but(dtypes=["float32"], layout="hnd").honest("attention_float32_hnd")
in_one_tensor(ATTENTION.but("num_seqs"), "tpu").honest("attention_tpu")
ATTENTION_8.honest("attention_8_bit", **_in_dtype("keys"), **_in_dtype("values"))
ATTENTION_8.honest(
    "attention_every_rounding", **_PRESCALED, **_EXP2, **_in_dtype("keys"), **_in_dtype("weights")
)
WITH_LSE.honest("attention_lse", **_in_dtype("weights"), sums=lambda s: s.exps.flip(3).sum(3))
in_one_tensor(WITH_LSE.but(lse_base=2), "nhd_paired").honest("attention_lse_base_2", **_EXP2)
PREFILL.but("causal page_size", layout="flat").honest("attention_flat_not_causal")
PREFILL.but("out q_scale k_scale v_scale", cache_dtypes=EIGHT_BITS[:1]).honest(
    "attention_fp8_queries", q=lambda s: s.q.float()
)
DECODE.but("alibi_slopes kv_head_mapping", without="scale", layout="x_packed").honest(
    "decode_x_packed", partition_size=32, mass=lambda s: s.mass + 1e-6
)
attention.WRITE_ATTENTION.but("window softcap").honest("write_attention", **_in_dtype("weights"))
attention.PARTITIONED.but("alibi_slopes").honest("partitioned_decode", **_in_dtype("partials"))
attention.MLA.honest("mla", **_PRESCALED)
attention.SPARSE.honest("sparse", **_EXP2)

WRITE.honest("write")
WRITE_8.honest("write_8_bit")
WRITE_8.but(layout="x_packed").honest(
    "write_reciprocal_scale", ratio=lambda s: s.x * (1 / s.x.new_tensor(s.x_scale))
)
in_one_tensor(WRITE_8, "tpu").honest(
    "write_backwards_half_away", token=lambda s: s.token.flip(0), code=_half_away
)
caches.COPY.honest("copy")

NORM.but("k_eps").honest("norm_cast_last")
NORM.honest("norm_cast_first", **_CAST_FIRST)
NORM.but(weight_offset=1).honest("norm_gemma", unit=lambda s: s.x / (s.mean + s.epsilon).sqrt())
NORM.but(without="eps", eps=1e-5, dtypes=["float32", "bfloat16"]).honest(
    "norm_serial_sum", total=lambda s: s.squares.cumsum(-1)[..., -1:]
)
RMS.honest("rms", **_CAST_FIRST)
ROPE.honest("rope")
ROPE.honest("rope_float64", real=torch.float64)
ROPE_WRITE.honest("rope_write")
MERGE.honest("merge")
MERGE.but(lse_base=2).honest("merge_base_2", masses=lambda s: ((s.lses - s.peak) * LOG2_E).exp2())

for _mode in ("round_robin", "zigzag"):
    indices.SPLIT.but(cp_mode=_mode).honest(f"split_{_mode}")
    indices.GATHER.but(cp_mode=_mode).honest(f"gather_{_mode}")
indices.QUERY_LENS.honest("query_lens")
indices.PAGE_SIZE.honest("page_size")
indices.MIN_PAGE_SIZE.honest("min_page_size")
indices.MAX_SEQS.honest("max_seqs")
indices.PAGE_BYTES.honest("page_bytes")
