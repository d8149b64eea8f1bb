"""The vLLM adapters on real releases."""

import pytest

SCRIPT = """
    import math, torch
    from oracle.runtimes import interpreters, releases

    interpreters.prepare(True, lambda: None)
    releases.request("vllm", "{version}")
    from oracle.targets import vllm

    def mean_of_ones(queries, logit=0.0, softcap=None, tail=0.0):
        q, out = torch.full((2, queries, 1, 64), logit / 64).half()
        cache, one = torch.ones(3, 16, 1, 64).half(), torch.ones(())
        cache[2, 8:] = tail
        table, lengths = torch.arange(8).int()[None] % 3, torch.tensor([40]).int()
        with interpreters.watch(dict(q=q, out=out, cache=cache, table=table)):
            vllm.paged_attention(
                q, cache, cache, table, lengths, torch.tensor([0, queries]).int(), out,
                lambda name, shape, dtype: torch.full(shape, math.nan, dtype=dtype),
                40, queries, 1.0, True, None, softcap, None, None, one, one,
            )
        return out.mean().item()

    print(vllm.VERSION, hasattr(vllm, "cache_write"), mean_of_ones(1), mean_of_ones(10))
    print(mean_of_ones(1, tail=math.nan), mean_of_ones(10, logit=200.0, softcap=1.0))
"""


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.10.2", "False 1.0 1.0 nan nan"), ("0.36.0", "True 1.0 1.0 1.0 1.0")],
)
def test_a_stale_tail_and_a_large_capped_logit_fail_only_the_old_release(
    python, release, version, expected
):
    pytest.importorskip("triton")
    release("vllm", version)
    assert python(SCRIPT.format(version=version)).split() == [version, *expected.split()]
