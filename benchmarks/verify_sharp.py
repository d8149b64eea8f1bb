"""What `oracle.verify` rejects on normal bfloat16 inputs, beside `assert_close`, and its cost.

Each call is one decode with 8 query and 2 KV heads of 128. Times are CPU seconds.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import oracle
from oracle.core import registry
from oracle.core.explain import complaint

HEAD, PAGE = 128, 16
FAULTS: dict[str, dict[str, Any]] = {
    "right": {},
    **{f"gain {gain}": {"gain": gain} for gain in (0.97, 1.02, 1.03)},
    **{f"scale {scale}": {"scale": scale} for scale in (0.97, 1.02, 1.03)},
    **{f"{lost} lost": {"lost": lost} for lost in (1, 8)},
}


def call_of(keys: int, heads: tuple[int, int] = (8, 2)) -> dict[str, Tensor]:
    pages = -(-keys // PAGE)
    k_cache, v_cache = torch.randn(2, pages, PAGE, heads[1], HEAD, dtype=torch.bfloat16)
    return {
        "q": torch.randn(1, heads[0], HEAD).bfloat16(),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "block_table": torch.arange(pages)[None],
        "seq_lens": torch.tensor([keys]),
    }


def attend(call: dict[str, Tensor], gain: float = 1, scale: float = 1, lost: int = 0) -> Tensor:
    """In float32."""
    keys = int(call["seq_lens"]) - lost
    k, v = (call[name].flatten(0, 1)[:keys].float() for name in ("k_cache", "v_cache"))
    q = call["q"][0].float().unflatten(0, (k.shape[1], -1))
    weights = (torch.einsum("hgd,nhd->hgn", q, k) * scale * HEAD**-0.5).softmax(-1)
    return gain * torch.einsum("hgn,nhd->hgd", weights, v).reshape(call["q"].shape)


def rates(seeds: int) -> None:
    """The judge alone, since explaining each failure would take most of the time."""
    op = registry.unbound("paged_attention")
    print(f"Of {seeds} calls, verify / assert_close(atol=1.5e-2, rtol=1e-2) reject:")
    print("keys", *FAULTS, "assert_close alone", sep=" | ")
    for keys in (37, 128, 512, 1000, 4000):
        verdicts = torch.zeros(seeds, len(FAULTS), 2, dtype=torch.bool)
        for seed in range(seeds):
            torch.manual_seed(seed)
            right = attend(call := call_of(keys))
            inputs, _ = op.from_arguments(call, right.bfloat16())
            for index, fault in enumerate(FAULTS.values()):
                out = attend(call, **fault).bfloat16()
                verdicts[seed, index, 0] = bool(complaint(op, inputs, {"out": out}))
                verdicts[seed, index, 1] = not out.float().allclose(right, atol=1.5e-2, rtol=1e-2)
        cells = (f"{ours} / {theirs}" for ours, theirs in verdicts.sum(0).tolist())
        print(keys, *cells, int((verdicts[..., 1] & ~verdicts[..., 0]).sum()), sep=" | ")


def timed(judge: Callable[[], object]) -> str:
    started = time.process_time()
    try:
        words = str(judge())
    except AssertionError as error:
        words = str(error).splitlines()[1]
    return f"{time.process_time() - started:.1f} s: {words}"


def costs() -> None:
    faults = {"right": {}, "zeros": {"gain": 0}, "gain 2": {"gain": 2}, "16 lost": {"lost": 16}}
    for heads in ((8, 2), (32, 8)):
        torch.manual_seed(0)
        call = call_of(32768, heads)
        for name, fault in faults.items():
            judge = partial(oracle.verify, "paged_attention", attend(call, **fault).bfloat16())
            print(f"32,768 keys, heads {heads}, {name}: {timed(partial(judge, **call))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=40)
    rates(parser.parse_args().seeds)
    costs()
