"""The trace file: a header, then one frame a step, only appended. See docs/recording.md."""

from __future__ import annotations

import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.stream.chunks import Storage, Trajectory
from ulpfreeze.stream.frames import Batcher, Frame, Sample
from ulpfreeze.stream.tensor_names import Scope

MAGIC = b"ULPTRACE"
VERSION = 1
_START = struct.Struct("<8sIII")  # magic, version, the header's length and CRC
_FRAME = struct.Struct("<qdIIII")  # step, lr, has `before`; CRCs of before, after and the rest
_CRC = struct.Struct("<I")
_HEAD = _FRAME.size + _CRC.size


@dataclass(frozen=True)
class Header:
    sample: Sample
    dtype: str
    left_out: dict[str, str]
    storage: Storage | None  # None for an fp32 reference

    def to_bytes(self) -> bytes:
        tensors = [
            {"name": name, "shape": shape, "blocks": None if starts is None else starts.tolist()}
            for (name, shape), starts in zip(
                self.sample.shapes.items(), self.sample.starts.values(), strict=True
            )
        ]
        fields = {"dtype": self.dtype, "left_out": self.left_out, "stored": self.storage}
        text = json.dumps({"tensors": tensors, **fields}).encode()
        return _START.pack(MAGIC, VERSION, len(text), zlib.crc32(text)) + text

    @classmethod
    def from_text(cls, text: bytes) -> Header:
        fields = json.loads(text)
        shapes = {str(t["name"]): tuple(map(int, t["shape"])) for t in fields["tensors"]}
        starts = {
            str(t["name"]): None
            if t["blocks"] is None
            else np.array(t["blocks"], np.int64, ndmin=1)
            for t in fields["tensors"]
        }
        # The kernels trust these numbers.
        if fields["dtype"] not in ("float32", "float64") or not shapes:
            raise ValueError("no usable tensors")
        for name, shape in shapes.items():
            size, blocks = math.prod(shape), starts[name]
            if min(shape, default=1) < 1 or size >= 1 << 40:
                raise ValueError("an impossible shape")
            if blocks is not None and not (shape and 0 <= blocks.min() <= blocks.max() < size):
                raise ValueError("a block outside its tensor")
        storage = fields["stored"] and Storage(str(fields["stored"][0]), str(fields["stored"][1]))
        return cls(Sample(shapes, starts), fields["dtype"], dict(fields["left_out"]), storage)


class Entry(NamedTuple):
    step: int
    lr: float
    has_before: int
    before_crc: int
    after_crc: int
    rest_crc: int
    offset: int


def is_trace(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def checksum(row: np.ndarray) -> int:
    return zlib.crc32(row.data)


class Trace:
    """An open, unbuffered trace file. A frame replaces any earlier one of its step or later."""

    def __init__(self, file: BinaryIO, name: str, new: Header | None = None) -> None:
        """Reads the index; or, given `new` and an empty file, starts it."""
        self.file, self.name = file, name
        self.entries: list[Entry] = []
        size = file.seek(0, os.SEEK_END)
        if new is not None and not size:
            self.header, self.end = new, 0
            self._write(new.to_bytes())
        else:
            self.header, self.end = self._read_header(size)
        group = self.header.sample.group
        self._dtype = np.dtype(self.header.dtype).newbyteorder("<")
        self._row = group.width * self._dtype.itemsize
        self._largest = len(group.names) * self._dtype.itemsize
        self._rest = self._largest + (-(-group.width // 8) if self.header.storage else 0)
        self._scan(size)
        self._previous: np.ndarray | None = None

    def _read(self, offset: int, size: int) -> np.ndarray:
        data, done = np.empty(size, np.uint8), 0
        self.file.seek(offset)
        while done < size and (count := self.file.readinto(data.data[done:])):  # type: ignore[attr-defined]
            done += count
        return data[:done]

    def _write(self, *parts: bytes | memoryview) -> None:
        self.file.seek(self.end)
        for part in parts:
            view = memoryview(part).cast("B")
            while view:
                view = view[self.file.write(view) :]
        self.end = self.file.tell()

    def _read_header(self, size: int) -> tuple[Header, int]:
        start = self._read(0, _START.size).tobytes()
        if not start.startswith(MAGIC):
            raise InputError(f"{self.name} is not a trace: choose another path")
        try:
            _, version, length, crc = _START.unpack(start)
            if version <= VERSION:
                text = self._read(_START.size, min(length, size)).tobytes()
                if zlib.crc32(text) != crc:
                    raise ValueError("cut short or altered")
                return Header.from_text(text), _START.size + length
        except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError) as e:
            raise InputError(f"{self.name} has a damaged header ({e}): copy it again") from None
        raise InputError(f"{self.name} is a version {version} trace: upgrade ulpfreeze to read it")

    def _scan(self, size: int) -> None:
        while self.end + _HEAD <= size:
            head = self._read(self.end, _HEAD).tobytes()
            if _CRC.pack(zlib.crc32(head[: _FRAME.size])) != head[_FRAME.size :]:
                if any(head) or self._read(self.end, min(size - self.end, 1 << 26)).any():
                    raise self._damaged()
                return  # a power cut can leave zeros at the end
            entry = Entry._make((*_FRAME.unpack(head[: _FRAME.size]), self.end + _HEAD))
            end = entry.offset + self._row * (2 if entry.has_before else 1) + self._rest
            if end > size:  # the writer was killed within this frame
                return
            self._enter(entry)
            self.end = end

    def _enter(self, entry: Entry) -> None:
        while self.entries and self.entries[-1].step >= entry.step:
            self.entries.pop()
        self.entries.append(entry)

    def _damaged(self, step: int | None = None) -> InputError:
        place = f"at step {step}" if step else f"at byte {self.end}"
        return InputError(f"{self.name} is damaged {place}: copy it again, or record the run anew")

    def append(self, frame: Frame) -> None:
        before, after = (np.asarray(row, self._dtype) for row in (frame.before, frame.after))
        follows = self._previous is not None and np.array_equal(before, self._previous)
        if self._previous is None:
            self.file.truncate(self.end)  # a frame that a kill cut short
        rest = frame.largest.astype(self._dtype).tobytes()
        if frame.has_gradient is not None:
            rest += np.packbits(frame.has_gradient).tobytes()
        before_crc = self.entries[-1].after_crc if follows else checksum(before)
        fields = (frame.step, frame.lr, not follows, before_crc, checksum(after), zlib.crc32(rest))
        head, entry = _FRAME.pack(*fields), Entry._make((*fields, self.end + _HEAD))
        rows = (after.data,) if follows else (before.data, after.data)
        self._write(head + _CRC.pack(zlib.crc32(head)), *rows, rest)
        self._enter(entry)
        self._previous = after

    def frames(self, below: float = math.inf) -> Iterator[Frame]:
        after, width = np.empty(0), self.header.sample.group.width
        for entry in [entry for entry in self.entries if entry.step < below]:
            before, at = after, entry.offset
            if entry.has_before:
                before = self._checked(at, self._row, entry.before_crc, entry).view(self._dtype)
                at += self._row
            elif not before.size:
                raise self._damaged(entry.step)
            after = self._checked(at, self._row, entry.after_crc, entry).view(self._dtype)
            rest = self._checked(at + self._row, self._rest, entry.rest_crc, entry)
            largest, flags = rest[: self._largest].view(self._dtype), rest[self._largest :]
            has_gradient = np.unpackbits(flags, count=width).view(bool) if flags.size else None
            yield Frame(entry.step, entry.lr, before, after, largest, has_gradient)

    def _checked(self, offset: int, size: int, crc: int, entry: Entry) -> np.ndarray:
        data = self._read(offset, size)
        if len(data) < size or checksum(data) != crc:
            raise self._damaged(entry.step)
        return data

    def trajectory(self, scope: Scope) -> Trajectory:
        if not self.entries:
            raise InputError(f"{self.name} holds no steps yet: let the run take one")
        header, left_out = self.header, dict(self.header.left_out)
        shapes = scope.select(header.sample.shapes, left_out)

        return Trajectory(
            shapes,
            Batcher(header.sample, shapes).chunks(self.frames()),
            len(self.entries),
            left_out,
            storage=header.storage,
            where=lambda step: f"{self.name}, step {step}",
        )
