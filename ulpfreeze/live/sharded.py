"""`ShardedRecording`, for a model whose parameters are sharded over the ranks, as by FSDP2."""

import secrets
import sys
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import cast

import numpy as np
import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import FORMATS
from ulpfreeze.live.hooks import Gatherer
from ulpfreeze.live.unsharded import Recording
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

_SAVE_TIMEOUT = 10.0  # seconds to wait in state_dict() for ranks that may never call it
_SEND_EVERY = 32  # steps whose frames are sent to the first rank together
_MAX_VALUES_PER_SEND = 1 << 24  # fewer steps go together if they would have more values


class ShardedRecording(Recording):
    """Each rank records its own portion of the sample, and its `_trace` holds only that portion."""

    _shared_trace: Trace | None = None  # the file at `path`, which only the first rank opens

    def _start(self) -> None:
        holders = shards.Holders.of(self._parameters)
        # `close` drops the parameters, and these are all that `_check_scales` needs of them.
        named = dict(zip(self._header.sample.shapes, self._parameters, strict=True))
        self._sharded = [name for name, p in named.items() if shards.is_sharded(p)]
        self._with_split_blocks = {
            block: [name for name, p in named.items() if shards.cuts_blocks(p, block)]
            for block in {fmt.block for fmt in (*FORMATS.values(), *self._options.formats)}
        }
        self._check_scales(self._options, self._header.sample.shapes)
        self._hosts = hosts = HostGroup.of(holders.ranks)
        # For keys in the process group's store, which outlives a restarted job.
        self._unique_name = hosts.run_on_first(secrets.token_hex)
        self._outer_exception = sys.exc_info()[1]  # set if record() is called in an `except` block
        shared = replace(self._header, running_stats=())  # each rank has its own
        arguments = zlib.crc32(shared.to_bytes() + repr(self._options).encode())
        if len(set(all_gather(arguments, hosts.group))) > 1:
            raise InputError(
                "the ranks differ in their model or options: give record() the same arguments on "
                "each of them"
            )
        self._path, self._header = hosts.run_on_first(self._open_shared_trace)
        self._find_portions(holders)

        if not self._path:
            self._trace = self._temporary_trace(replace(self._header, sample=self._local_sample))
        self._batcher = Batcher(self._local_sample, self._local_sample.shapes)
        self._shard_counter = self._counter_for(self._options, Scope())
        self._counter, self._add_chunk = self._shard_counter.whole, self._shard_counter.add
        width = self._header.sample.group.width
        self._send_every = max(1, min(_SEND_EVERY, _MAX_VALUES_PER_SEND // width))
        self._unsent: list[Frame] = []
        self._steps_seen = 0
        self._steps_sent = 0  # to the first rank, for the trace
        self._steps_at_timeout = 0  # when the ranks last failed to meet in `_on_save`
        self._steps_exchanged = 0  # with everything that a result needs

    def _find_portions(self, holders: shards.Holders) -> None:
        """Find which of the sampled weights this rank records, and which the others do."""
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
        self._portions = all_gather(portion, self._hosts.group)
        lengths = [*(portion.end - portion.start).tolist(), 1]  # the last is the padding
        shapes: dict[str, Shape] = {str(i): (length,) for i, length in enumerate(lengths)}
        self._local_sample = Sample(shapes, dict.fromkeys(shapes))

    def _open_shared_trace(self) -> tuple[Path | None, Header]:
        if self._path:
            self._shared_trace = open_trace(self._path, self._header)
        return self._path, self._shared_trace.header if self._shared_trace else self._header

    def _check_scales(self, options: Options, names: Collection[str]) -> None:
        """Refuse a format whose scales depend on other ranks' weights, needed at every step."""
        if options.master:
            raise InputError(
                "master=True cannot be evaluated on a sharded model during training: record with "
                "path=, and pass that trace to predict() with master=True"
            )
        if self._header.storage:
            return  # an audit compares the stored weights, and rounds nothing
        for fmt in options.formats:
            if fmt.scaled:
                spanning = self._sharded
            else:
                spanning = self._with_split_blocks.get(fmt.block, self._sharded)
            if name := next((name for name in spanning if name in names), None):
                raise InputError(
                    f"{fmt.name} gives {name!r} a scale that spans several ranks, so they cannot "
                    "evaluate it separately: record another format with path=, and predict this "
                    "one from the trace"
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
            self._catch_up(for_result=True)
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

    def _restart_if_model_changed(self) -> None:
        """Do nothing, since a model is neither cast nor lazily built once it is sharded."""

    def _make_gatherer(self) -> Gatherer:
        padding = torch.zeros(1, device=self._parameters[0].device)
        return Gatherer([*self._parameters, padding], [*self._positions, None], self._header)

    def _after_step(self) -> None:
        super()._after_step()
        self._steps_seen += 1
        if self._path and self._steps_seen - self._steps_sent >= self._send_every:
            self._send_frames()

    def _on_save(self) -> None:
        has_new_steps = self._steps_seen > max(self._steps_sent, self._steps_at_timeout)
        if not (self._path and has_new_steps and self._hosts.connected):
            return
        # A script may call state_dict() on one rank only, so do not wait for the others forever.
        key = f"ulpfreeze/{self._unique_name}/{self._steps_seen}"
        if timed_barrier(self._hosts.group, key, _SAVE_TIMEOUT):
            self._send_frames()
        else:
            self._steps_at_timeout = self._steps_seen

    def _write(self, frame: Frame) -> None:
        if self._path:
            self._unsent.append(frame)
        else:
            super()._write(frame)

    def _send_frames(self) -> None:
        """Send the first rank the steps that the trace lacks."""
        self._collect(wait=True)
        frames, self._unsent, self._steps_sent = self._unsent, [], self._steps_seen
        sent = gather(frames, self._hosts.group)
        if self._shared_trace is None:
            return
        if len({tuple(frame.step for frame in frames) for frames in sent}) > 1:
            self._warn(
                "The ranks took different optimizer steps, so nothing more is written to "
                f"{self._path}; training goes on."
            )
            self._close_shared_trace()
            return
        for by_rank in zip(*sent, strict=True):
            if not self._append(self._shared_trace, self._join_frames(by_rank)):
                self._close_shared_trace()
                return

    def _join_frames(self, by_rank: Sequence[Frame]) -> Frame:
        """Return the whole sample's frame of one step, given each rank's."""
        first = by_rank[0]
        before = self._join([frame.before for frame in by_rank])
        after = self._join([frame.after for frame in by_rank])
        largest = np.max([frame.largest[:-1] for frame in by_rank], axis=0)  # without the padding
        has_gradient = None
        if first.has_gradient is not None:
            has_gradient = self._join([cast(np.ndarray, frame.has_gradient) for frame in by_rank])
        return replace(
            first, before=before, after=after, largest=largest, has_gradient=has_gradient
        )

    def _join(self, by_rank: list[np.ndarray]) -> np.ndarray:
        """Return the whole sample's row, given each rank's local row."""
        row = np.empty(self._header.sample.group.width, by_rank[0].dtype)
        for portion, local in zip(self._portions, by_rank, strict=True):
            portion.paste(local, row)
        return row

    def _local_frame(self, frame: Frame) -> Frame:
        """Return this rank's portion of a frame of the whole sample."""
        cut = self._portion.cut
        has_gradient = None if frame.has_gradient is None else cut(frame.has_gradient)
        return replace(
            frame, before=cut(frame.before), after=cut(frame.after), has_gradient=has_gradient
        )

    def _resume(self, weights: np.ndarray) -> int:
        counted, trace = self._steps_counted(), self._shared_trace
        if not self._path:
            return counted or 0
        by_rank = gather(weights, self._hosts.group)
        step = self._hosts.run_on_first(lambda: self._find_step(trace, self._join(by_rank)))
        earlier = trace.frames(below=step + 1) if trace else iter(())
        while frames := self._hosts.run_on_first(lambda: list(islice(earlier, self._send_every))):
            for frame in frames:
                self._count(self._batcher.add(self._local_frame(frame)))
        return step

    def _catch_up(self, for_result: bool = False) -> None:
        """Every rank must call this, unless the ranks have already exchanged everything."""
        if self._steps_exchanged == self._steps_seen:
            return
        super()._catch_up()
        if self._path:
            self._send_frames()
            # Once the first rank answers, every step is in the trace.
            self._trace_is_incomplete = self._hosts.run_on_first(lambda: self._shared_trace is None)
        failure = self._shard_counter.exchange(self._failure)
        if failure and not self._failure:
            self._fail(failure)
        if for_result and not failure:
            self._shard_counter.exchange_snapshots()
        if for_result:
            self._steps_exchanged = self._steps_seen

    def _replay_trace(self, options: Options, scope: Scope) -> Analysis:
        if self._path:
            return super()._replay_trace(options, scope)
        self._check_scales(options, scope.select(self._header.sample.shapes, {}))
        if not all(all_gather(self._trace is not None, self._hosts.group)):
            raise self._no_trace_error()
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
