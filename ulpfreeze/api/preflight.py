"""`preflight`: a forecast from one set of weights and a recipe, with no reference run."""

from collections.abc import Iterable
from numbers import Integral

from ulpfreeze.advice.verdict import with_verdict
from ulpfreeze.checkpoints.run import open_weights
from ulpfreeze.errors import InputError
from ulpfreeze.forecast.from_recipe import from_recipe
from ulpfreeze.forecast.recipe import Recipe
from ulpfreeze.replay.options import Options
from ulpfreeze.results.prediction import Prediction
from ulpfreeze.rules.base import Footprint
from ulpfreeze.schedules.schedule import Schedule, check_trains
from ulpfreeze.stream.tensor_names import Scope


def preflight(
    weights: object,
    schedule: Schedule,
    formats: object = ("bf16",),
    *,
    threshold: float = 0.5,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    betas: tuple[float, float] | None = None,
    weight_decay: float | None = None,
    ema_decay: float | None = None,
    from_step: int = 0,
    budget: float | str | None = None,
) -> Prediction:
    """Forecast when `weights`, stored in `formats` and trained by AdamW, would freeze.

    weights: a path, a Hugging Face model id, a torch module or a state dict, of any dtype.
    schedule: the run's rates.
    threshold, include, exclude: as for `predict`.
    betas, weight_decay: by default those of a checkpoint whose run goes on, else torch's.
        The decay applies to matrices.
    ema_decay: also check a moving average of the weights, kept in the same format.
    from_step: how many of the schedule's steps the weights have had. At 0, a checkpoint's own
        step is taken if its saved rate is the schedule's at that step.
    budget: extra bytes, or a size such as "200MB", for the advice to spend on fp32 tensors.
    Returns a `Prediction`. Raises InputError for unreadable weights, or an impossible recipe.
    """
    options = Options.of(formats, threshold=threshold, budget=budget)
    scope = Scope.of(include, exclude)
    recipe = Recipe(betas, weight_decay, ema_decay).checked()
    check_trains(schedule)
    whole = isinstance(from_step, Integral) and not isinstance(from_step, bool)
    if not whole or not 0 <= from_step <= schedule.steps:
        raise InputError(
            f"from_step must be a whole number from 0 to the schedule's {schedule.steps:,} steps, "
            f"not {from_step!r}"
        )

    run = open_weights(weights, schedule)
    analysis = from_recipe(run, schedule, int(from_step), options, scope, recipe)
    return with_verdict(analysis._replace(footprint=Footprint(is_adamw=True)), options)
