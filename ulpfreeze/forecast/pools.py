"""Pools tensors that are alike, such as experts, so that each pool is forecast as one tensor."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulpfreeze.checkpoints.trajectories import update_settings
from ulpfreeze.forecast.roles import roles_of, starts_at_zero
from ulpfreeze.forecast.samples import TOTAL_SAMPLE, CheckpointSampler, TensorSample
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import FormatResult
from ulpfreeze.spec.run_spec import RunSpec
from ulpfreeze.stream.sampler import equal_blocks
from ulpfreeze.stream.tensor_kinds import kinds_of

MAX_POOLS = 512  # a model with no more tensors than this is not pooled
_ALIKE = 0.2  # a spread in the log of a size that is within the error of a tensor's own sample
_MIN_SAMPLE = 2048  # weights of each pool
_TENSORS_AT_ONCE = 128  # their samples then stay in the cache
_TINY = 1e-30  # keeps the log of 0 finite
# The largest weight only sets the range of a scaled format, so it may differ more.
_WEIGHT_OF_LARGEST = 0.25


class Pools(NamedTuple):
    samples: dict[str, TensorSample]  # by the name of each pool's first tensor
    notes: list[str]


class _Pool(NamedTuple):
    members: np.ndarray  # indices into the list of samples
    features: np.ndarray  # (members, features)

    @property
    def spread(self) -> float:
        return float(np.ptp(self.features, axis=0).max())

    def halves(self) -> list["_Pool"]:
        """Cut the widest range at its middle, so that an outlier soon has a pool of its own."""
        values = self.features[:, np.ptp(self.features, axis=0).argmax()]
        low = values < (values.min() + values.max()) / 2
        return [_Pool(self.members[half], self.features[half]) for half in (low, ~low)]


def pooled(
    by_name: dict[str, TensorSample],
    spec: RunSpec,
    sampler: CheckpointSampler,
    options: Options,
    exact: Mapping[str, FormatResult] | None = None,
) -> Pools:
    """Merge the samples of tensors that are alike. `exact` has the counts of some, by format."""
    if len(by_name) <= MAX_POOLS:
        return Pools(by_name, [])
    samples = list(by_name.values())
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for i, key in enumerate(_must_agree(by_name, spec, sampler, options, exact or {})):
        groups[key].append(i)
    pools = _split(
        [
            _Pool(np.array(group), _features([samples[i] for i in group]))
            for group in groups.values()
        ]
    )
    total = sum(sample.size for sample in samples)
    merged = [
        _merged([samples[i] for i in pool.members], total)
        for pool in sorted(pools, key=lambda pool: pool.members[0])
    ]
    note = (
        f"The {len(samples):,} tensors are forecast in {len(pools):,} pools of tensors that are "
        "alike. Each has its pool's forecast. Within a pool, the sizes of the weights and of "
        f"their updates differ by at most {np.exp(max(pool.spread for pool in pools)):.2g} times."
    )
    notes = [note] if len(pools) < len(samples) else []
    return Pools({sample.names[0]: sample for sample in merged}, notes)


def _must_agree(
    samples: dict[str, TensorSample],
    spec: RunSpec,
    sampler: CheckpointSampler,
    options: Options,
    exact: Mapping[str, FormatResult],
) -> list[Hashable]:
    """Return, for each tensor, all that decides its forecast apart from its sampled values."""
    roles = roles_of(sampler.shapes)
    kinds = kinds_of({name: sample.size for name, sample in samples.items()})
    last_moving = [_last_moving_steps(result, options.threshold) for result in exact.values()]
    ranges = {fmt.largest for fmt in options.formats}

    def key(name: str, sample: TensorSample) -> Hashable:
        return (
            (kinds[name], roles.get(name), starts_at_zero(name), sample.shape),
            spec.tensors[name],
            update_settings(sampler.checkpoints, name),
            *(sample.largest > largest for largest in ranges),
            # So that a pool's freeze step never contradicts the counts of one of its tensors.
            *(steps.get(name) for steps in last_moving),
        )

    return list(itertools.starmap(key, samples.items()))


def _last_moving_steps(result: FormatResult, threshold: float) -> dict[str, int]:
    moving = np.array([shares.frozen_share for shares in result.tensors.values()]) < threshold
    return dict(zip(result.tensors, (moving * result.steps).max(axis=1).tolist(), strict=True))


def _features(samples: Sequence[TensorSample]) -> np.ndarray:
    """Return (tensors, features): logs of the sizes of weights and updates, and idle shares."""
    starts = range(0, len(samples), _TENSORS_AT_ONCE)
    return np.concatenate([_batch_features(samples[i : i + _TENSORS_AT_ONCE]) for i in starts])


def _batch_features(samples: Sequence[TensorSample]) -> np.ndarray:
    weights = np.array([sample.weights for sample in samples])
    sized = [weights[:, -1:]]
    if samples[0].moments:
        by_checkpoint = [
            _directions(np.array([sample.moments[i] for sample in samples]))
            for i in samples[0].moments
        ]
        sized.append(np.stack(by_checkpoint, axis=1))
    elif weights.shape[1] > 1:
        sized.append(np.diff(weights, axis=1))
    largest = np.array([sample.largest for sample in samples])
    return np.column_stack(
        [
            _WEIGHT_OF_LARGEST * np.log(largest + _TINY),
            *(np.log(np.abs(values).mean(axis=(1, 2), dtype=float) + _TINY) for values in sized),
            *(np.mean(values == 0, axis=(1, 2)) for values in sized),
        ]
    )


def _directions(moments: np.ndarray) -> np.ndarray:
    """Return the updates up to a common factor, from (tensors, one or two moments, weights)."""
    if moments.shape[1] == 1:
        return moments[:, 0]
    return moments[:, 0] / (np.sqrt(moments[:, 1]) + _TINY)


def _split(pools: list[_Pool]) -> list[_Pool]:
    """Halve the pool with the widest spread, until all are alike or there are `MAX_POOLS`."""
    heap = [(-pool.spread, pool.members[0], pool) for pool in pools]
    heapq.heapify(heap)
    while len(heap) < MAX_POOLS and -heap[0][0] > _ALIKE:
        for half in heapq.heappop(heap)[-1].halves():
            heapq.heappush(heap, (-half.spread, half.members[0], half))
    return [pool for *_, pool in heap]


def _merged(samples: list[TensorSample], model_size: int) -> TensorSample:
    """Return one sample of all these tensors, made of blocks from their own samples."""
    first = samples[0]
    if len(samples) == 1:
        return first
    wanted = max(_MIN_SAMPLE, first.size * len(samples) * TOTAL_SAMPLE // model_size)
    positions, row = equal_blocks(first.weights.shape[1] * len(samples), first.row, wanted)

    def drawn(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays, axis=-1).take(positions, axis=-1)

    return replace(
        first,
        names=tuple(sample.names[0] for sample in samples),
        largest=max(sample.largest for sample in samples),
        row=row,
        weights=drawn([sample.weights for sample in samples]),
        moments={i: drawn([sample.moments[i] for sample in samples]) for i in first.moments},
    )
