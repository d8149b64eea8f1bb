"""The release of SGLang that is checked, and what its kernels' declarations share."""

import torch

from oracle.runtimes import releases
from oracle.runtimes.stand_ins.sglang import STUBS

release = releases.load("sglang", STUBS)

OPS = "sglang.kernels.ops"
FP8 = torch.float8_e4m3fn
DTYPES = ["bfloat16", "float16", "float32"]
CACHES = ["auto", FP8, torch.float8_e5m2]
