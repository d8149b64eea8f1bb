"""An RMS norm under `triton.autotune`, with lists of configurations that are right and wrong."""

import torch
import triton
import triton.language as tl

import oracle

NORM = oracle.kernel("rms_norm", head_sizes=[48], dtypes=["float32"], assumes=["dense_inputs"])


@triton.jit
def norm(x, weight, width, eps, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 512)
    lane = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * width + lane
    values = tl.load(row, lane < width, other=0.0)
    normed = values * tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(row, normed * tl.load(weight + lane, lane < width), lane < width)


def tuned(*blocks, **options):
    configs = [triton.Config({"BLOCK": block}, num_warps=1) for block in blocks]
    kernel = triton.autotune(configs, key=["width"], **options)(norm)

    def launch(x, weight, eps):
        out = torch.clone(x)
        kernel[(len(x),)](out, weight, x.shape[1], eps)
        return out

    return NORM(launch)


def wide_enough(configs, named, **_):
    return [each for each in configs if each.kwargs["BLOCK"] >= named["width"]]


right = tuned(
    32, 64, 128, 512, restore_value=["x"], prune_configs_by={"early_config_prune": wide_enough}
)
too_narrow = tuned(64, 32, 128, restore_value=["x"])
not_restored = tuned(64, 128)
