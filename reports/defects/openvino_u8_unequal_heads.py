"""OpenVINO 2026.5.1 on a CPU: with the default u8 cache, decode fails if V's head is not K's size.

The heads are DeepSeek's: 192 lanes in K and 128 in V. Each query sees one key, so the output is
that key's value, within a step of the quantisation. A float32 cache is right. The last
third of the heads is wrong, in a batch with at least as many sequences as the plugin has threads.
"""

from _verdict import verdict

import numpy as np

from _openvino_op import VERSION, attend

random = np.random.default_rng(0)
k, v = random.normal(size=(2, 16, 192)), random.normal(size=(2, 16, 128))
errors = {kind: abs(attend(0 * k, k, v, [1, 1], kind) - v).max() for kind in ("f32", "u8")}
print(f"With a float32 cache the largest error is {errors['f32']:.2g}")
verdict(f"OpenVINO {VERSION}: the largest error with u8", errors["u8"], 0, np.ptp(v) / 255)
