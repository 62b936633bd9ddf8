"""The trace file: a header, then one appended frame for each step. See docs/files.md."""

import gc
import itertools
import json
import math
import os
import shutil
import struct
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np

from ulpfreeze.errors import InputError
from ulpfreeze.rules.base import Footprint
from ulpfreeze.stream.chunks import Storage, Trajectory
from ulpfreeze.stream.frames import Batcher, Frame, Sample
from ulpfreeze.stream.running_stats import RunningStats
from ulpfreeze.stream.tensor_names import Scope, unwrapped
from ulpfreeze.support.arrays import Shape, StateDict
from ulpfreeze.support.files import write_atomically

MAGIC = b"ULPTRACE"
VERSION = 1
_FILE_START = struct.Struct("<8sIII")  # magic, version, the header's length and CRC
_FRAME = struct.Struct("<qdIIII")  # step, lr, flags; CRCs of before, after and the rest
_CRC = struct.Struct("<I")
_FRAME_HEAD_SIZE = _FRAME.size + _CRC.size
# A frame's flags. With either, it stores the weights before its step too; with 0, those are the
# previous frame's weights after its step.
_WITH_BEFORE, _WITH_MORE_GROUPS = 1, 3
MORE_GROUPS = "Parameter groups added after the recording began are not recorded."
_LOCKED: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


@dataclass(frozen=True)
class Header:
    sample: Sample
    dtype: str
    left_out: dict[str, str]
    storage: Storage | None  # None for an fp32 reference
    footprint: Footprint = field(default_factory=Footprint)
    running_stats: tuple[RunningStats, ...] = ()  # when the trace began

    def to_bytes(self) -> bytes:
        shapes, starts = self.sample.shapes, self.sample.starts
        blocks = {n: None if at is None else at.tolist() for n, at in starts.items()}
        tensors = [{"name": n, "shape": s, "blocks": blocks[n]} for n, s in shapes.items()]
        fields: StateDict = {"dtype": self.dtype, "left_out": self.left_out, "stored": self.storage}
        fields |= {"footprint": astuple(self.footprint), "running_stats": self.running_stats}
        text = json.dumps({"tensors": tensors, **fields}).encode()
        return _FILE_START.pack(MAGIC, VERSION, len(text), zlib.crc32(text)) + text

    @classmethod
    def from_text(cls, text: bytes) -> Self:
        fields = json.loads(text)
        shapes = {str(t["name"]): tuple(map(int, t["shape"])) for t in fields["tensors"]}
        starts = {str(t["name"]): t["blocks"] for t in fields["tensors"]}
        starts |= {n: np.array(at, np.int64, ndmin=1) for n, at in starts.items() if at is not None}
        # The kernels trust these numbers.
        if fields["dtype"] not in ("float32", "float64") or not shapes:
            raise ValueError("no usable tensors")
        for name, shape in shapes.items():
            size, blocks = math.prod(shape), starts[name]
            if min(shape, default=1) < 1 or size >= 1 << 40:
                raise ValueError("an impossible shape")
            if blocks is not None and not (shape and 0 <= blocks.min() <= blocks.max() < size):
                raise ValueError("a block outside its tensor")
        stored = fields["stored"]
        storage = Storage(str(stored[0]), str(stored[1])) if stored else None
        values, eight_bit, is_adamw = fields.get("footprint") or astuple(Footprint())
        is_adamw = None if is_adamw is None else bool(is_adamw)
        footprint = Footprint(int(values), bool(eight_bit), is_adamw)
        left_out = dict(fields["left_out"])
        stats = tuple(map(RunningStats.from_json, fields.get("running_stats", ())))
        return cls(Sample(shapes, starts), fields["dtype"], left_out, storage, footprint, stats)


class Entry(NamedTuple):
    """A frame's entry in the index: its fixed fields, and the offset of its data in the file."""

    step: int
    lr: float
    flags: int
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
        """Read the file's index. Given `new` and an empty file, write that header instead."""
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
        self._row_bytes = group.width * self._dtype.itemsize
        self._largest_bytes = len(group.names) * self._dtype.itemsize
        # After the weights come each tensor's largest magnitude and, from a low-precision run, one
        # has-gradient bit for each weight.
        self._rest_bytes = self._largest_bytes + (
            -(-group.width // 8) if self.header.storage else 0
        )
        self._first_frame = self.end
        self._scan(size)
        self._ends_in_partial_frame = self.end < size
        # The frames that were in the file when it was opened, until `set_aside` copies them.
        self._earlier_end = self.end
        self._earlier_lrs = {entry.step: entry.lr for entry in self.entries}
        self._previous: np.ndarray | None = None

    def _read(self, offset: int, size: int) -> np.ndarray:
        data, done = np.empty(size, np.uint8), 0
        self.file.seek(offset)
        while done < size and (count := self.file.readinto(data.data[done:])):  # type: ignore[attr-defined]
            done += count
        return data[:done]

    def _write(self, *buffers: bytes | memoryview) -> None:
        self.file.seek(self.end)
        for buffer in buffers:
            view = memoryview(buffer).cast("B")
            while view:
                view = view[self.file.write(view) :]
        self.end = self.file.tell()

    def _read_header(self, size: int) -> tuple[Header, int]:
        start = self._read(0, _FILE_START.size).tobytes()
        if not start.startswith(MAGIC):
            raise InputError(f"{self.name} is not a trace: choose another path")
        try:
            _, version, length, crc = _FILE_START.unpack(start)
            if version <= VERSION:
                text = self._read(_FILE_START.size, min(length, size)).tobytes()
                if zlib.crc32(text) != crc:
                    raise ValueError("cut short or altered")
                return Header.from_text(text), _FILE_START.size + length
        except (struct.error, ValueError, KeyError, TypeError, OverflowError, RecursionError) as e:
            raise InputError(f"{self.name} has a damaged header ({e}): copy it again") from None
        raise InputError(f"{self.name} is a version {version} trace: upgrade ulpfreeze to read it")

    def _scan(self, size: int) -> None:
        while self.end + _FRAME_HEAD_SIZE <= size:
            head = self._read(self.end, _FRAME_HEAD_SIZE).tobytes()
            if _CRC.pack(zlib.crc32(head[: _FRAME.size])) != head[_FRAME.size :]:
                if any(head) or self._read(self.end, min(size - self.end, 1 << 26)).any():
                    raise self._damage_error()
                return  # a power cut can leave zeros at the end
            entry = Entry._make((*_FRAME.unpack(head[: _FRAME.size]), self.end + _FRAME_HEAD_SIZE))
            end = entry.offset + self._row_bytes * (2 if entry.flags else 1) + self._rest_bytes
            if end > size:  # the writer was killed within this frame
                return
            self._add_entry(entry)
            self.end = end

    def _add_entry(self, entry: Entry) -> None:
        while self.entries and self.entries[-1].step >= entry.step:
            self.entries.pop()
        self.entries.append(entry)

    def _damage_error(self, step: int | None = None) -> InputError:
        place = f"at step {step}" if step else f"at byte {self.end}"
        return InputError(f"{self.name} is damaged {place}: copy it again, or record the run again")

    def _has_more_groups(self) -> bool:
        return any(entry.flags == _WITH_MORE_GROUPS for entry in reversed(self.entries))

    def contradicts(self, frame: Frame) -> bool:
        """Return True if the file had this step at another learning rate, so from another run."""
        lr = self._earlier_lrs.get(frame.step, math.nan)
        return abs(lr - frame.lr) > 1e-6 * lr

    def set_aside(self) -> Path | None:
        """Copy an earlier run's frames to a new file and return its path; None if it left none."""
        if not self._earlier_lrs:
            return None
        path = Path(self.name)
        names = (path.with_stem(f"{path.stem}.earlier-{n}") for n in itertools.count(1))
        copy = next(name for name in names if not name.exists())
        shutil.copyfile(path, copy)
        os.truncate(copy, self._earlier_end)  # frames are only appended, so the earlier come first
        self._earlier_end, self._earlier_lrs = 0, {}
        return copy

    def clear(self, truncate: bool) -> None:
        self.entries, self.end = [], self._first_frame
        if truncate:
            self.file.truncate(self.end)

    def append(self, frame: Frame) -> None:
        before, after = (np.asarray(row, self._dtype) for row in (frame.before, frame.after))
        continues_previous = self._previous is not None and np.array_equal(before, self._previous)
        flags = 0 if continues_previous else _WITH_BEFORE
        if frame.more_groups and not self._has_more_groups():
            continues_previous, flags = False, _WITH_MORE_GROUPS
        if self._previous is None:
            self.file.truncate(self.end)  # drop a partial frame that a killed run left
            self._ends_in_partial_frame = False
        rest = frame.largest.astype(self._dtype).tobytes()
        if frame.has_gradient is not None:
            rest += np.packbits(frame.has_gradient).tobytes()
        before_crc = self.entries[-1].after_crc if continues_previous else checksum(before)
        fields = (frame.step, frame.lr, flags, before_crc, checksum(after), zlib.crc32(rest))
        head, entry = _FRAME.pack(*fields), Entry._make((*fields, self.end + _FRAME_HEAD_SIZE))
        rows = (after.data,) if continues_previous else (before.data, after.data)
        self._write(head + _CRC.pack(zlib.crc32(head)), *rows, rest)
        self._add_entry(entry)
        self._previous = after

    def frames(self, below: float = math.inf) -> Iterator[Frame]:
        after, width = np.empty(0), self.header.sample.group.width
        for entry in [entry for entry in self.entries if entry.step < below]:
            before, offset = after, entry.offset
            if entry.flags:
                before = self._read_checked(offset, self._row_bytes, entry.before_crc, entry).view(
                    self._dtype
                )
                offset += self._row_bytes
            elif not before.size:
                raise self._damage_error(entry.step)
            after = self._read_checked(offset, self._row_bytes, entry.after_crc, entry).view(
                self._dtype
            )
            rest = self._read_checked(
                offset + self._row_bytes, self._rest_bytes, entry.rest_crc, entry
            )
            largest, mask = (
                rest[: self._largest_bytes].view(self._dtype),
                rest[self._largest_bytes :],
            )
            has_gradient = np.unpackbits(mask, count=width).view(bool) if mask.size else None
            yield Frame(entry.step, entry.lr, before, after, largest, has_gradient)

    def _read_checked(self, offset: int, size: int, crc: int, entry: Entry) -> np.ndarray:
        data = self._read(offset, size)
        if len(data) < size or checksum(data) != crc:
            raise self._damage_error(entry.step)
        return data

    def trajectory(self, scope: Scope) -> Trajectory:
        if not self.entries:
            raise InputError(f"{self.name} holds no steps yet: wait until the run has taken one")
        header, left_out = self.header, dict(self.header.left_out)
        shapes = scope.select(header.sample.shapes, left_out)
        chunks = Batcher(header.sample, shapes).chunks(self.frames())
        trajectory = Trajectory(shapes, chunks, len(self.entries), left_out, storage=header.storage)
        if self._ends_in_partial_frame:
            trajectory.notes.append(
                f"The trace ends partway through the step after {self.entries[-1].step:,}: its run "
                "was killed or is still going, or the copy is cut short."
            )
        if self._has_more_groups():
            trajectory.notes.append(MORE_GROUPS)
        return replace(
            trajectory, footprint=header.footprint, where=lambda step: f"{self.name}, step {step}"
        )


def open_trace(path: Path, header: Header) -> Trace:
    """Open a trace for writing: a new one with `header`, or an existing one of the same tensors."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or not path.stat().st_size:
            write_atomically(path, header.to_bytes())  # so that a kill cannot leave half a header
        file = open(path, "r+b", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from None
    return _open_matching(file, path, header, lock=True)


def peek_trace(path: Path, header: Header) -> Trace | None:
    """Open the trace that another rank writes, read-only; None if this rank cannot see it."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return None
        file = open(path, "rb", buffering=0)  # noqa: SIM115
    except OSError:
        return None
    return _open_matching(file, path, header, lock=False)


def find_step(trace: Trace, weights_crc: int, counted: int | None) -> int:
    """Return the number of steps already taken, by finding the weights' checksum in the trace.

    `counted` is the optimizer's own step count, if it has one.
    """
    steps = {e.step for e in trace.entries if e.after_crc == weights_crc}
    steps |= {e.step - 1 for e in trace.entries if e.before_crc == weights_crc}
    if steps:
        # Idle steps leave several equal states, and only the optimizer's count tells which.
        return min(steps, key=lambda step: abs(step - (counted or 0)))
    if counted is not None and counted > trace.entries[-1].step:
        return counted
    raise InputError(
        f"{trace.name} is the trace of another run, since none of its steps has these "
        "weights: choose a new path, or load the run's checkpoint first"
    )


def _open_matching(file: BinaryIO, path: Path, new: Header, lock: bool) -> Trace:
    try:
        if lock and not _lock(file):
            gc.collect()  # the holder may be a recording that was dropped unclosed
            if not _lock(file):
                raise InputError(
                    f"another run is writing {path}: choose another path, or close() the "
                    "earlier recording"
                )
        trace = Trace(file, str(path))
        if not same_tensors(trace.header, new):
            raise InputError(
                f"{path} is the trace of other tensors or another precision: choose a new path"
            )
    except BaseException:
        file.close()
        raise
    return trace


def same_tensors(old: Header, new: Header) -> bool:
    stored_alike = (old.dtype, old.storage) == (new.dtype, new.storage)
    return stored_alike and _plain_shapes(old) == _plain_shapes(new)


def _plain_shapes(header: Header) -> list[tuple[str, Shape]]:
    """Return names and shapes without wrapper prefixes, which a version 1 trace may hold."""
    shapes = header.sample.shapes
    return [(plain, shapes[name]) for name, plain in unwrapped(shapes).items()]


def _lock(file: BinaryIO) -> bool:
    """Lock the file against a second writer, where locks exist. Return False if it is taken.

    flock ties the lock to this open file. With lockf, any close in the process would release it.
    """
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except (ImportError, OSError):
        return True
    _LOCKED.add(file)
    return True


def _close_locked_files() -> None:
    """Close traces in a forked child, or a data loader that outlives the run keeps the lock."""
    for file in list(_LOCKED):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_locked_files)
