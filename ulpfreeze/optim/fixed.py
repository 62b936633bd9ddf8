"""`fix`: changing an optimizer in place, so that it loses no update of a 16-bit weight."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.kernels.tensors import has_memory
from ulpfreeze.optim import fixable, state_dicts
from ulpfreeze.optim.adamw import AdamW
from ulpfreeze.optim.adamw_steps import FusedSteps
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.optim.scaling import UnscalesGradients, is_capturing_cuda_graph
from ulpfreeze.optim.twin import without_hooks
from ulpfreeze.optim.widened_step import WidenedStep
from ulpfreeze.optim.widening import Float32Stepper, StandIn, is_low_precision, replaced
from ulpfreeze.optim.wrapper import chain, steps_taken
from ulpfreeze.ranks.shards import local
from ulpfreeze.rules import (
    FIX_ROUNDING,
    FIX_ROUNDING_KEY,
    FIX_STEPS_KEY,
    FIX_VERSION_KEY,
    rounding_in,
)
from ulpfreeze.rules.adam import VERSION_KEY
from ulpfreeze.support.arrays import StateDict
from ulpfreeze.support.checks import check_choice, check_seed
from ulpfreeze.support.frames import in_dcp_state_dict
from ulpfreeze.support.uncompiled import uncompiled

T = TypeVar("T")
STATE_VERSION = 1
_COUNT_KEY = "ulpfreeze_step"  # in each group, like the keys of `rules`; it selects the random bits
_ALREADY = {
    "stochastic": "rounds stochastically",
    "kahan": "uses Kahan summation",
    "master": "keeps float32 master weights",
}


def fix(optimizer: T, rounding: str = "stochastic", seed: int = 0) -> T:
    """Change an optimizer in place, so that its bfloat16 and float16 weights lose no update.

    The update is computed in float32, a few weights at a time. The weights and any 16-bit state
    are then rounded stochastically. float32 parameters are stepped as before.

    Call it before or after creating a scheduler, `accelerator.prepare` or loading a checkpoint. A
    second call does nothing. An optimizer that already keeps small updates gets only a warning.

    Args:
        optimizer: a torch optimizer, or Accelerate's or Lightning's wrapper of one.
        rounding: "stochastic", or "kahan", which keeps the rounding error of each weight in 2 more
            bytes and adds it to later updates.
        seed: fixes the random bits. Give every rank the same seed, and each optimizer in one
            process a different one.

    Returns:
        The same object.

    Raises:
        InputError: if an option is out of range, or the optimizer cannot update a few tensors at a
            time, as LBFGS and Prodigy cannot. It is not changed then.
    """
    check_choice("rounding", rounding, ("stochastic", "kahan"))
    seed = check_seed(seed)
    nested = chain(optimizer)
    inner: Any = nested[-1]
    kind: Any = type(inner)
    if isinstance(inner, _Fixed):
        if (earlier := vars(inner)[FIX_ROUNDING]) != rounding:
            _leave(inner, earlier)
        return optimizer
    if own := _own_compensation(nested):
        _leave(inner, own)
        return optimizer

    fixable.check_steps_itself(inner)
    patched = vars(inner).get("step")
    wraps_own_step = getattr(patched, "__wrapped__", None) is kind.step
    is_schedulers = wraps_own_step and hasattr(patched, "_wrapped_by_lr_sched")
    if any(fixable.trained_in_low_precision(inner)):
        fixable.check_fixable(inner, kind)
        if patched is not None and not is_schedulers:
            raise _bypass_error(inner)
        try:
            fixable.check_independent(inner, kind)
        except InputError:
            raise
        except Exception:  # it cannot step yet, as on the meta device; its first step checks again
            pass
    if is_schedulers:  # it calls the old class's step
        del inner.step
    inner.__class__ = _fixed_class(kind)
    vars(inner).update({FIX_ROUNDING: rounding, "_ulpfreeze_seed": seed})
    inner.register_step_pre_hook(_refuse_the_old_step)
    return optimizer


def _own_compensation(nested: list[Optimizer]) -> str | None:
    """Return how the optimizer already keeps small updates, if it does."""
    inner = nested[-1]
    for wrapper in nested:
        if isinstance(wrapper, LowPrecision):
            if wrapper.rounding == "nearest":
                raise InputError(
                    "fix cannot change LowPrecision, which rounds the weights itself: give it "
                    'rounding="stochastic"'
                )
            return wrapper.rounding
    rounding = rounding_in([vars(inner), *inner.param_groups])
    # A group can carry our AdamW's options into torch's, through a checkpoint.
    if not isinstance(inner, AdamW) and any(VERSION_KEY in group for group in inner.param_groups):
        return None
    has_fp16 = any(p.dtype == torch.float16 for _, p in fixable.trained_in_low_precision(inner))
    if rounding == "stochastic" and has_fp16 and not isinstance(inner, AdamW):
        return None  # other libraries round only bfloat16 stochastically
    return None if rounding == "nearest" else rounding


def _leave(optimizer: Optimizer, rounding: str) -> None:
    name = type(optimizer).__name__
    message = f"ulpfreeze: this {name} already {_ALREADY[rounding]}, so fix left it as it is."
    warnings.warn(message, stacklevel=3)


def _bypass_error(optimizer: Optimizer) -> InputError:
    return InputError(
        f"{type(optimizer).__name__}.step was stored or wrapped before fix, as by torch.compile or "
        "by Accelerate's fp16 mode, so it would still lose updates: call fix before that"
    )


def _refuse_the_old_step(optimizer: Any, *_: object) -> None:
    if not optimizer._in_fixed_step and any(fixable.trained_in_low_precision(optimizer)):
        raise _bypass_error(optimizer)


@functools.cache
def _fixed_class(kind: type) -> type:
    """It keeps the name, by which trainers and our own rules recognize an optimizer."""
    attributes = {"_own_class": kind, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (_Fixed, kind), attributes)


def _blank(kind: type) -> object:
    """Pickles of a fixed optimizer name this function."""
    return object.__new__(_fixed_class(kind))


class _Fixed(UnscalesGradients, Optimizer):  # type: ignore[misc]
    """Comes before an optimizer's own class, `_own_class`, in the class that `fix` gives it."""

    _own_class: Any
    _ulpfreeze_seed = 0
    _in_fixed_step = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Only `type(optimizer)(...)` comes here."""
        super().__init__(*args, **kwargs)
        vars(self)[FIX_ROUNDING] = "stochastic"

    def __reduce_ex__(self, protocol: object) -> tuple:
        settings = {FIX_ROUNDING: vars(self)[FIX_ROUNDING], "_ulpfreeze_seed": self._ulpfreeze_seed}
        return _blank, (self._own_class,), self.__getstate__() | settings

    def __setstate__(self, state: StateDict) -> None:
        """torch calls this on loading a state dict too."""
        super().__setstate__(state)
        vars(self).pop("_fused", None)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        own = vars(self).get("_step_supports_amp_scaling", False)  # True for torch's fused steps
        return own or super()._step_supports_amp_scaling

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    @functools.cached_property
    def _fused(self) -> FusedSteps:
        return FusedSteps(_fits_the_kernel)

    @functools.cached_property
    def _is_16_bit(self) -> dict[str, bool]:
        fixable.check_fixable(self, self._own_class)  # the model may have been cast since `fix`
        fixable.check_independent(self, self._own_class)
        return {}

    @uncompiled
    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._opt_called = self._in_fixed_step = True  # a scheduler reads the first
        try:
            return self._step_between_hooks(*args, **kwargs)
        finally:
            self._in_fixed_step = False

    # These keep torch from adding its hooks again, and a scheduler from wrapping the step.
    step.hooked = step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    @Optimizer.profile_hook_step
    def _step_between_hooks(self, *args: Any, **kwargs: Any) -> Any:
        own_step = functools.partial(without_hooks(self._own_class.step), self)
        if not any(fixable.trained_in_low_precision(self)):
            return own_step(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        options = {name: value for name, value in kwargs.items() if name != "closure"}
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if (gradient_factor := self._gradient_factor()) is not None:
            self._update(functools.partial(own_step, **options), gradient_factor)
        return loss

    @torch.no_grad()
    def _update(self, own_step: Callable[[], object], gradient_factor: float) -> None:
        is_16_bit, rounding = self._is_16_bit, vars(self)[FIX_ROUNDING]
        has_kernel = self._own_class in (torch.optim.AdamW, torch.optim.Adam)
        widened, others = self._without_the_kernel(has_kernel)
        count = self._steps_so_far() + 1
        if has_kernel:
            settings = {"rounding": rounding, "seed": self._ulpfreeze_seed}
            groups = [group | settings for group in self.param_groups]
            self._fused.step(groups, self.state, gradient_factor)
        if widened or others:
            # A subclass's `super().step()` would run the hooks again, and a fused step would
            # unscale the gradients again.
            unset: StateDict = {"_optimizer_step_pre_hooks": {}, "_optimizer_step_post_hooks": {}}
            with (
                replaced(self, grad_scale=None, found_inf=None, **unset),
                Float32Stepper(self, gradient_factor) as stepper,
            ):
                seed, kahan = self._ulpfreeze_seed, rounding == "kahan"
                step = WidenedStep(
                    stepper, self._own_class, own_step, kahan, seed, count, is_16_bit
                )
                step.take(widened)
                _step_in_full_precision(stepper, own_step, others)
            torch.autograd.graph.increment_version(widened)  # the kernels write through addresses
        if not in_dcp_state_dict():  # DCP calls step() only to create the state
            self._mark(count, stepped=True)

    def _without_the_kernel(self, has_kernel: bool) -> tuple[dict[Tensor, int], list[Tensor]]:
        """Return the parameters for its own step: the 16-bit ones by index, and the others."""
        widened, others = {}, []
        pairs = ((group, p) for group in self.param_groups for p in group["params"])
        for index, (group, p) in enumerate(pairs):
            if p.grad is None or (has_kernel and _fits_the_kernel(group, p)):
                continue
            if is_low_precision(p):
                _check_can_widen(self, p, index)
                widened[p] = index
            else:
                others.append(p)
        return widened, others

    def _steps_so_far(self) -> int:
        counts = [group[_COUNT_KEY] for group in self.param_groups if _COUNT_KEY in group]
        return max(counts) if counts else steps_taken(self) or 0

    def _mark(self, count: int, stepped: bool) -> None:
        fixed_steps = max(group.get(FIX_STEPS_KEY, 0) for group in self.param_groups) + stepped
        marks = {FIX_VERSION_KEY: STATE_VERSION, FIX_ROUNDING_KEY: vars(self)[FIX_ROUNDING]}
        for group in self.param_groups:
            group.update(marks | {_COUNT_KEY: count, FIX_STEPS_KEY: fixed_steps})

    def state_dict(self) -> StateDict:
        # DCP loads only the keys that this has, and fails on those that the checkpoint lacks. So
        # before a first step, ask for our count only if the optimizer has none of its own.
        if in_dcp_state_dict() and steps_taken(self) is None:
            self._mark(self._steps_so_far(), stepped=False)
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict, *args: Any, **kwargs: Any) -> None:
        groups = state_dict.get("param_groups", ())
        version = max((group.get(FIX_VERSION_KEY, 0) for group in groups), default=0)
        if version > STATE_VERSION:
            raise InputError(f"the state dict has version {version}: upgrade ulpfreeze to load it")
        # torch would cast all state to the parameter's dtype. Ours is loaded as it was saved.
        with state_dicts.loading_as(self, torch.uint8 if version else torch.bfloat16):
            super().load_state_dict(state_dict, *args, **kwargs)


def _fits_the_kernel(group: StateDict, p: Tensor) -> bool:
    """For a group of torch's Adam or AdamW."""
    coupled_decay = group["weight_decay"] and not group["decoupled_weight_decay"]
    return is_low_precision(p) and not (coupled_decay or group["amsgrad"])


def _check_can_widen(optimizer: Optimizer, p: Tensor, index: int) -> None:
    if is_capturing_cuda_graph(p):
        raise InputError(
            f"a fixed {type(optimizer).__name__} counts its steps on the CPU, so a CUDA graph "
            "would replay the same random bits: call step() outside the graph"
        )
    if not has_memory(local(p)):
        raise InputError(
            f"parameter {index} has no memory of its own: if it is offloaded, load it back before "
            "step(), and use plain tensors"
        )


def _step_in_full_precision(
    stepper: Float32Stepper, own_step: Callable[[], object], parameters: list[Any]
) -> None:
    if not parameters:
        return
    if stepper.gradient_factor != 1:  # as the GradScaler would have
        torch._foreach_mul_([p.grad for p in parameters], stepper.gradient_factor)
    stepper.run(own_step, [StandIn(p, p, {}) for p in parameters])
