"""QK norms that are wrong in ways which only a GPU can show, and two that are right."""

import torch
import triton
import triton.language as tl

import oracle

SIZES = {"device": "cuda", "dtypes": ["bfloat16"], "head_sizes": [64], "heads": [(4, 2)]}


def norm(x, weight, eps):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()).to(
        x.dtype
    )


@triton.jit
def peek(source, offset, sink):
    tl.store(sink, tl.load(source + offset))


@oracle.kernel("qk_norm", **SIZES, promises=["graph_safe"])
def joins_its_stream(q, k, q_weight, k_weight):
    side, current = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(current)
    with torch.cuda.stream(side):
        k.copy_(norm(k, k_weight, 1e-6))
    q.copy_(norm(q, q_weight, 1e-6))
    current.wait_stream(side)


@oracle.kernel("qk_norm", **SIZES)
def leaves_its_stream(q, k, q_weight, k_weight):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        q.copy_(norm(q, q_weight, 1e-6))
        k.copy_(norm(k, k_weight, 1e-6))


@oracle.kernel("qk_norm", **SIZES)
def starts_too_early(q, k, q_weight, k_weight):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        q.copy_(norm(q, q_weight, 1e-6))
        k.copy_(norm(k, k_weight, 1e-6))
    torch.cuda.current_stream().wait_stream(side)


def _reads_back(q, k, q_weight, k_weight):
    return norm(q, q_weight.cpu().cuda(), 1e-6), norm(k, k_weight, 1e-6)


reads_back = oracle.kernel("qk_norm", **SIZES)(_reads_back)
promises_graphs = oracle.kernel("qk_norm", **SIZES, promises=["graph_safe"])(_reads_back)


@oracle.kernel("qk_norm", **SIZES)
def faults(q, k, q_weight, k_weight):
    if len(q) == 7:
        peek[(1,)](q, 2**40, q.new_empty(1))
    return norm(q, q_weight, 1e-6), norm(k, k_weight, 1e-6)


@oracle.kernel("qk_norm", **SIZES)
def reads_past_the_weight(q, k, q_weight, k_weight):
    peek[(1,)](q_weight, len(q_weight), q.new_empty(1))
    return norm(q, q_weight, 1e-6), norm(k, k_weight, 1e-6)


@oracle.kernel("qk_norm", **SIZES)
def leaves_an_error_behind(q, k, q_weight, k_weight):
    results = norm(q, q_weight, 1e-6), norm(k, k_weight, 1e-6)
    torch.cuda.cudart().cudaHostUnregister(1)  # fails, as a launch with too many threads would
    return results
