"""OpenVINO's op, from the release in the cache."""

import importlib

import pytest
import torch

from oracle import reference
from oracle.core.caller import Caller
from oracle.engine.worker.runner import Runner
from oracle.runtimes import releases
from oracle.runtimes.frameworks import Torch
from tests.support import first_violation, plan_of


@pytest.fixture(scope="module")
def target(release):
    version = releases.TESTED["openvino"][-1]
    release("openvino", version)
    releases.request("openvino", version)
    return importlib.import_module("oracle.targets.openvino")


def test_the_u8_cache_and_block_copies_match_the_reference(target):
    assert first_violation(target.u8_attention, 12) is None
    assert first_violation(target.copy_blocks, 12) is None


def test_pinned_values_survive_the_references_quantisation(target):
    rows = target.pinned_values(torch.arange(-128, 128).view(32, 8))
    assert torch.equal(reference.from_openvino_u8(reference.to_openvino_u8(rows)), rows.double())


def test_a_big_pool_is_not_taken_for_a_lost_write(target):
    """Short of address space, the plugin returns without an error and without a result."""
    op = plan_of(target.paged_attention).op
    sizes = {"dtype": "float32", "heads": (2, 2), "head_size": 32, "page_size": 32}
    case = op.case_type(**sizes, query_lens=(2,), seq_lens=(40,), min_page=2**17)
    outputs = Caller(op, Runner(Torch("cpu"), lambda case: None)).call(op.build(case))
    assert outputs["stored_key"].isfinite().all()
