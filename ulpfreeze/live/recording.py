"""`record`, which starts a recording, and the functions by which other layers read one."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.live.optimizers import as_optimizers, live_groups, recorded_parameters
from ulpfreeze.live.sharded import ShardedRecording
from ulpfreeze.live.unsharded import Recording
from ulpfreeze.optim.low_precision import storage_of
from ulpfreeze.optim.wrapper import parameters_of
from ulpfreeze.ranks import shards
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.replay import Replay
from ulpfreeze.replay.tally import Analysis
from ulpfreeze.rules import footprint_of
from ulpfreeze.stream import running_stats
from ulpfreeze.stream.frames import Sample
from ulpfreeze.stream.tensor_names import Reason, Scope, module_names
from ulpfreeze.stream.trace import (
    Header,
)


def record(
    model: torch.nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    formats: object = ("bf16",),
    path: str | os.PathLike[str] | None = None,
    *,
    sample: int | None = 1024,
    seed: int = 0,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    method: str = "projected",
    rounding: str = "nearest",
    step: Callable[[], int] | None = None,
    distributed: bool = True,
    master: bool = False,
) -> Recording:
    """Record the optimizer's steps until the `with` block ends, or `close()` is called.

    Once a step has been taken, a problem with the recording only gives a warning, and training
    goes on.

    Args:
        model: the model that is trained. It supplies the tensors' names.
        optimizer: its optimizer, or a list of optimizers that each step once in a training step.
        formats: the storage formats that are evaluated as the run goes, as for `predict`.
        path: a trace file to write or to continue. `predict` can replay it for any format.
        sample: the number of weights recorded in each tensor (more in the largest); None for all.
        seed: fixes that sample, and stochastic rounding.
        include: glob patterns of the names in `model` to record. By default all are.
        exclude: glob patterns of the names in `model` to leave out.
        method: "projected" or "carried", as for `predict`.
        rounding: "nearest", "stochastic" or "kahan", as for `predict`.
        step: returns the number of the step being taken, if a trainer keeps its own count.
        distributed: False if this rank trains a run of its own. By default all the ranks share
            one run, and rank 0 writes the trace. Under FSDP2 every rank must call `record`,
            `latest`, `close` and `predict`.
        master: True evaluates the formats as a copy of fp32 master weights, as for `predict`.

    Returns:
        The `Recording`, which is also a context manager.

    Raises:
        InputError: if an option is out of range, the optimizer holds none of the model's
            parameters, or `path` cannot be written or holds another run's trace.
    """
    options = Options.of(formats, method, rounding, seed=seed, master=master)
    if sample is not None and (not isinstance(sample, int) or sample < 1):
        raise InputError(f"sample must be a positive whole number, or None for all, not {sample!r}")
    optimizers, scope = as_optimizers(optimizer), Scope.of(include, exclude)
    if any(shards.is_sharded(p) for outer in optimizers for p in parameters_of(outer)):
        shards.reshard(model)
    inspect_model = partial(_inspect_model, model, optimizers, scope, sample, options.seed)
    parameters, _ = inspect_model()
    is_sharded = any(map(shards.is_sharded, parameters))
    if is_sharded and not distributed:
        raise InputError(
            "the model is sharded, so its ranks must record together: remove distributed=False"
        )
    writes_trace = not distributed or shards.is_first_replica(model, parameters)
    recording_class = ShardedRecording if is_sharded else Recording
    read_stats = partial(running_stats.of_module, model)
    return recording_class(optimizers, inspect_model, read_stats, options, path, step, writes_trace)


def _inspect_model(
    model: torch.nn.Module, optimizers: list[Optimizer], scope: Scope, sample: int | None, seed: int
) -> tuple[list[Tensor], Header]:
    """Return the parameters to record, and the trace header that describes them as they are now."""
    named, left_out, storage = recorded_parameters(model, optimizers)
    aliases = {plain: wrapped for wrapped, plain in module_names(model).items()}
    shapes = {name: (1,) if is_lazy(p) else tuple(p.shape) for name, p in named.items()}
    shapes = scope.select(shapes, left_out, aliases)
    for name, p in named.items():  # FSDP1 shows empty tensors for those that other ranks hold
        if left_out.get(name) is not Reason.EXCLUDED:
            shards.check_layout(p, name)
    parameters = [named[name] for name in shapes]
    if not any(storage_of(optimizer, parameters) for optimizer in optimizers):
        storage = None  # every low-precision tensor is excluded
    dtype = "float64" if any(p.dtype == torch.float64 for p in parameters) else "float32"
    footprint = footprint_of([group for group, _ in live_groups(optimizers)])
    return parameters, Header(
        Sample.draw(shapes, sample, seed),
        dtype,
        left_out,
        storage,
        footprint,
        running_stats.of_module(model),
    )


# These are functions and not methods, to keep them out of Recording's public interface.
def recorded_options(recording: Recording) -> Options:
    return recording._options


def recorded_formats(recording: Recording) -> list[str]:
    """Return the names of the formats that `latest()` has metrics for."""
    storage = recording._header.storage
    if storage is not None:
        return [storage.format]
    return [fmt.name for fmt in recording._options.formats]


def analyse_recording(recording: Recording, options: Options, scope: Scope) -> Analysis:
    with recording._lock:
        analysis = recording._analyse(options, scope)
        return analysis._replace(running_stats=recording._read_stats())


def replay_of(recording: Recording) -> Replay:
    """Return the replay that has counted every step of an fp32 run so far."""
    recording._catch_up()
    assert isinstance(recording._counter, Replay)
    return recording._counter
