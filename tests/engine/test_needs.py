"""A feature or a hazard is blamed only if the fault needs it beyond its smallest case."""

import pytest

from oracle.core.results import MATCHES, Trial
from oracle.engine import run
from oracle.engine.client import Worker
from oracle.engine.diagnose import diagnose
from oracle.engine.settings import Settings
from oracle.engine.shrink import Failure, Shrinker

SIZES = {"dtype": "bfloat16", "heads": [2, 1], "head_size": 32, "page_size": 16}


@pytest.fixture(scope="module")
def diagnosed():
    def finding(target, **fields):
        (found,) = finder.candidates([target])
        trial = Trial(MATCHES, SIZES | fields)
        with Worker(found.spec) as worker:
            failure = Failure(trial, worker.run(trial))
            assert failure.outcome.status == "failed"
            return diagnose(Shrinker(worker, failure), failure)

    with run.session(Settings()) as (report, finder):
        yield finding
    assert not report.errors


def test_a_scale_that_only_made_the_values_large_is_not_blamed(diagnosed):
    values = {"probe": "level", "peak": 1024.0, "scale": 2**-8, "seed": 781266534}
    target = "tests.engine.flawed_kernels:floors_its_products"
    finding = diagnosed(target, head_size=256, query_lens=[1], seq_lens=[1], **values)
    assert (finding.cause, finding.needs) == ("overflow", [])


def test_no_waiver_is_offered_for_a_narrow_fault_in_a_part_that_works(diagnosed):
    lengths = {"query_lens": [65], "seq_lens": [66], "probe": "census"}
    finding = diagnosed("oracle.tools.zoo:lone_query_in_tile_sees_less", **lengths)
    assert (finding.cause, finding.remedy, finding.hazards) == ("missed-key", None, [])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("padding_wraps", 'assumes=["no_padding_slots"]'), ("padding_ends_batch", None)],
)
def test_padding_is_waived_only_for_a_kernel_that_seldom_copes_with_it(diagnosed, name, remedy):
    finding = diagnosed(f"oracle.tools.zoo:{name}", query_lens=[2], seq_lens=[2], padding=[0])
    assert (finding.needs, finding.remedy) == (["padding_slot"], remedy)
