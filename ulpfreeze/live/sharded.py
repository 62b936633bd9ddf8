"""A recording of a model whose parameters are split among the ranks."""

import secrets
import sys
import zlib
from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import FORMATS
from ulpfreeze.live.hooks import Gatherer
from ulpfreeze.live.recording import Recording
from ulpfreeze.ranks import shards
from ulpfreeze.ranks.collectives import HostGroup, all_gather, gather, timed_barrier
from ulpfreeze.ranks.counting import Portion, ShardCounter
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.stream.chunks import Trajectory
from ulpfreeze.stream.frames import Batcher, Frame, Sample
from ulpfreeze.stream.tensor_names import Scope
from ulpfreeze.stream.trace import Header, Trace, open_trace
from ulpfreeze.support.arrays import Shape

_PATIENCE = 10.0  # seconds to wait for ranks that may never make the same call
_BATCH = 32  # steps whose coordinates travel together,
_BATCH_VALUES = 1 << 24  # unless they would be more than this
_ROWS = ("before", "after", "has_gradient")


class ShardedRecording(Recording):
    """Each rank follows its own part of the sample. Its `_trace` holds only that part."""

    _shared_trace: Trace | None = None  # the file at `path`, which only the first rank opens

    def _start(self) -> None:
        holders = shards.Holders.of(self._parameters)
        # `close` drops the parameters, and these are all that `_check_scales` needs of them.
        named = dict(zip(self._header.sample.shapes, self._parameters, strict=True))
        self._sharded = [name for name, p in named.items() if shards.is_sharded(p)]
        self._with_cut_blocks = {
            block: [name for name, p in named.items() if shards.cuts_blocks(p, block)]
            for block in {fmt.block for fmt in (*FORMATS.values(), *self._options.formats)}
        }
        self._check_scales(self._options, self._header.sample.shapes)
        self._hosts = hosts = HostGroup.of(holders.ranks)
        self._name = hosts.run_on_first(secrets.token_hex)  # the store outlives a restarted job
        self._outer_exception = sys.exc_info()[1]
        arguments = zlib.crc32(self._header.to_bytes() + repr(self._options).encode())
        if len(set(all_gather(arguments, hosts.group))) > 1:
            raise InputError("the ranks differ: give record() the same arguments on each of them")
        self._path, self._header = hosts.run_on_first(self._open_shared_trace)

        sample, group = self._header.sample, self._header.sample.group
        self._positions, edges = [], []
        for name, p, counted in zip(sample.shapes, self._parameters, holders.counted, strict=True):
            local_range = shards.local_range(p) if counted else range(0)
            start, end = local_range.start, local_range.stop
            if (positions := sample.positions(name)) is None:
                self._positions.append(None if local_range else np.zeros(0, np.int64))
            else:
                start, end = np.searchsorted(positions, [start, end])
                self._positions.append(positions[start:end] - local_range.start)
            edges.append((start, end))
        self._portion = portion = Portion(*(np.array(edges).T + group.spans.start))
        self._portions = all_gather(portion, hosts.group)
        lengths = [*(portion.end - portion.start).tolist(), 1]
        shapes: dict[str, Shape] = {str(i): (length,) for i, length in enumerate(lengths)}
        self._local_sample = Sample(shapes, dict.fromkeys(shapes))

        if not self._path:
            self._trace = self._temporary_trace(replace(self._header, sample=self._local_sample))
        self._batcher = Batcher(self._local_sample, shapes)
        self._shard_counter = self._counter_for(self._options, Scope())
        self._counter, self._add_chunk = self._shard_counter.whole, self._shard_counter.add
        self._batch = max(1, min(_BATCH, _BATCH_VALUES // group.width))
        self._unsent: list[Frame] = []
        self._calls = self._sent = self._missed = self._complete = 0

    def _open_shared_trace(self) -> tuple[Path | None, Header]:
        if self._path:
            self._shared_trace = open_trace(self._path, self._header)
        return self._path, self._shared_trace.header if self._shared_trace else self._header

    def _check_scales(self, options: Options, names: Collection[str]) -> None:
        """A scale that depends on another rank's coordinates would need them at every step."""
        if options.master:
            raise InputError("on a sharded model, record with path=, and predict that with master=")
        for fmt in () if self._header.storage else options.formats:
            cut = self._with_cut_blocks.get(fmt.block, self._sharded)
            shared = self._sharded if fmt.scaled else cut
            if name := next((name for name in shared if name in names), None):
                raise InputError(
                    f"{fmt.name} gives {name!r} a scale that spans several ranks, so they cannot "
                    "count it apart: record another format with path=, and predict this one "
                    "from the trace"
                )

    def _counter_for(self, options: Options, scope: Scope) -> ShardCounter:
        header, left_out = self._header, dict(self._header.left_out)
        shapes = scope.select(header.sample.shapes, left_out)
        trajectory = Trajectory(
            shapes, (), None, left_out, self._notes, header.storage, footprint=header.footprint
        )
        group, _ = header.sample.group.subset(shapes)
        return ShardCounter(self._hosts, trajectory, group, self._portions, self._portion, options)

    def close(self) -> None:
        # A rank that is leaving with an exception must not wait for the others.
        raising = sys.exc_info()[1] not in (None, self._outer_exception)
        if self._gatherer is not None and self._hosts.connected and not raising:
            self._catch_up(advice=True)
        super().close()
        self._close_shared_trace()
        if self._unsent and self._hosts.is_first and not raising:
            self._warn(
                f"{self._path} lacks the last {len(self._unsent)} steps: close the recording "
                "before destroy_process_group()."
            )
        self._unsent = []

    def _close_shared_trace(self) -> None:
        if self._shared_trace:
            self._shared_trace.file.close()
        self._shared_trace = None

    def __del__(self) -> None:
        super().__del__()
        self._close_shared_trace()

    def _look_again(self) -> None:
        """A model is neither cast nor made once it is sharded."""

    def _make_gatherer(self) -> Gatherer:
        spare = torch.zeros(1, device=self._parameters[0].device)
        return Gatherer([*self._parameters, spare], [*self._positions, None], self._header)

    def _after(self) -> None:
        super()._after()
        self._calls += 1
        if self._path and self._calls - self._sent >= self._batch:
            self._send_frames()

    def _saving(self) -> None:
        # One rank may well ask for the optimizer's state alone.
        if self._path and self._calls > max(self._sent, self._missed) and self._hosts.connected:
            if timed_barrier(self._hosts.group, f"ulpfreeze/{self._name}/{self._calls}", _PATIENCE):
                self._send_frames()
            else:
                self._missed = self._calls

    def _write(self, frame: Frame) -> None:
        if self._path:
            self._unsent.append(frame)
        else:
            super()._write(frame)

    def _send_frames(self) -> None:
        """Send the first rank the steps that the trace lacks."""
        self._collect(wait=True)
        frames, self._unsent, self._sent = self._unsent, [], self._calls
        sent = gather(frames, self._hosts.group)
        if self._shared_trace is None:
            return
        if len({tuple(frame.step for frame in frames) for frames in sent}) > 1:
            self._warn(f"The ranks took different steps, so {self._path} stops; training goes on.")
            self._close_shared_trace()
            return
        for parts in zip(*sent, strict=True):
            rows = [[getattr(part, name) for part in parts] for name in _ROWS]
            before, after, has_gradient = (None if r[0] is None else self._join(r) for r in rows)
            largest = np.max([part.largest[:-1] for part in parts], axis=0)
            whole = Frame(parts[0].step, parts[0].lr, before, after, largest, has_gradient)  # type: ignore[arg-type]
            whole = replace(whole, more_groups=parts[0].more_groups)
            if not self._append(self._shared_trace, whole):
                self._close_shared_trace()
                return

    def _join(self, parts: list[np.ndarray]) -> np.ndarray:
        row = np.empty(self._header.sample.group.width, parts[0].dtype)
        for portion, part in zip(self._portions, parts, strict=True):
            portion.paste(part, row)
        return row

    def _resume(self, weights: np.ndarray) -> int:
        counted, trace = self._steps_counted(), self._shared_trace
        if not self._path:
            return counted or 0
        parts = gather(weights, self._hosts.group)
        step = self._hosts.run_on_first(lambda: self._find_step(trace, self._join(parts)))
        earlier = trace.frames(below=step + 1) if trace else iter(())
        while frames := self._hosts.run_on_first(lambda: list(islice(earlier, self._batch))):
            for frame in frames:
                rows = {name: row for name in _ROWS if (row := getattr(frame, name)) is not None}
                local_rows = {name: self._portion.cut(row) for name, row in rows.items()}
                self._count(self._batcher.add(replace(frame, **local_rows)))  # type: ignore[arg-type]
        return step

    def _catch_up(self, advice: bool = False) -> None:
        """Collective, unless the ranks have already exchanged everything."""
        if self._complete == self._calls:
            return
        super()._catch_up()
        if self._path:
            self._send_frames()
            # Once the first rank answers, every step is in the trace.
            self._cut_short = self._hosts.run_on_first(lambda: self._shared_trace is None)
        failure = self._shard_counter.exchange(self._failure)
        if failure and not self._failure:
            self._fail(failure)
        if advice and not failure:
            self._shard_counter.exchange_snapshots()
        if advice:
            self._complete = self._calls

    def _replay_again(self, options: Options, scope: Scope) -> Analysis:
        if self._path:
            return super()._replay_again(options, scope)
        self._check_scales(options, scope.select(self._header.sample.shapes, {}))
        if not all(all_gather(self._trace is not None, self._hosts.group)):
            raise self._only_counts()
        assert self._trace is not None
        counter, failure = self._counter_for(options, scope), None
        batcher = Batcher(self._local_sample, self._local_sample.shapes)
        try:
            for chunk in batcher.chunks(self._trace.frames()):
                counter.add(chunk)
        except InputError as error:
            failure = error
        if failure := counter.exchange(failure):
            raise failure
        counter.exchange_snapshots()
        return counter.whole.result(options)
