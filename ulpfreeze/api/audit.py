"""`audit`: which tensors of a low-precision run stopped, since when, and why."""

from collections.abc import Iterable

from ulpfreeze.advice.verdict import with_verdict
from ulpfreeze.api.predict import as_paths, find_trace, is_recording, of_run, predict
from ulpfreeze.checkpoints.pairs import open_pair
from ulpfreeze.checkpoints.run import open_run
from ulpfreeze.errors import InputError
from ulpfreeze.replay.audit import Audit, audit_run
from ulpfreeze.replay.options import Options
from ulpfreeze.replay.tally import Analysis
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
    """Measure what stopped in a run whose weights really were stored short.

    source: checkpoints; a base model and a tuned one, as two paths; a recording or its trace; or
        the weights of each step as for `predict`.
    threshold, include, exclude, skip_broken: as for `predict`.
    Returns a `Prediction` in the run's own format. Raises InputError for an unreadable or diverged
    run, and for a recording of fp32 weights.
    """
    options, scope = Options.of("bf16", threshold=threshold), Scope.of(include, exclude)
    paths = as_paths(source)
    if is_recording(source) or (paths and find_trace(paths)):
        result = predict(source, threshold=threshold, include=include, exclude=exclude)
        if result.kind != "audit":
            raise InputError("this run's weights are in full precision: use predict, not audit")
        return result
    if paths is None:
        counter = Audit(from_memory(source, scope, reference=False), explained=())
        counter.trajectory.feed(counter.add)
        return with_verdict(counter.result(options), options)
    pair = None if skip_broken else open_pair(paths)
    run = pair or open_run(paths, skip_broken=skip_broken, with_final=True)
    return with_verdict(of_run(Analysis(audit_run(run, options, scope)), run), options)
