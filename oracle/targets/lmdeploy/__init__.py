"""The Triton kernels of lmdeploy's PyTorch engine, called as its CUDA backend calls them.

docs/engines/lmdeploy.md gives the reason for each declaration.
"""

from oracle.targets import kernels_in
from oracle.targets.lmdeploy.common import release

VERSION = release.version
globals().update(kernels_in(__name__))
