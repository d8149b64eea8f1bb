"""SGLang's Triton kernels and its context parallelism, called as its backends call them.

docs/engines/sglang.md gives the reason for each declaration.
"""

from oracle.targets import kernels_in
from oracle.targets.sglang.common import release

VERSION = release.version
globals().update(kernels_in(__name__))
