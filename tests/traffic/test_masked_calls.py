"""A captured call under any mask asks the same of a kernel as the call did."""

from random import Random

import pytest

from oracle.core.sizes import Size
from oracle.tools import zoo
from tests.traffic.helping import bench_of
from tests.traffic.test_round_trip import round_trips, same_attention


@pytest.mark.parametrize(
    "name", ["masks_online_64", "narrow_v", "drafts", "sparse_mla", "sparse_mla_slots"]
)
def test_the_call_and_parts_of_it_are_replayed(name, tmp_path):
    kernel, rng = zoo.ENTRIES[name].declared(), Random(0)
    for batch, op, case in round_trips(kernel, tmp_path, 14 if "masks" in name else 4):
        same_attention(op, batch, op.build(case))
        part = op.arranged(rng, op.part(rng, case, Size(40, 2**16)), op.config(case))
        part.validate()
        assert op.refusal(part) is None
        bench_of(op).call(op.build(part))
