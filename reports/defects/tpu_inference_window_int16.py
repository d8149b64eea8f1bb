"""tpu-inference 0.32.0: ragged attention v3 adds the window to positions in int16, which wraps.

On a v6e or later, with bfloat16 queries and a table of up to 32,767 tokens, the keys from position
32,768 - window on are hidden. Here the window is 32,760, so of 32 keys only the first 8 count.

UNCONFIRMED: seen only in an interpreter that `oracle.runtimes.pallas_repair` has patched, standing
in for a v6e. On a TPU the script uses no oracle code. Give it the folder of the unzipped wheel.
"""

from _verdict import verdict

import jax
from jax.experimental.pallas import tpu as pltpu

from _tpu_inference_v3 import BLOCKS, one_prefill, v3

if jax.default_backend() != "tpu":
    from oracle.runtimes import pallas_repair

    pallas_repair.apply()
    pltpu.set_tpu_interpret_mode()
    v3.get_tpu_version = lambda: 6

out, _ = v3.ragged_paged_attention(*one_prefill(), sliding_window=32_760, **BLOCKS)
verdict("The last query's mean of 16 zeros and 16 ones", out[31, 0, 0], 0.5)
