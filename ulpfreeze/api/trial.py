"""`trial`: what short weights will cost in loss, from short paired runs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format, get_formats
from ulpfreeze.results.prediction import Fix
from ulpfreeze.results.trial import Trial
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.stream.tensor_names import module_weights
from ulpfreeze.support.checks import check_choice, check_seed
from ulpfreeze.trials.plan import run_trial
from ulpfreeze.trials.sandbox import own_random_state
from ulpfreeze.trials.storage import Variant
from ulpfreeze.trials.task import Batch, Loss, MakeOptimizer, Task
from ulpfreeze.trials.trainer import check_learns_from_data, is_trainer, saved_trainer, trainer_task

FIXES = ("stochastic", "kahan", "fp32-norms")
_ROUNDINGS = dict.fromkeys(["stochastic", "adamw", "torchao-8bit"], "stochastic")
_ROUNDINGS |= dict.fromkeys(["kahan", "adamw-kahan"], "kahan")
Fixes = str | Fix | Iterable[str | Fix]


def trial(
    model: Any,
    make_optimizer: MakeOptimizer | None = None,
    loss: Loss | None = None,
    batches: Iterable[Batch] | None = None,
    held_out: Iterable[Batch] | None = None,
    schedule: Schedule | None = None,
    formats: object = ("bf16",),
    trial_steps: int | None = None,
    *,
    fixes: Fixes = (),
    micro_batches: int | None = None,
    max_grad_norm: float | None = None,
    seed: int = 0,
) -> Trial:
    """Forecast the held-out loss that storing the trained weights in `formats` will cost.

    Args:
        model: a torch module on any device; or a Hugging Face Trainer, which holds the next five.
        make_optimizer: from the model to its optimizer, or a list of them. Each run calls it.
        loss: from the model and a copy of a batch to a scalar tensor.
        batches, held_out: iterables of batches. The first 32 of `held_out` are used.
        schedule: the real run's. The group with the highest lr follows it, and the others keep
            their ratio to that group.
        formats: the formats to store the weights in.
        trial_steps: the length of each short run. By default a sixth of the real one, up to 500.
        fixes: any of `stochastic`, `kahan` and `fp32-norms`, or those of a prediction's advice.
        micro_batches, max_grad_norm: the batches in one step, and the norm they are clipped to.
        seed: for dropout, shuffling and stochastic rounding.

    Returns:
        A `Trial`. The model, the optimizer, the batches, their loaders, the trainer and the random
        state end as they began, also after an error.

    Raises:
        InputError: if the batches run out, the loss is not finite, the model does not learn, or
            the trainer generates its own data, as GRPOTrainer does.
    """
    parts = {
        "make_optimizer": make_optimizer,
        "loss": loss,
        "batches": batches,
        "held_out": held_out,
    }
    given: dict[str, Any] = parts | {"micro_batches": micro_batches, "max_grad_norm": max_grad_norm}
    given = {name: value for name, value in given.items() if value is not None}
    if is_trainer(model):
        if loss is None:
            check_learns_from_data(model)
        with saved_trainer(model):
            with own_random_state(model.model):  # Accelerate may draw a sampler's seed
                task = replace(trainer_task(model, schedule), **given)
            return trial_of(task, formats, fixes, trial_steps, seed)
    missing = [name for name in parts if name not in given]
    if schedule is None:
        missing.append("schedule")
    if missing:
        raise InputError(f"trial needs {', '.join(missing)}: give them, or a Trainer alone")
    assert schedule is not None
    return trial_of(Task(model, schedule=schedule, **given), formats, fixes, trial_steps, seed)


def trial_of(
    task: Task, formats: object, fixes: Fixes, trial_steps: int | None, seed: int
) -> Trial:
    sizes = {name: p.numel() for name, p in module_weights(task.model, lambda _: True)[0].items()}
    chosen = [fixes] if isinstance(fixes, str | Fix) else list(fixes)
    variants = {
        fmt.name: (Variant(fmt), dict(_fixed(fmt, fix, sizes) for fix in chosen))
        for fmt in get_formats(formats)
    }
    return run_trial(task, variants, trial_steps, check_seed(seed))


def _fixed(fmt: Format, fix: str | Fix, sizes: dict[str, int]) -> tuple[str, Variant]:
    if isinstance(fix, Fix):
        if unknown := [name for name in fix.tensors or () if name not in sizes]:
            raise InputError(
                f"the fix names {unknown[0]!r}, which the model lacks: use its own advice"
            )
        return fix.kind, Variant(
            get_format(fix.format or fmt),
            _ROUNDINGS.get(fix.kind, "nearest"),
            frozenset(fix.tensors or ()),
            fix.step or float("inf"),
            fix.min_lr or 0.0,
        )
    if check_choice("a fix", fix, FIXES) != "fp32-norms":
        return fix, Variant(fmt, fix)
    small = (name for name, kind in kinds_of(sizes).items() if kind in (Kind.NORMS, Kind.BIASES))
    return fix, Variant(fmt, in_fp32=frozenset(small))
