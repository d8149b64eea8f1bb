"""RMS norm of each head of q and k."""

from oracle.ops.qk_norm.op import QkNorm

OPS = (QkNorm,)
