"""`trial`: how much low-precision weights will raise the loss, from pairs of proxy runs."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ulpfreeze.advice.batch_norm import with_batch_norm
from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format, get_formats
from ulpfreeze.results.prediction import Fix
from ulpfreeze.results.trial import Trial
from ulpfreeze.schedules.schedule import Schedule
from ulpfreeze.stream import running_stats
from ulpfreeze.stream.tensor_kinds import Kind, kinds_of
from ulpfreeze.stream.tensor_names import module_weights
from ulpfreeze.support.checks import check_choice, check_seed
from ulpfreeze.trials.plan import run_trial
from ulpfreeze.trials.sandbox import preserved_random_state
from ulpfreeze.trials.storage import Variant
from ulpfreeze.trials.task import Batch, Loss, MakeOptimizer, Task
from ulpfreeze.trials.trainer import (
    check_trains_on_fixed_data,
    is_trainer,
    save_trainer,
    trainer_task,
)

FIXES = ("stochastic", "kahan", "fp32-norms")
# By `Fix.kind`. Every other fix rounds to nearest.
_ROUNDING_OF_FIX = {
    "stochastic": "stochastic",
    "adamw": "stochastic",
    "torchao-8bit": "stochastic",
    "kahan": "kahan",
    "adamw-kahan": "kahan",
}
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
    equivalent_lr: bool = False,
    micro_batches: int | None = None,
    max_grad_norm: float | None = None,
    seed: int = 0,
) -> Trial:
    """Forecast how much storing the trained weights in `formats` will raise the held-out loss.

    It trains the model for a few steps in fp32, and again in each format on the same batches. These
    *proxy runs* follow a compressed copy of the schedule. Their difference in loss is extrapolated
    to the real run. The model, the optimizer, the batches, their loaders, the trainer and the
    random state are left as they were, also after an error.

    Args:
        model: A torch module on any device, or a Hugging Face Trainer. A Trainer supplies
            `make_optimizer`, `loss`, `batches`, `held_out`, `schedule`, `micro_batches` and
            `max_grad_norm`, unless you pass them.
        make_optimizer: A function that takes the model and returns its optimizer, or a list of
            optimizers. It is called once for each proxy run.
        loss: A function that takes the model and a copy of a batch, and returns a scalar tensor.
        batches: The training batches, as a list, a DataLoader or any other iterable.
        held_out: The evaluation batches. The first 32 are used.
        schedule: The real run's learning rate schedule. The parameter group with the highest
            learning rate follows it, and the other groups keep their ratio to that group.
        formats: The format to store the weights in, or a list of formats.
        trial_steps: The number of steps in each proxy run. The default is a sixth of the real
            run's, up to 500, or the whole run if it has under 120 steps.
        fixes: Fixes to try with each format: any of `stochastic`, `kahan` and `fp32-norms`, or
            those in a prediction's `advice.fixes`.
        equivalent_lr: If True, each fix that keeps every update is also tried at the format's
            equivalent learning rate. If `fixes` has no such fix, `stochastic` is added.
        micro_batches: The number of batches whose gradients are accumulated in one step. The
            default is 1.
        max_grad_norm: The norm to clip the gradients to. By default they are not clipped.
        seed: The seed for dropout, shuffling and stochastic rounding.

    Returns:
        A `Trial`, with a forecast for each format and fix, such as `result["bf16"].loss_gap`.

    Raises:
        InputError: If an argument is missing or invalid, the batches run out, the fp32 loss is NaN
            or infinite, the model does not learn, or the trainer generates its own data, as
            GRPOTrainer does.
    """
    required = {
        "make_optimizer": make_optimizer,
        "loss": loss,
        "batches": batches,
        "held_out": held_out,
    }
    optional = {"micro_batches": micro_batches, "max_grad_norm": max_grad_norm}
    given: dict[str, Any] = {
        name: value for name, value in (required | optional).items() if value is not None
    }
    if is_trainer(model):
        if loss is None:
            check_trains_on_fixed_data(model)
        with save_trainer(model):
            with preserved_random_state(model.model):  # Accelerate may draw a sampler's seed
                task = replace(trainer_task(model, schedule), **given)
            return trial_of(task, formats, fixes, trial_steps, seed, equivalent_lr)
    missing = [name for name in required if name not in given]
    if schedule is None:
        missing.append("schedule")
    if missing:
        raise InputError(
            f"trial needs {', '.join(missing)}: pass each, or pass a Hugging Face Trainer in place "
            "of the model"
        )
    assert schedule is not None
    task = Task(model, schedule=schedule, **given)
    return trial_of(task, formats, fixes, trial_steps, seed, equivalent_lr)


def trial_of(
    task: Task,
    formats: object,
    fixes: Fixes,
    trial_steps: int | None,
    seed: int,
    equivalent_lr: bool,
) -> Trial:
    """Run a trial of a task that is already built."""
    weights, _ = module_weights(task.model, lambda _: True)
    sizes = {name: p.numel() for name, p in weights.items()}
    fix_list = [fixes] if isinstance(fixes, str | Fix) else list(fixes)
    variants = {}
    for fmt in get_formats(formats):
        fixed = dict(_variant_with_fix(fmt, fix, sizes) for fix in fix_list)
        if equivalent_lr and not any(variant.keeps_every_update for variant in fixed.values()):
            fixed["stochastic"] = Variant(fmt, rounding="stochastic")
        variants[fmt.name] = Variant(fmt), fixed
    result = run_trial(task, variants, trial_steps, check_seed(seed), equivalent_lr)
    if _real_run_is_fp32(task):
        result.what_if = [name for name in result if name != "fp32"]
    layers = running_stats.of_module(task.model)
    for name, cost in result.items():
        cost.stalls = with_batch_norm(None, layers, cast_to=name)
    return result


def _real_run_is_fp32(task: Task) -> bool:
    """True for a Trainer or adapters that train in fp32. A plain fp32 module may yet be cast."""
    parameters = dict(task.model.named_parameters())
    trained = {name: p for name, p in parameters.items() if p.requires_grad}
    if any(p.element_size() < 4 for p in trained.values()):
        return False
    has_adapters = hasattr(task.model, "peft_config") or any("lora_" in name for name in trained)
    has_low_precision_base = any(p.element_size() < 4 for p in parameters.values())
    return task.trainer == "trainer" or has_adapters or has_low_precision_base


def _variant_with_fix(fmt: Format, fix: str | Fix, sizes: dict[str, int]) -> tuple[str, Variant]:
    """Return the fix's name in the result, and how the weights are stored under it."""
    if isinstance(fix, Fix):
        in_fp32 = fix.tensors or ()
        unknown = [name for name in in_fp32 if name not in sizes]
        if unknown:
            raise InputError(
                f"the fix names the tensor {unknown[0]!r}, which the model does not have: use the "
                "fixes from a prediction for this same model"
            )
        return fix.kind, Variant(
            get_format(fix.format or fmt),
            rounding=_ROUNDING_OF_FIX.get(fix.kind, "nearest"),
            in_fp32=frozenset(in_fp32),
            master_from=fix.step or float("inf"),
            min_lr=fix.min_lr or 0.0,
        )
    check_choice("a fix", fix, FIXES)
    if fix == "fp32-norms":
        names = [
            name for name, kind in kinds_of(sizes).items() if kind in (Kind.NORMS, Kind.BIASES)
        ]
        return fix, Variant(fmt, in_fp32=frozenset(names))
    return fix, Variant(fmt, rounding=fix)
