"""The safetensors format. It is spelt out here since a worker has only torch and NumPy."""

from __future__ import annotations

import json
from collections.abc import Mapping

import torch
from torch import Tensor

_CODES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def encode(tensors: Mapping[str, Tensor]) -> bytes:
    """The header's length, the header, and then the tensors: the widest first, to align them."""
    header, parts, end = {}, [], 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        dense = tensor.clone(memory_format=torch.contiguous_format).flatten()
        parts.append(dense.view(torch.uint8).numpy().data)
        start, end = end, end + tensor.nbytes
        code = _CODES[tensor.dtype]
        header[name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *parts])


def decode(data: bytes) -> dict[str, Tensor]:
    """Raises `ValueError` unless these are the bytes of tensors that have elements."""
    body = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(data[8:body])
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            raw = bytearray(memoryview(data)[body + start : body + end])
            flat = torch.frombuffer(raw, dtype=_DTYPES[entry["dtype"]])
            tensors[name] = flat.reshape(entry["shape"])
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(repr(error)) from None
    return tensors
