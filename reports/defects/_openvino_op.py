"""OpenVINO's PagedAttention op on the CPU, called once on NumPy arrays."""

import sys

import numpy as np

sys.modules["openvino.tools.ovc"] = None  # it sends telemetry
import openvino as ov  # noqa: E402
from openvino import opset13 as opset  # noqa: E402

VERSION = ov.__version__.partition("-")[0]


def attend(q, k, v, lengths, cache_type, window=0, slopes=()):
    """New sequences of these lengths, each in one page. q, k and v are [tokens, heads, head]."""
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
    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": cache_type}
    settings["INFERENCE_NUM_THREADS"] = 1
    model = ov.Core().compile_model(ov.Model([op.output(0)], inputs), "CPU", settings)
    caches = []
    for port in model.inputs[3:5]:  # the plugin has chosen their shapes
        page = [each.get_length() for each in list(port.partial_shape)[1:]]
        caches.append(np.zeros([len(lengths), *page], port.element_type.to_dtype()))
    return model([*rows, *caches, *batch])[0].reshape(len(q), q.shape[1], -1)
