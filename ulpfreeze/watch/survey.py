"""Finding the model, the scheduler and the trainer that belong to a watched optimizer.

An optimizer refers to none of them, so they are sought among the process's objects. That needs no
hook on every module, which would slow the model down and change what torch.compile does.
"""

import gc
import math
import sys
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ulpfreeze.schedules.schedulers import Cadence, curves_from_state, planned_schedule
from ulpfreeze.stream import running_stats
from ulpfreeze.stream.tensor_names import unwrapped
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.watch.sampling import local_values

_TRAINERS = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}
_AVERAGED = "torch.optim.swa_utils"
_HORIZON = 20_000  # steps in which the end of a warm-up is sought, if the run's length is unknown
_PLAN_POINTS = 1024


def _never() -> None:
    """Stands in for a weak reference to an object that was not found."""


class Plan(NamedTuple):
    steps: int | None
    lrs: list[list[float]]  # [step, lr] of the first group; empty if no scheduler shows them


class Survey:
    """What was found at one moment. It keeps nothing alive."""

    def __init__(self, parameters: Mapping[str, Tensor], optimizer: Optimizer, step: int) -> None:
        trainers = {getattr(sys.modules.get(m), "Trainer", Survey): n for m, n in _TRAINERS.items()}
        trainers.pop(Survey, None)
        wanted = (Module, LRScheduler, *trainers)
        objects = gc.get_objects()
        # `isinstance` would ask proxies for their class, which can run any code.
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, wanted)}
        found = [x for x in objects if type(x) in kinds]

        roots = _roots([x for x in found if isinstance(x, Module)])
        self.names, self.model_dtype, model = _names(roots, parameters)
        self._model: Any = _never if model is None else weakref.ref(model)
        self.averages = _low_precision_averages(found)
        self._scheduler: Any = _never
        self._trainer: Any = _never
        self.trainer: str | None = None
        if (scheduler := _scheduler_of(found, optimizer)) is not None:
            self._scheduler = weakref.ref(scheduler)
            self._first_count = step, getattr(scheduler, "last_epoch", 0)
        for kind, name in trainers.items():
            for trainer in (x for x in found if isinstance(x, kind)):
                if any(_innermost(each) is optimizer for each in _optimizers_of(trainer)):
                    self._trainer, self.trainer = weakref.ref(trainer), name

    def running_stats(self) -> list[list]:
        model = self._model()
        return [] if model is None else list(map(list, running_stats.of_module(model)))

    def plan(self, optimizer: Optimizer, taken: int, given_steps: int | None) -> Plan:
        """Call it just before step `taken + 1`. The steps are counted from this process's first."""
        scheduler, trainer, group = self._scheduler(), self._trainer(), optimizer.param_groups[0]
        remaining, every = _remaining_steps(trainer, self.trainer), None
        if scheduler is not None:
            step, count = self._first_count
            if advanced := getattr(scheduler, "last_epoch", 0) - count:
                every = (taken + 1 - step) / advanced
            if self.trainer == "lightning":
                every = _lightning_cadence(trainer, scheduler) or every
        if every is not None and remaining is None and (end := _end_of(scheduler, group)):
            remaining = round((end - scheduler.last_epoch) * every)
        steps = given_steps or (
            taken + remaining if remaining is not None and remaining >= 0 else None
        )
        if every is None or every <= 0:
            return Plan(steps, [])
        schedule = planned_schedule(
            scheduler, group, Cadence(taken, steps or taken + _HORIZON, every)
        )
        if schedule is None:
            return Plan(steps, [])
        at = np.unique(np.geomspace(taken + 1, schedule.steps, _PLAN_POINTS).round())
        return Plan(steps, np.column_stack([at, schedule.rates(at)]).tolist())


def _roots(modules: list[Module]) -> list[Module]:
    built = [module for module in modules if "_modules" in vars(module)]
    children = {id(child) for module in built for child in module._modules.values()}
    return [module for module in built if id(module) not in children]


def _names(
    roots: list[Module], parameters: Mapping[str, Tensor]
) -> tuple[dict[str, str], str | None, Module | None]:
    """Name the parameters, and find the model that has most of them.

    If no model has any, they are copies. The dtype is then that of the largest trainable model.
    """
    keys = {id(p): key for key, p in parameters.items()}
    named = [(root, dict(Module.named_parameters(root))) for root in roots]
    named.sort(key=lambda pair: -sum(id(p) in keys for p in pair[1].values()))
    names: dict[str, str] = {}
    for index, (_, own) in enumerate(named):
        plain, taken = unwrapped(own), set(names.values())
        new = {
            keys[id(p)]: plain[n]
            for n, p in own.items()
            if id(p) in keys and keys[id(p)] not in names
        }
        clashes = not taken.isdisjoint(new.values())
        names |= {key: f"model{index}.{name}" if clashes else name for key, name in new.items()}
    if names:
        return names, None, named[0][0]
    sizes: Counter[tuple[int, str]] = Counter()
    for index, (_, own) in enumerate(named):
        for p in own.values():
            if p.requires_grad and not torch.nn.parameter.is_lazy(p):
                sizes[index, dtype_name(p)] += getattr(p, "ds_numel", p.numel())  # ZeRO-3 empties p
    if not sizes:
        return {}, None, None
    ((index, dtype), _), *_ = sizes.most_common()
    return {}, dtype, named[index][0]


def _low_precision_averages(found: Collection[object]) -> list[str]:
    averaged = getattr(sys.modules.get(_AVERAGED), "AveragedModel", ())
    models: list[Any] = [x for x in found if isinstance(x, averaged)]
    return [
        type(model).__name__
        for model in models
        if not type(model.multi_avg_fn).__module__.startswith("ulpfreeze.")
        and any(p.dtype.itemsize < 4 for p in model.parameters())
    ]


def _innermost(optimizer: object) -> object:
    while (inner := getattr(optimizer, "optimizer", None)) is not None and inner is not optimizer:
        optimizer = inner
    return optimizer


def _optimizers_of(trainer: Any) -> list[object]:
    single = vars(trainer).get("optimizer")
    return [single] if single is not None else list(getattr(trainer, "optimizers", None) or ())


def _scheduler_of(found: Collection[object], optimizer: Optimizer) -> LRScheduler | None:
    """Return the optimizer's outermost scheduler, or None if it has none or several."""
    own = [
        x for x in found if isinstance(x, LRScheduler) and _innermost(x) is _innermost(optimizer)
    ]
    nested = {id(child) for scheduler in own for child in getattr(scheduler, "_schedulers", ())}
    outermost = [scheduler for scheduler in own if id(scheduler) not in nested]
    return outermost[0] if len(outermost) == 1 else None


def _remaining_steps(trainer: Any, kind: str | None) -> int | None:
    if trainer is None:
        return None
    if kind == "trainer":
        return trainer.state.max_steps - trainer.state.global_step
    limits = [trainer.max_steps, (trainer.max_epochs or -1) * _steps_per_epoch(trainer)]
    total = min((limit for limit in limits if limit > 0), default=math.inf)
    return None if math.isinf(total) else int(total) - trainer.global_step


def _steps_per_epoch(trainer: Any) -> float:
    return np.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)


def _lightning_cadence(trainer: Any, scheduler: LRScheduler) -> float | None:
    """A scheduler that steps once in an epoch may not have stepped yet."""
    for config in trainer.lr_scheduler_configs if trainer else ():
        if config.scheduler is scheduler and config.interval == "epoch":
            return config.frequency * _steps_per_epoch(trainer)
    return None


def _end_of(scheduler: Any, group: StateDict) -> int | None:
    """Return the scheduler's count at which it ends, if its settings show that."""
    if functions := getattr(scheduler, "lr_lambdas", None):  # transformers' are partial functions
        return getattr(functions[0], "keywords", {}).get("num_training_steps")
    curves = curves_from_state(scheduler.state_dict(), group, 0)
    return curves.length if curves else None


def describe(optimizer: Optimizer) -> StateDict:
    """Return the optimizer's entry in `Status.optimizers`."""
    options = {**vars(optimizer), **optimizer.param_groups[0]}
    states = [(p, state) for p, state in optimizer.state.items() if isinstance(p, Tensor)]
    p, state = max(states, key=lambda pair: pair[0].numel(), default=(torch.empty(0), {}))
    values = state.values() if isinstance(state, dict) else ()
    per_weight = [x for x in values if isinstance(x, Tensor) and x.numel() == p.numel() > 1]
    dtypes = ["uint8" if local_values(x) is None else dtype_name(x) for x in per_weight]
    return {
        "name": type(optimizer).__name__,
        "options": {
            k: v
            for k, v in options.items()
            if isinstance(v, bool | int | str | None) and isinstance(k, str)
        },
        "state_dtype": dtypes[0] if dtypes else None,
        "state_values": len(per_weight),
        "has_master": any(_is_master(x, p) for x in per_weight),
    }


def _is_master(x: Tensor, p: Tensor) -> bool:
    master, weights = local_values(x), local_values(p)
    if master is None or weights is None or not weights.element_size() < 4 <= master.element_size():
        return False
    first = torch.arange(min(weights.numel(), master.numel(), 256), device=master.device)
    copy, own = master.take(first).cpu(), weights.take(first.to(weights.device)).cpu()
    return bool(own.any()) and torch.allclose(copy, own.to(copy.dtype), rtol=2**-7, atol=1e-7)
