"""OpenVINO 2026.5.1 on a CPU: a sliding window switches ALiBi off, however wide it is.

Two keys have the values 0 and 1, and q = 0. A slope of 1 gives the second the weight e / (1 + e).
"""

from _verdict import verdict

import numpy as np

from _openvino_op import VERSION, attend

q, v = np.zeros((2, 1, 32)), np.zeros((2, 1, 32))
v[1] = 1
plain, windowed = (attend(q, q, v, [2], "f32", window, [1.0])[1, 0, 0] for window in (0, 4096))
print(f"Without a window the output is {plain:.6g}")
verdict(f"OpenVINO {VERSION}: the output under a window of 4,096", windowed, np.e / (1 + np.e))
