"""Ops that are defined by annotations alone, each with honest and faulty kernels.

A kernel whose name begins with `honest` is right. The others have the fault in their name.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Float32, Int32, Int64
from torch import Tensor

import oracle


@oracle.op
def swiglu(x: Float[Tensor, "rows 2*width"]) -> Float[Tensor, "rows width"]:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@oracle.kernel(swiglu)
def honest_swiglu(x, out):
    gate, up = x.float().chunk(2, -1)
    out.copy_(gate * gate.sigmoid() * up)


@oracle.kernel(swiglu, dtypes=["bfloat16", "float16", "float32"])
def honest_swiglu_in_the_dtype(x):
    gate, up = x.chunk(2, -1)
    return gate * gate.sigmoid() * up


@oracle.kernel(swiglu)
def swiglu_stops_at_lane_1024(x, out):
    gate, up = x.float().chunk(2, -1)
    out[:, :1024] = (F.silu(gate) * up)[:, :1024]


@oracle.kernel(swiglu)
def swiglu_wraps_rows_at_65536(x):
    gate, up = x[torch.arange(len(x), device=x.device) % 65536].float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@oracle.kernel(swiglu)
def swiglu_overflows_exp(x):
    gate, up = x.float().chunk(2, -1)
    return (gate * gate.exp() / (1 + gate.exp()) * up).to(x.dtype)


@oracle.kernel(swiglu)
def swiglu_ignores_strides(x):
    gate, up = x.as_strided(x.shape, (x.shape[1], 1)).float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@oracle.op(eps=[1e-6, 1e-5])
def layer_norm(
    x: Float[Tensor, "rows width"],
    weight: Float32[Tensor, " width"],
    bias: Float[Tensor, " width"],
    eps: float,
) -> Float[Tensor, "rows width"]:
    return F.layer_norm(x, x.shape[1:], weight, bias, eps)


def normed(x, eps, divisor=None):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True).float() / (divisor or x.shape[1])
    return centred * (variance + eps).rsqrt()


@oracle.kernel(layer_norm, dtypes=["bfloat16", "float16", "float32"])
def honest_layer_norm(x, weight, bias, eps):
    return F.layer_norm(x.float(), x.shape[1:], weight, bias.float(), eps).to(x.dtype)


@oracle.kernel(layer_norm)
def honest_layer_norm_casting_early(x, weight, bias, eps):
    return (normed(x.float(), eps).to(x.dtype) * weight + bias).to(x.dtype)


@oracle.kernel(layer_norm)
def layer_norm_ignores_eps(x, weight, bias, eps):
    return (normed(x.float(), 1e-5) * weight + bias).to(x.dtype)


@oracle.kernel(layer_norm)
def layer_norm_squares_in_the_dtype(x, weight, bias, eps):
    return (normed(x, eps) * weight + bias).to(x.dtype)


@oracle.kernel(layer_norm)
def layer_norm_ignores_bias(x, weight, eps):
    return (normed(x.float(), eps) * weight).to(x.dtype)


@oracle.op(scale=[1.0, 0.125, 3.0])
def masked_softmax(
    x: Float[Tensor, "rows width"], keep: Bool[Tensor, "rows width"], scale: float
) -> tuple[Float[Tensor, "rows width"], Float32[Tensor, " rows"]]:
    logits = (x * scale).masked_fill(~keep, -torch.inf)
    return logits.softmax(-1), logits.logsumexp(-1)


@oracle.kernel(masked_softmax, dtypes=["bfloat16", "float16", "float32"])
def honest_softmax_by_the_lse(x, keep, scale):
    logits = torch.where(keep, x.float() * scale, -torch.inf)
    lse = logits.logsumexp(-1)
    return (logits - lse[:, None]).exp().to(x.dtype), lse


@oracle.kernel(masked_softmax, dtypes=["bfloat16"])
def honest_softmax_in_the_dtype(x, keep, scale):
    logits = torch.where(keep, x * scale, -torch.inf)
    return logits.softmax(-1), logits.float().logsumexp(-1)


@oracle.kernel(masked_softmax)
def softmax_masks_with_a_finite_number(x, keep, scale):
    logits = torch.where(keep, x.float() * scale, -1e4)
    lse = logits.logsumexp(-1).where(keep.any(-1), -torch.inf)
    return logits.softmax(-1).to(x.dtype), lse


@oracle.kernel(masked_softmax)
def softmax_starts_its_maximum_at_0(x, keep, scale):
    logits = torch.where(keep, x.float() * scale, -torch.inf)
    peak = logits.amax(-1, keepdim=True).clamp(min=0)
    total = (logits - peak).exp().sum(-1, keepdim=True)
    return ((logits - peak).exp() / total).to(x.dtype), (total.log() + peak)[:, 0]


@oracle.op(index=oracle.below("slots"))
def scatter_add(
    base: Float[Tensor, "slots width"],
    x: Float[Tensor, "rows width"],
    index: Int64[Tensor, " rows"],
) -> Float[Tensor, "slots width"]:
    return base.index_add(0, index, x)


@oracle.kernel(scatter_add, dtypes=["bfloat16", "float16", "float32"])
def honest_scatter_add_backwards(base, x, index):
    return base.float().index_add(0, index.flip(0), x.float().flip(0)).to(x.dtype)


@oracle.kernel(scatter_add)
def scatter_add_loses_repeats(base, x, index):
    out = base.clone()
    out[index] += x
    return out


@oracle.kernel(scatter_add)
def scatter_add_skips_slot_0(base, x, index):
    return base.float().index_add(0, index, x.float() * (index > 0)[:, None]).to(x.dtype)


@oracle.op
def linear(
    x: Float[Tensor, "rows depth"], weight: Float[Tensor, "columns depth"]
) -> Float[Tensor, "rows columns"]:
    return x @ weight.T


def in_tiles(x, weight, dtype, depth):
    out = x.new_zeros(len(x), len(weight), dtype=dtype)
    tile = max(depth // 32, 16)
    for start in range(0, depth, tile):
        lanes = slice(start, min(start + tile, depth))
        out += x[:, lanes].float() @ weight[:, lanes].float().T
    return out.to(x.dtype)


@oracle.kernel(linear, dtypes=["bfloat16", "float16", "float32"])
def honest_linear_in_tiles(x, weight):
    return in_tiles(x, weight, torch.float32, x.shape[1])


@oracle.kernel(linear)
def linear_drops_a_last_lane(x, weight):
    depth = x.shape[1]
    return in_tiles(x, weight, torch.float32, depth - (depth > 64 and depth % 64 == 1))


@oracle.kernel(linear, dtypes=["float32"])
def linear_rounds_its_operands(x, weight):
    return x.bfloat16().float() @ weight.bfloat16().float().T


@oracle.op(experts=[8, 60, 256], k=[1, 2, 8])
def route(
    logits: Float[Tensor, "tokens experts"], k: int
) -> tuple[Float32[Tensor, "tokens k"], Int32[Tensor, "tokens k"]]:
    return logits.softmax(-1).topk(k)


@oracle.kernel(route)
def honest_route_with_other_ties(logits, k):
    weights, ids = logits.float().softmax(-1).flip(-1).topk(k)
    return weights, (logits.shape[1] - 1 - ids).int()


@oracle.kernel(route)
def route_never_picks_the_last_expert(logits, k):
    weights = logits.float().softmax(-1)
    weights[:, -1] = 0
    weights, ids = weights.topk(k)
    return weights, ids.int()


@oracle.op
def quantise(
    x: Float[Tensor, "rows width"],
) -> tuple[Int32[Tensor, "rows width"], Float32[Tensor, " rows"], Int64[Tensor, " rows"]]:
    scale = x.abs().amax(-1).clamp(min=1e-10) / 127
    return (x / scale[:, None]).round().int(), scale, x.argmax(-1)


@oracle.kernel(quantise)
def honest_quantise_by_the_reciprocal(x):
    scale = x.float().abs().amax(-1).clamp(min=1e-10) / 127
    return (x * (1 / scale[:, None])).to(x.dtype).round().int(), scale, x.argmax(-1)


@oracle.kernel(quantise)
def quantise_truncates(x):
    scale = x.float().abs().amax(-1).clamp(min=1e-10) / 127
    return (x / scale[:, None]).int(), scale, x.argmax(-1)


@oracle.kernel(quantise)
def quantise_takes_the_last_maximum(x):
    codes, scale, _ = honest_quantise_by_the_reciprocal(x)
    return codes, scale, x.shape[1] - 1 - x.flip(-1).argmax(-1)
