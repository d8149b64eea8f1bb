"""The integer arithmetic of pages."""

from oracle.ops.page_maths.tpu import TpuMaxSeqs, TpuMinPageSize, TpuPageBytes, TpuPageSize

__all__ = ["TpuMaxSeqs", "TpuMinPageSize", "TpuPageBytes", "TpuPageSize"]
