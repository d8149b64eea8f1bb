"""A top-p filter, judged by a predicate because its cut can tie, and SGLang's Triton kernel."""

from jaxtyping import Float32
from torch import Tensor

import oracle
from oracle.runtimes.stand_ins.loading import as_if_cuda, launcher

keep = launcher("sglang@1.0.1", "kernels.ops.sampling.renorm_triton:top_p_renorm_probs_triton")


@oracle.op(p=[0.1, 0.5, 0.9, 0.99, 1.0])
def top_p(probs: Float32[Tensor, "rows vocab"], p: float) -> Float32[Tensor, "rows vocab"]:
    ranked = probs.sort(descending=True).values
    least = ranked.where(ranked.cumsum(-1) - ranked < p, 1).amin(-1, keepdim=True)
    kept = probs * (probs >= least)
    return kept / kept.sum(-1, keepdim=True)


@top_p.prepare
def normalised(probs):
    return {"probs": probs.softmax(-1)}


@top_p.accepts()
def the_likeliest_tokens_that_reach_p(got, probs, p, vocab):
    slack = (vocab + 8) * 2**-24  # the error of a float32 sum, in any order
    least = probs.where(got > 0, 1).amin(-1, keepdim=True)
    kept, needed = probs * (probs >= least), probs * (probs > least)
    scaled = got.isclose(kept / kept.sum(-1, keepdim=True), rtol=slack, atol=2**-126).all(-1)
    return scaled & (kept.sum(-1) >= p - slack) & (needed.sum(-1) <= p + slack)


@oracle.kernel(top_p)
def sglang_top_p(probs, p):
    return keep(as_if_cuda(probs), p)
