"""vLLM's Triton kernels and its FlashAttention 3, called as its attention backends call them.

docs/engines/vllm.md gives the reason for each declaration.
"""

from oracle.targets import kernels_in
from oracle.targets.vllm.common import release

VERSION = release.version
globals().update(kernels_in(__name__))
