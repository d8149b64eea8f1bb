"""RMS norm of rows."""

from oracle.ops.rms_norm.op import RmsNorm

OPS = (RmsNorm,)
