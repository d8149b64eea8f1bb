"""racecheck accuses right kernels that use mbarriers, so it gets none. It gets all others."""

from types import SimpleNamespace

import pytest

from oracle.engine.sanitizer.watch import Watch
from oracle.engine.settings import Settings
from oracle.engine.worker.sanitized import uses_mbarriers
from tests.skips import NO_NVRTC

PIPED = """
__global__ void __launch_bounds__(128) piped(float* x) { asm("mbarrier.arrive.b64 _, [0];"); }
"""
PLAIN = "__global__ void plain(float* x) { __syncthreads(); }"


def both():
    return PIPED, PLAIN


@pytest.mark.parametrize(
    ("launched", "expected"),
    [
        (["plain"], False),
        (["plain", "void piped<128>(float*)"], True),
        (["void cutlass::device_kernel<flash::FlashAttnFwdSm90<int>>()"], True),
        (None, True),
    ],
)
def test_a_kernel_is_known_by_its_source_or_its_name(launched, expected):
    assert uses_mbarriers(both, launched) is expected


def test_of_our_own_only_those_for_hopper_use_them():
    pytest.importorskip("cuda.bindings", reason=NO_NVRTC)
    from oracle.targets import cuda

    for kernel, name in [(cuda.paged_attention, "prefill"), (cuda.mla_attention, "latent")]:
        assert uses_mbarriers(kernel, [name])
        assert not uses_mbarriers(kernel, ["attend", "reduce"])


def test_the_other_tools_still_get_such_cases():
    ask = SimpleNamespace(
        why_not_sanitized=lambda: None,
        sanitizer_cases=lambda whole: ["piped", "plain"],
        launched=lambda case: [case],
        triton_kernels=set,
        uses_mbarriers=lambda launched: uses_mbarriers(both, launched),
    )
    watch = Watch(SimpleNamespace(settings=Settings()))
    watch._deal_out(SimpleNamespace(ask=ask, extra=lambda call: call()))
    assert {each.tool: (each.due, each.left_out) for each in watch.tools} == {
        "memcheck": (["piped", "plain"], 0),
        "racecheck": (["plain"], 1),
        "synccheck": (["piped", "plain"], 0),
    }
