"""OpenVINO's PagedAttention op on the CPU, called on NumPy arrays."""

import sys

import numpy as np

sys.modules["openvino.tools.ovc"] = None  # it sends telemetry
import openvino as ov  # noqa: E402
from openvino import opset13 as opset  # noqa: E402

VERSION = ov.__version__.partition("-")[0]


def attend(q, k, v, lengths, cache_type, window=0, slopes=(), decode=False):
    """New sequences of these lengths, each in one page. q, k and v are [tokens, heads, head].

    With `decode`, each sequence's last token then goes alone, and only those rows are returned.
    """
    rows = [each.reshape(len(q), -1).astype(np.float32) for each in (q, k, v)]
    inputs = [opset.parameter([-1, each.shape[1]], np.float32) for each in rows]
    inputs += [opset.parameter([-1] * 4, ov.Type.dynamic) for _ in "kv"]
    pages = np.arange(len(lengths) + 1, dtype=np.int32)
    batch = [0 * pages[1:], np.cumsum([0, *lengths], dtype=np.int32), pages[:-1], pages]
    inputs += [opset.parameter([-1], np.int32) for _ in batch]
    none, zero, empty = np.int32([]), np.int32(0), np.float32([])
    constants = [np.float32(1), np.int32(window), np.float32(slopes), np.int32(max(lengths))]
    constants += [none, none, none, empty, empty, zero, zero, empty.reshape(0, 0, 0, 0), zero]
    constants += [none, none, none, none, np.uint8([]), none]
    nodes = [*inputs, *map(opset.constant, constants)]
    op = ov.op._PagedAttentionExtension([each.output(0) for each in nodes])
    for name, each in (("k", k), ("v", v)):
        op.get_rt_info()[f"num_{name}_heads"] = each.shape[1]
        op.get_rt_info()[f"{name}_head_size"] = each.shape[2]
    settings = {"KV_CACHE_PRECISION": cache_type, "INFERENCE_NUM_THREADS": 1}
    settings["INFERENCE_PRECISION_HINT"] = "bf16" if cache_type == "bf16" else "f32"
    model = ov.Core().compile_model(ov.Model([op.output(0)], inputs), "CPU", settings)
    caches = []
    for port in model.inputs[3:5]:  # the plugin has chosen their shapes
        page = [each.get_length() for each in list(port.partial_shape)[1:]]
        caches.append(ov.Tensor(port.element_type, [len(lengths), *page]))
        caches[-1].data[:] = 0
    out = model([*rows, *caches, *batch])[0]
    if decode:
        last = [each[batch[1][1:] - 1] for each in rows]
        out = model([*last, *caches, np.int32(lengths) - 1, pages, *batch[2:]])[0]
    return out.reshape(len(out), q.shape[1], -1)
