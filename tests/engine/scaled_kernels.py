"""Small kernels for runs that are split, prolonged or excused."""

import os

import torch

import oracle
from oracle.runtimes import compiled
from tests.engine.lighter import lighten
from tests.support import norm

lighten()

VERSION = "1.2.0"
SMALL = {"device": "cpu", "dtypes": ["bfloat16"], "head_sizes": [32, 64], "heads": [(2, 1)]}
norm_kernel = oracle.kernel("qk_norm", **SMALL)


@norm_kernel
def right(q, k, q_weight, k_weight):
    return norm(q, q_weight, 1e-6), norm(k, k_weight, 1e-6)


@norm_kernel
def raises_on_seven(q, k, q_weight, k_weight):
    if len(q) == 7:
        raise KeyError(7)
    return right(q, k, q_weight, k_weight)


@norm_kernel
def two_faults(q, k, q_weight, k_weight):
    return raises_on_seven(q, k, q_weight, q_weight if len(q) > 20 else k_weight)


@oracle.kernel("qk_norm", **SMALL, assumes=["dense_inputs"])
def needs_dense(q, k, q_weight, k_weight):
    if not (q.is_contiguous() and k.is_contiguous()):
        os.abort()
    return right(q, k, q_weight, k_weight)


takes_any_strides = oracle.kernel("qk_norm", **SMALL, assumes=["dense_inputs"])(right.__wrapped__)


@oracle.kernel("qk_norm", head_sizes=[32, 64])
def only_compiles(q, k, q_weight, k_weight):
    compiled.launch_skipped()
    compiled.for_chip("sm_90")


@oracle.kernel("qk_norm", head_sizes=[32, 64])
def does_not_compile(q, k, q_weight, k_weight):
    compiled.launch_skipped()
    if q.dtype == torch.float16:
        raise RuntimeError("no such type")


@norm_kernel
def names_its_gpu(q, k, q_weight, k_weight):
    raise oracle.Unsupported(os.environ["CUDA_VISIBLE_DEVICES"])
