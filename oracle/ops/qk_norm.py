"""The `qk_norm` op: `rms_norm` of each head of q and of k."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from oracle.core.formats import Precision, torch_dtype
from oracle.core.paged.op import heads_in_words
from oracle.core.sizes import HEAD_SIZES, HEADS, counted
from oracle.core.stream import Stream
from oracle.ops.explain.norms import NormStudy, Side
from oracle.ops.rms_norm import EPS, norm_bound
from oracle.reference import norm
from oracle.spec import probes
from oracle.spec.case import DefinedCase, Tensors
from oracle.spec.definition import op
from oracle.spec.explain import nudge
from oracle.spec.keywords import Axis
from oracle.spec.magnitudes import draw_exponents
from oracle.spec.op import DefinedOp

if TYPE_CHECKING:
    from jaxtyping import Float


class Normed(NamedTuple):
    q: Float[Tensor, "tokens q_heads head_size"]
    k: Float[Tensor, "tokens kv_heads head_size"]


@op(
    tokens=Axis(batch=True),
    heads=Axis(HEADS, of="q_heads kv_heads"),
    head_size=HEAD_SIZES,
    eps=EPS,
    k_eps=[None, None, None, *EPS],
)
def qk_norm(
    q: Float[Tensor, "tokens q_heads head_size"],
    k: Float[Tensor, "tokens kv_heads head_size"],
    q_weight: Float[Tensor, " head_size"],
    k_weight: Float[Tensor, " head_size"],
    eps: float = 1e-6,
    k_eps: float | None = None,
    weight_offset: float = 0.0,
) -> Normed:
    weights = q_weight, k_weight
    return Normed(*norm.qk_norm(q, k, *weights, eps=eps, k_eps=k_eps, weight_offset=weight_offset))


@qk_norm.prepare
def values(
    case: DefinedCase, tokens: int, q_heads: int, kv_heads: int, head_size: int
) -> dict[str, Tensor]:
    dtype, weights = torch_dtype(case.dtype), Stream(case.seed, "weights")
    recipe = case.probe, case.exponents, dtype, tokens
    return {
        "q": probes.rows(Stream(case.seed, "q"), *recipe, q_heads, head_size),
        "k": probes.rows(Stream(case.seed, "k"), *recipe, kv_heads, head_size),
        "q_weight": probes.weight(weights, dtype, head_size),
        "k_weight": probes.weight(weights, dtype, head_size),
    }


@qk_norm.bound
def bounds(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    k_eps: float,
    weight_offset: float,
    exact: Normed,
    precision: Precision,
) -> tuple[Tensor, Tensor]:
    return (
        norm_bound(q, q_weight, eps, weight_offset, exact[0], precision),
        norm_bound(k, k_weight, k_eps, weight_offset, exact[1], precision),
    )


@qk_norm.extend
class QkNorm(DefinedOp[DefinedCase]):
    draw_exponents = staticmethod(draw_exponents)  # down to subnormal values

    def scalars(self, case: DefinedCase) -> dict[str, object]:
        """A kernel always gets a number for `k_eps`."""
        found = super().scalars(case)
        return found | {"k_eps": found["eps"]} if found["k_eps"] is None else found

    def sizes_in_words(self, case: DefinedCase) -> list[str]:
        sizes = case.sizes
        heads = heads_in_words(sizes["q_heads"], sizes["kv_heads"])
        return [counted(sizes["tokens"], "token"), f"{heads} of {sizes['head_size']}"]


def sides(inputs: Tensors) -> dict[str, Side]:
    given, eps, k_eps = inputs.tensors, inputs.case.eps, inputs.case.k_eps
    return {
        "q": Side(given["q"], given["q_weight"], eps),
        "k": Side(given["k"], given["k_weight"], eps if k_eps is None else k_eps),
    }


qk_norm.explains(NormStudy(norm_bound, sides, nudge))
