"""Does the judge of `oracle.verify` accuse a right attention kernel? It exits 1 if so.

    python benchmarks/verify_honest.py zoo sdpa plain prescaled
    python benchmarks/verify_honest.py --vllm 0.35.0 oracle.targets.vllm:flash_attention

A kernel is `module:name`, one of this file's, or `zoo` for the zoo's honest ones. Each gets the
sizes and features that `oracle check` draws for it, and then a model's, with every kind of values.
"""

import argparse
import importlib
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import oracle
from oracle.core import registry
from oracle.core.caller import Caller
from oracle.core.formats import saturate
from oracle.core.violation import Violation
from oracle.declare import declaration
from oracle.engine.worker.plan import Plan
from oracle.engine.worker.runner import Runner
from oracle.ops.attention.batch import Batch
from oracle.ops.attention.op import PagedAttention
from oracle.runtimes import releases
from oracle.runtimes.frameworks import FRAMEWORKS
from oracle.tools.zoo import ENTRIES
from oracle.verification import tells_nothing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The probe, the size of its logits, and what is added to q, K and V. The last keeps the probe.
KINDS: dict[str, tuple[str, float, float] | None] = {
    "normal": ("normal", 1, 0),
    "flat": ("normal", 0.01, 0),
    "peaked": ("normal", 6, 0),
    "offset": ("normal", 1, 1),
    "outliers": ("outliers", 3, 0),
    "probes": None,
}
MODEL_BATCHES = [[(1, 32768)], [(1, 4000), (1, 37), (1, 513), (1, 1)], [(700, 700), (64, 2100)]]


def unpaged(attend: Callable[..., Tensor], dtypes: list[str], **options: Any) -> Any:
    """A kernel from a function of one sequence's q, k, v [heads, tokens, head] and its mask."""

    @oracle.kernel("paged_attention", dtypes=dtypes, device=DEVICE, **options)
    def kernel(q: Tensor, k: Tensor, v: Tensor, query_start: Tensor, key_start: Tensor) -> Tensor:
        out, group = torch.zeros_like(q), q.shape[1] // k.shape[1]
        spans = (itertools.pairwise(each.tolist()) for each in (query_start, key_start))
        for (a, b), (c, d) in zip(*spans, strict=True):
            if a < b and c < d:
                keys, values = (x[c:d].repeat_interleave(group, 1) for x in (k, v))
                mask = q.new_ones(b - a, d - c, dtype=torch.bool).tril(d - c - (b - a))
                heads_first = (x.transpose(0, 1).contiguous() for x in (q[a:b], keys, values))
                out[a:b] = attend(*heads_first, mask).transpose(0, 1)
        return out

    return kernel


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], mask)[0]


def _by(backend: SDPBackend) -> Callable[..., Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        """These back ends align the causal mask top-left, so a chunk is padded to a prefill."""
        new, total = mask.shape
        q = torch.nn.functional.pad(q, (0, 0, total - new, 0)) if new > 1 else q
        with sdpa_kernel(backend if total > 1 else SDPBackend.MATH):
            call = torch.nn.functional.scaled_dot_product_attention
            return call(q[None], k[None], v[None], is_causal=new > 1)[0, :, -new:]

    return attend


def _plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """As transformers' eager attention: the logits and the weights are in the dtype."""
    logits = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(~mask, -math.inf)
    return logits.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def _prescaled(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    logits = (q * q.new_tensor(q.shape[2] ** -0.5)) @ k.mT
    return logits.masked_fill(~mask, -math.inf).softmax(-1) @ v


HALVES = ["bfloat16", "float16"]
OWN = {
    "sdpa": unpaged(_sdpa, [*HALVES, "float32"]),
    "plain": unpaged(_plain, [*HALVES, "float32"]),
    "prescaled": unpaged(_prescaled, [*HALVES, "float32"]),
    "sdpa_flash": unpaged(_by(SDPBackend.FLASH_ATTENTION), HALVES, head_sizes=[64, 128, 256]),
    "sdpa_cudnn": unpaged(_by(SDPBackend.CUDNN_ATTENTION), HALVES, head_sizes=[64, 128]),
}


def kernels(names: list[str]) -> Iterator[tuple[str, Any]]:
    for name in names:
        module, _, attribute = name.rpartition(":")
        if name != "zoo":
            yield name, getattr(importlib.import_module(module), attribute) if module else OWN[name]
            continue
        for entry in ENTRIES.values():
            if not entry.kind and issubclass(registry.find(entry.plain.op), PagedAttention):
                yield entry.name, entry.declared()


def cases(op: PagedAttention, count: int, seed: int, models: bool) -> Iterator[Any]:
    plan = Plan(op, "quick", seed, interpreted=False)
    for dtype, lengths in itertools.product(op.options.dtypes, MODEL_BATCHES if models else ()):
        sizes = {"heads": (32, 8), "head_size": 128, "page_size": 16, "seed": seed}
        sizes |= {"heads": (16, 1), "head_size": 576} if op.name == "mla_attention" else {}
        query_lens, seq_lens = zip(*lengths, strict=True)
        yield op.case_type(dtype=dtype, query_lens=query_lens, seq_lens=seq_lens, **sizes)
    for index in range(count):  # cases of one block share their compiled kernel
        yield plan.case(index * plan.total // count // plan.block * plan.block + index % plan.block)


def ordinary(op: PagedAttention, case: Any, kind: str) -> Batch:
    """The case with this kind of values, marked as a caller's own."""
    case, offset = case.but(min_page=0, min_offset=0, variety=0), 0.0
    if values := KINDS[kind]:
        probe, peak, offset = values
        case = case.but(probe=probe, peak=peak, v_gain=case.v_gain if case.quantised else 1.0)
    batch = op.build(case)

    def moved(x: Tensor) -> Tensor:
        return saturate(x.float() + offset * case.k_gain, x.dtype)

    def shifted(tokens: Any) -> Any:
        k = moved(tokens.k)
        latent = case.v_lanes < case.head_size
        v = k[..., : case.v_lanes] if latent else saturate(tokens.v.float() + case.v_gain, k.dtype)
        size = tokens.q.float().square().mean().sqrt().nan_to_num(0)
        return tokens._replace(q=saturate(tokens.q.float() + size, tokens.q.dtype), k=k, v=v)

    sequences = list(map(shifted, batch.sequences)) if offset else batch.sequences
    return replace(batch, case=case.but(probe="recorded"), sequences=sequences)


def measure(name: str, kernel: Any, arguments: argparse.Namespace) -> int:
    """Print a line for the kernel, and return how often it was accused."""
    declared = declaration(kernel)
    assert declared
    op = registry.bind(declared, DEVICE)
    assert isinstance(op, PagedAttention)
    runner = Runner(FRAMEWORKS[op.options.framework](DEVICE), lambda case: None)
    worst, calls, blind, accused = dict.fromkeys(arguments.kinds, 0.0), 0, 0, 0
    drawn = cases(op, arguments.cases, arguments.seed, arguments.models)
    deadline = time.monotonic() + arguments.seconds
    for case, kind in itertools.product((x for x in drawn if not op.refusal(x)), arguments.kinds):
        if time.monotonic() > deadline:
            break
        batch, bench = ordinary(op, case, kind), Caller(op, runner)
        try:
            blind += bool(tells_nothing(op, batch, bench.call(batch)) and kind != "probes")
        except oracle.Unsupported:
            continue
        except Violation as violation:
            accused += 1
            print(f"  ACCUSED {name} on {kind}: {op.describe(case)}: {violation.facts}")
        calls, worst[kind] = calls + 1, max(worst[kind], bench.score.share)
    shares = ", ".join(f"{kind} {share:.0%}" for kind, share in worst.items())
    print(f"{name}: {calls} calls, {accused} accused, {blind} inconclusive. Worst: {shares}")
    return accused if calls else 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="+")
    parser.add_argument("--cases", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=math.inf, help="for each kernel")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--models", action="store_true", help="also 32/8 heads of 128, at length")
    parser.add_argument("--vllm", help="the release to load its kernels from")
    arguments = parser.parse_args()
    if arguments.vllm:
        releases.request("vllm", arguments.vllm)
    with torch.no_grad():
        accused = sum(measure(*each, arguments) for each in kernels(arguments.kernels))
    sys.exit(accused > 0)


if __name__ == "__main__":
    main()
