"""The integer arithmetic of pages."""

from oracle.ops.page_maths.tpu import TpuMaxSeqs, TpuMinPageSize, TpuPageBytes, TpuPageSize

OPS = (TpuPageSize, TpuMinPageSize, TpuMaxSeqs, TpuPageBytes)
