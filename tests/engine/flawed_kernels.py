"""Kernels with an accepted fault, alone or with a second one, and others that evade a verdict."""

import os
import resource

import torch
from jaxtyping import Float

import oracle
from tests.support import norm, paged

rms_norm = oracle.kernel("rms_norm", device="cpu", dtypes=["bfloat16"], head_sizes=[32, 48, 64])
few_calls = oracle.kernel("tpu_max_seqs")


def wrong_at_48(second):
    def normalise(x, weight, eps):
        wrong = (x.shape[1] == 48 and len(x) > 5) or second(x)
        return norm(x, weight, eps) + (3 if wrong else 0)

    return rms_norm(normalise)


def raises_at_48(second):
    def normalise(x, weight, eps):
        if second(x):
            raise RuntimeError("another line")
        if x.shape[1] == 48:
            raise RuntimeError("48 is not supported")
        return norm(x, weight, eps)

    return rms_norm(normalise)


def ignores_eps(second):
    return rms_norm(lambda x, weight, eps: norm(x, weight, 1e-6) + (3 if second(x) else 0))


FAULTS = {
    "alone": lambda x: False,
    "always": lambda x: True,
    "wider": lambda x: x.shape[1] == 64 and len(x) > 5,
    "inside": lambda x: x.shape[1] == 48 and len(x) > 40,
}
VALUE, RAISES, EPS = (
    {name: make(second) for name, second in FAULTS.items()}
    for make in (wrong_at_48, raises_at_48, ignores_eps)
)


def max_seqs(max_model_len, page_size):
    return 2**17 // -(-max_model_len // page_size)


@few_calls
def mostly_refuses(max_model_len, page_size):
    if max_model_len % 16 != 5:
        raise oracle.Unsupported("not that length")
    return max_seqs(max_model_len, page_size)


kept = []


@few_calls
def leaks(max_model_len, page_size):
    if not kept:
        resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
    if len(kept) == 20:
        raise MemoryError
    kept.append(torch.empty(2**24, dtype=torch.uint8))
    return max_seqs(max_model_len, page_size)


@few_calls
def crowded_out_once(max_model_len, page_size):
    """It keeps a workspace, and at one call another process has taken all memory."""
    kept.append(torch.empty(2**27 if len(kept) == 1 else 0, dtype=torch.uint8))
    if len(kept) == 20:
        raise MemoryError
    return max_seqs(max_model_len, page_size)


@few_calls
def forks(max_model_len, page_size):
    if max_model_len % 16 == 1 and (child := os.fork()):
        os.waitpid(child, 0)
    return max_seqs(max_model_len, page_size)


@few_calls
def talks(max_model_len, page_size):
    print("length", max_model_len)
    breakpoint()
    return max_seqs(max_model_len, page_size) + 1


@rms_norm
def sums_coarsely(x, weight, eps):
    """Off by about one rounding of bfloat16 too many, in a way that no account describes."""
    luck = (x.view(torch.int16).long() * 40503 >> 3) % 3 - 1
    return (norm(x.float(), weight, eps) * (1 + luck * 2**-7)).to(x.dtype)


@rms_norm
def is_slightly_off(x, weight, eps):
    lanes = torch.arange(x.shape[1]) % 3 - 1
    return (norm(x.float(), weight, eps) * (1 + lanes * 2**-7)).to(x.dtype)


@oracle.kernel("qk_norm", device="cpu", dtypes=["bfloat16"], head_sizes=[32], heads=[(2, 2)])
def one_assert(q, k, q_weight, k_weight):
    assert q.is_contiguous() and k.is_contiguous(), (q.stride(), k.stride())
    return norm(q, q_weight, 1e-6), norm(k, k_weight, 1e-6)


@oracle.kernel(
    "paged_attention", device="cpu", dtypes=["bfloat16"], head_sizes=[256], page_sizes=[16]
)
def floors_its_products(q, k_cache, v_cache, block_table, seq_lens, scale):
    """A small scale makes q.k large, but the fault does not need one."""
    out, lse = paged(q, k_cache, v_cache, block_table, seq_lens, scale=scale)
    return (out * (lse / scale > -5e4)[..., None]).to(q.dtype)


def needs_aligned_rows(*promises):
    def normalise(x, weight, eps):
        return norm(x, weight, eps) + (3 if x.data_ptr() % 16 else 0)

    declared = oracle.kernel("rms_norm", device="cpu", dtypes=["bfloat16"], promises=promises)
    return declared(normalise)


ALIGNED_ONLY = needs_aligned_rows()
PROMISES_ANY_ALIGNMENT = needs_aligned_rows("alignment_safe")


@oracle.op
def gram(x: Float[torch.Tensor, "n m"]) -> Float[torch.Tensor, "n n"]:
    return x @ x.T


@oracle.kernel(gram, device="cpu", dtypes=["float32"])
def stores_three_rows(x):
    return (x @ x.T).index_fill(0, torch.arange(len(x))[3:], 0)
