"""Accounts of attention's small errors: logits in the dtype, and a gain."""

import pytest
import torch

from oracle.tools.zoo.attention import ATTENTION
from oracle.tools.zoo.slips import rounded
from tests.explain.planting import explained, words

CASE = {"dtype": "bfloat16", "heads": (8, 2), "head_size": 64, "page_size": 16}
CASE |= {"query_lens": (4,), "seq_lens": (112,), "probe": "ladder", "peak": 14.0, "scale": 0.19}
IN_THE_DTYPE = {
    step: lambda s, step=step: rounded(getattr(s, step), torch.bfloat16)
    for step in ("dots", "scaled", "capped", "shifted", "exps", "sums")
}


@pytest.mark.parametrize("more", [{"peak": 30.0}, {"softcap": 50.0, "peak": 110.0}])
def test_logits_in_the_dtype_need_sums_in_the_dtype(more):
    found = explained(ATTENTION, IN_THE_DTYPE, CASE | more)
    assert (found.cause, found.remedy) == ("narrow-arithmetic", 'numerics={"sums": "bfloat16"}')


def test_a_uniform_gain_is_named():
    found = explained(ATTENTION, {"rows": lambda s: 1.2 * s.rows}, CASE | {"probe": "census"})
    assert words(found).startswith("output-gain: The output is 1.2 times")
