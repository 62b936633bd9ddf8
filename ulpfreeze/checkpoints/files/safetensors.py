"""safetensors files. The library's own reader copies, and cannot give NumPy bf16 or fp8."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

from ulpfreeze.checkpoints.files.tensor import Block, Extent
from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.reading import check_header, parse_json

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_safetensors(path: Path, file: BinaryIO) -> StateDict:
    size = os.fstat(file.fileno()).st_size
    length = int.from_bytes(file.read(8), "little")
    check_header(path, length)
    if 8 + length > size:
        raise ValueError("its header runs past the end of the file")
    block = Block(path, 8 + length, size - 8 - length)
    contents = parse_json(path, file.read(length))
    contents.setdefault("__metadata__", None)  # its presence also marks the order as lost
    for name, entry in contents.items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in _DTYPES:
            raise InputError(
                f"{path} stores {name!r} as {entry['dtype']!r}, which cannot be read. "
                "Give the run's float32 checkpoint."
            )
        start, end = entry["data_offsets"]
        extent = Extent(block, start, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
        extent.check()
        if end - start != extent.span():
            raise ValueError(f"the bytes of {name!r} do not fit its shape")
        contents[name] = extent.as_lazy()
    return contents
