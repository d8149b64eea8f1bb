"""Accounts of attention's small errors: logits in the dtype, and a gain."""

import pytest
import torch

from oracle.tools.zoo.attention import ATTENTION, WITH_LSE
from oracle.tools.zoo.slips import rounded, serial_sum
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


def test_sums_that_drift_one_way_on_a_needle_are_no_wrong_scale():
    def dots(s):
        products = rounded(s.queries.transpose(0, 1)[:, :, None] * s.keys[:, 0], torch.bfloat16)
        return serial_sum(products, torch.bfloat16)

    needle = {"heads": (1, 1), "head_size": 96, "query_lens": (1,), "seq_lens": (1,)}
    needle |= {"probe": "needle", "peak": 8.0, "scale": None}
    assert explained(WITH_LSE, {"dots": dots}, CASE | needle).cause == "narrow-arithmetic"


@pytest.mark.parametrize("factor", ["1.004", "0.9996", "1.25"])
def test_a_factor_near_1_is_not_printed_as_1(factor):
    case = CASE | {"dtype": "float32", "probe": "census"}
    found = explained(ATTENTION, {"rows": lambda s: float(factor) * s.rows}, case)
    assert found.headline == f"The output is {factor} times what it should be."
