"""A recording of a model whose parameters are split among the ranks."""

from __future__ import annotations

import itertools
import secrets
import sys
from collections.abc import Collection
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import FORMATS
from ulpfreeze.live.gather import Gatherer
from ulpfreeze.live.recording import Recording
from ulpfreeze.ranks import shards
from ulpfreeze.ranks.collectives import Hosts
from ulpfreeze.ranks.counting import Portion, ShardCounter
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.stream import tracing
from ulpfreeze.stream.chunks import Chunk, Scope, Trajectory
from ulpfreeze.stream.sampler import Batcher, Frame, Sample
from ulpfreeze.stream.trace import Trace, checksum

_BATCH = 32  # steps whose coordinates travel together,
_BATCH_VALUES = 1 << 24  # unless they would be more than this
_ROWS = ("before", "after", "has_gradient")


class ShardedRecording(Recording):
    """Each rank follows its own part of the sample. `_trace` holds that part; `_file` the whole."""

    def _start(self) -> None:
        holders = shards.Holders.of(self._parameters)
        # The parameters are let go at the end, and these are all that `_refuse` needs of them.
        named = dict(zip(self._header.sample.shapes, self._parameters, strict=True))
        self._split = [name for name, p in named.items() if shards.split_axes(p)]
        self._cut = {
            block: [name for name, p in named.items() if shards.cuts_blocks(p, block)]
            for block in {fmt.block for fmt in (*FORMATS.values(), *self._options.formats)}
        }
        self._refuse(self._options, self._header.sample.shapes)
        self._hosts = hosts = Hosts.of(holders.ranks)
        self._name = hosts.from_first(secrets.token_hex)  # the store outlives a restarted job
        self._handling = sys.exc_info()[1]
        own = checksum(np.frombuffer(self._header.to_bytes() + repr(self._options).encode(), "B"))
        if len(set(hosts.gather(own))) > 1:
            raise InputError("the ranks differ: give record() the same arguments on each of them")
        self._file: Trace | None = None
        path, header = hosts.from_first(self._open_file)
        self._path = Path(path) if path else None
        self._header = header = tracing.header_from(header.tobytes())

        sample, group = header.sample, header.sample.group
        self._positions, edges = [], []
        for name, p, counted in zip(sample.shapes, self._parameters, holders.counted, strict=True):
            held, positions = shards.stretch(p) if counted else range(0), sample.positions(name)
            ends = held.start, held.stop
            first, last = ends if positions is None else np.searchsorted(positions, ends)
            if positions is None:
                self._positions.append(None if held else np.zeros(0, np.int64))
            else:
                self._positions.append(positions[first:last] - held.start)
            edges.append((first, last))
        self._portion = own_portion = Portion(*(np.array(edges).T + group.spans.start))
        self._portions = [Portion(*pair) for pair in hosts.gather(astuple(own_portion))]
        lengths = [*(own_portion.end - own_portion.start).tolist(), 1]
        shapes: Any = {str(i): (length,) for i, length in enumerate(lengths)}
        self._own_sample = Sample(shapes, dict.fromkeys(shapes))

        self._trace = None if self._path else self._spool(replace(header, sample=self._own_sample))
        self._batcher = Batcher(self._own_sample, shapes)
        self._counter = self._counter_for(self._options, Scope())
        self._replay = self._counter.whole
        self._batch = max(1, min(_BATCH, _BATCH_VALUES // group.width))
        self._unsent: list[Frame] = []
        self._calls = self._shipped = self._missed = self._complete = 0

    def _open_file(self) -> tuple[str, np.ndarray]:
        if self._path:
            self._file = tracing.open_trace(self._path, self._header)
        header = self._file.header if self._file else self._header
        return str(self._path or ""), np.frombuffer(header.to_bytes(), np.uint8)

    def _refuse(self, options: Options, names: Collection[str]) -> None:
        """A scale that depends on another rank's coordinates would need them at every step."""
        for fmt in () if self._header.stored else options.formats:
            shared = self._split if fmt.scaled else self._cut.get(fmt.block, self._split)
            if name := next((name for name in shared if name in names), None):
                raise InputError(
                    f"{fmt.name} gives {name!r} a scale that spans several ranks, so they cannot "
                    "count it apart: record another format with path=, and predict this one "
                    "from the trace"
                )

    def _counter_for(self, options: Options, scope: Scope) -> ShardCounter:
        header, left_out = self._header, dict(self._header.left_out)
        shapes = scope.select(header.sample.shapes, left_out)
        trajectory = Trajectory(shapes, (), None, left_out, self._notes, header.stored)
        group, _ = header.sample.group.subset(shapes)
        return ShardCounter(self._hosts, trajectory, group, self._portions, self._portion, options)

    def close(self) -> None:
        # A rank that is leaving with an exception must not wait for the others.
        raising = sys.exc_info()[1] not in (None, self._handling)
        if self._gatherer is not None and self._hosts.connected and not raising:
            self._catch_up(advice=True)
        super().close()
        self._end_file()
        if self._unsent and self._hosts.leads and not raising:
            self._warn(
                f"{self._path} lacks the last {len(self._unsent)} steps: close the recording "
                "before destroy_process_group()."
            )
        self._unsent = []

    def _end_file(self) -> None:
        if file := getattr(self, "_file", None):
            file.file.close()
        self._file = None

    def __del__(self) -> None:
        super().__del__()
        self._end_file()

    def _make_gatherer(self) -> Gatherer:
        spare = torch.zeros(1, device=self._parameters[0].device)
        return Gatherer([*self._parameters, spare], [*self._positions, None], self._header)

    def _after(self) -> None:
        super()._after()
        self._calls += 1
        if self._path and self._calls - self._shipped >= self._batch:
            self._ship()

    def _saving(self) -> None:
        # One rank may well ask for the optimizer's state alone.
        if self._path and self._calls > max(self._shipped, self._missed) and self._hosts.connected:
            if self._hosts.meet(f"{self._name}/{self._calls}"):
                self._ship()
            else:
                self._missed = self._calls

    def _write(self, frame: Frame) -> None:
        if self._path:
            self._unsent.append(frame)
        else:
            super()._write(frame)

    def _add(self, chunk: Chunk) -> None:
        self._counter.add(chunk)

    def _ship(self) -> None:
        """Send the first rank the steps that the trace lacks."""
        self._collect(wait=True)
        frames, self._unsent, self._shipped = self._unsent, [], self._calls
        sent = self._hosts.gather([list(vars(f).values()) for f in frames], everywhere=False)
        if self._file is None:
            return
        if len({tuple(step for step, *_ in frames) for frames in sent}) > 1:
            self._warn(f"The ranks took different steps, so {self._path} stops; training goes on.")
            self._end_file()
            return
        for fields in zip(*sent, strict=True):
            parts = [Frame(*part) for part in fields]
            rows = [[getattr(part, name) for part in parts] for name in _ROWS]
            before, after, has_gradient = (None if r[0] is None else self._join(r) for r in rows)
            largest = np.max([part.largest[:-1] for part in parts], axis=0)
            whole = Frame(parts[0].step, parts[0].lr, before, after, largest, has_gradient)  # type: ignore[arg-type]
            if not self._append(self._file, whole):
                self._end_file()
                return

    def _join(self, parts: list[np.ndarray]) -> np.ndarray:
        row = np.empty(self._header.sample.group.width, parts[0].dtype)
        for portion, part in zip(self._portions, parts, strict=True):
            portion.paste(part, row)
        return row

    def _resume(self, weights: np.ndarray) -> int:
        counted, file = self._steps_counted(), self._file
        if not self._path:
            return counted or 0
        parts = self._hosts.gather(weights, everywhere=False)
        step = self._hosts.from_first(lambda: self._find_step(file, self._join(parts)))
        earlier = file.frames(below=step + 1) if file else iter(())

        def batch() -> list[Any]:
            return [list(vars(f).values()) for f in itertools.islice(earlier, self._batch)]

        while frames := self._hosts.from_first(batch):
            for frame in itertools.starmap(Frame, frames):
                rows = {name: getattr(frame, name) for name in _ROWS}
                own = {name: self._portion.cut(r) for name, r in rows.items() if r is not None}
                self._count(self._batcher.add(replace(frame, **own)))  # type: ignore[arg-type]
        return step

    def _catch_up(self, advice: bool = False) -> None:
        """Collective, unless the ranks have already exchanged everything."""
        if self._complete == self._calls:
            return
        super()._catch_up()
        if self._path:
            self._ship()
            # Once the first rank answers, every step is in the trace.
            self._cut_short = self._hosts.from_first(lambda: self._file is None)
        failure = self._counter.exchange(self._failure)
        if failure and not self._failure:
            self._fail(failure)
        if advice and not failure:
            self._counter.exchange_snapshots()
        if advice:
            self._complete = self._calls

    def _replay_again(self, options: Options, scope: Scope) -> Prediction:
        if self._path:
            return super()._replay_again(options, scope)
        self._refuse(options, scope.select(self._header.sample.shapes, {}))
        if not all(self._hosts.gather(self._trace is not None)):
            raise self._only_counts()
        assert self._trace is not None
        counter, failure = self._counter_for(options, scope), None
        batcher = Batcher(self._own_sample, self._own_sample.shapes)
        try:
            for frame in itertools.chain(self._trace.frames(), [None]):
                if chunk := batcher.add(frame) if frame else batcher.flush():
                    counter.add(chunk)
        except InputError as error:
            failure = error
        if failure := counter.exchange(failure):
            raise failure
        counter.exchange_snapshots()
        return counter.whole.result(options)
