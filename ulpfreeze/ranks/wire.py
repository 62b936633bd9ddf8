"""Plain data as bytes: JSON, with arrays after it. Reading runs no code."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

_ALIGN = 8


def pack(value: Any) -> bytes:
    """For JSON's types, tuples, dicts with any keys, and numeric arrays."""
    buffers: list[bytes] = []

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            if x.dtype.kind not in "biuf":
                raise TypeError(f"an array of {x.dtype} cannot be sent")
            buffers.append(x.tobytes() + bytes(-x.nbytes % _ALIGN))
            return {"array": [x.dtype.str, x.shape]}
        if isinstance(x, dict):
            return {"dict": [[plain(key), plain(item)] for key, item in x.items()]}
        if isinstance(x, tuple):
            return {"tuple": [plain(item) for item in x]}
        if isinstance(x, list):
            return [plain(item) for item in x]
        return x.item() if isinstance(x, np.generic) else x

    text = json.dumps(plain(value)).encode()
    text += b" " * (-len(text) % _ALIGN)
    return b"".join([len(text).to_bytes(_ALIGN, "little"), text, *buffers])


def unpack(data: bytes) -> Any:
    at = _ALIGN + int.from_bytes(data[:_ALIGN], "little")

    def build(x: Any) -> Any:
        nonlocal at
        if isinstance(x, list):
            return [build(item) for item in x]
        if not isinstance(x, dict):
            return x
        ((kind, content),) = x.items()
        if kind == "array":
            array = np.frombuffer(data, content[0], math.prod(content[1]), at).reshape(content[1])
            at += array.nbytes + -array.nbytes % _ALIGN
            return array.copy()
        return dict(build(content)) if kind == "dict" else tuple(build(content))

    return build(json.loads(data[_ALIGN:at]))
