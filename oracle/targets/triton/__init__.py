"""Our own Triton kernels. They assume nothing about unused memory, strides or the pool's size."""

from oracle.targets import kernels_in

globals().update(kernels_in(__name__))
