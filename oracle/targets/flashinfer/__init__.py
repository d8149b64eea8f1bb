"""FlashInfer's kernels, which it builds for each configuration on first use.

With FLASHINFER_DISABLE_JIT set, the attention kernels take only those that are already built.
"""

from oracle.targets import kernels_in
from oracle.targets.flashinfer.common import release

VERSION = release.version
globals().update(kernels_in(__name__))
