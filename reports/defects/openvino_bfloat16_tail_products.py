"""OpenVINO 2026.5.1 with AVX-512: a bfloat16 decode rounds the products of a head's last lanes.

Two keys have the values 0 and 1, and one lane of 15 in q meets 17.125 and 17 in them. The logits
are 256.875 and 255. In the lanes that vectors of 16 leave over, bfloat16 makes the first 256.
"""

from _verdict import verdict

import numpy as np

from _openvino_op import VERSION, attend


def output(lane):
    q, k, v = np.zeros((3, 2, 1, 120))
    q[..., lane], k[:, 0, lane], v[1] = 15, (17.125, 17), 1
    return attend(q, k, v, [2], "bf16", decode=True)[0, 0, 0]


print(f"With lane 111 the output is {output(111):.6g}")
verdict(f"OpenVINO {VERSION}: the output with lane 112", output(112), 1 / (1 + np.exp(1.875)))
