"""`audit`: which tensors of a low-precision run stopped changing, since when, and why."""

from collections.abc import Iterable

from ulpfreeze.advice.verdict import finish
from ulpfreeze.api.predict import as_paths, find_trace, is_recording, predict
from ulpfreeze.checkpoints.pairs import open_pair
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.weights_audit import audit_in_memory, audit_run
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.stream.in_memory import from_memory
from ulpfreeze.stream.tensor_names import Scope


def audit(
    source: object,
    *,
    threshold: float = 0.5,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    skip_broken: bool = False,
) -> Prediction:
    """Measure which weights stopped changing in a run that was stored in low precision.

    Args:
        source: The run's checkpoints; a base model and a tuned one, as two paths; a recording or
            its trace; or the weights of each step, as for `predict`.
        threshold: The share of frozen weights that counts as a freeze.
        include: Glob patterns of the tensor names to check. By default all.
        exclude: Glob patterns of tensor names to leave out.
        skip_broken: Go on without the checkpoints that cannot be read.

    Returns:
        A `Prediction` in the run's own format.

    Raises:
        InputError: The run cannot be read or has diverged, or it is a recording of fp32 weights.
    """
    options, scope = Options.of("bf16", threshold=threshold), Scope.of(include, exclude)
    paths = as_paths(source)
    if is_recording(source) or (paths and find_trace(paths)):
        result = predict(source, threshold=threshold, include=include, exclude=exclude)
        if result.kind != "audit":
            raise InputError("this run's weights are in full precision: use predict, not audit")
        return result
    if paths is None:
        trajectory = from_memory(source, scope, reference=False)
        return finish(audit_in_memory(trajectory, options), options)
    pair = None if skip_broken else open_pair(paths)
    saved = pair or open_run(paths, skip_broken=skip_broken, with_final=True)
    analysis = audit_run(saved, options, scope)
    return finish(
        analysis, options, schedule=saved.schedule, framework=saved.trainer, losses=saved.losses
    )
