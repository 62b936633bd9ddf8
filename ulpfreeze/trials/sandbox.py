"""Training the user's own model and optimizer, and leaving them as they were.

The trained parameters and the buffers are pointed at copies, so their values are never written to.
Everything else is saved, and restored after each run. A deep copy of the model would not do, since
the loss function or the optimizer may refer to the original.
"""

import copy
import functools
import inspect
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ulpfreeze.errors import InputError
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.optim.widening import is_low_precision, widen
from ulpfreeze.optim.wrapper import chain, parameters_of
from ulpfreeze.trials.task import MakeOptimizer, Task
from ulpfreeze.trials.user_state import GENERATORS, SavedState


@contextmanager
def preserved_random_state(model: Module) -> Iterator[None]:
    """Restore Python's, NumPy's and torch's generators on exit, also on the model's devices."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in _accelerators(model):
            device_module = torch.get_device_module(device)
            stack.callback(device_module.set_rng_state, device_module.get_rng_state(device), device)
        yield


def reseed(model: Module, seed: int) -> None:
    """Seed only the generators that `preserved_random_state` restores.

    torch.manual_seed would also seed every other device.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(model):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def _accelerators(model: Module) -> set[torch.device]:
    return {p.device for p in model.parameters() if p.device.type != "cpu"}


def save_loaders(task: Task) -> SavedState:
    """Save the state that drawing batches may change. No model runs then, so none is saved."""
    return SavedState([task.batches, task.held_out], skip=lambda value: isinstance(value, Module))


def save_for_runs(task: Task) -> SavedState:
    """Save what a run may change and `training_on_copies` does not copy, like frozen weights."""
    model, upcast = task.model, _needs_upcast(task.model)
    copied = [p for p in model.parameters() if p.requires_grad or (upcast and is_low_precision(p))]
    skipped = {id(tensor) for tensor in (*copied, *model.buffers())}
    roots = [model, *task.loss_state, *_used_by(task.loss)]
    return SavedState(roots, skip=lambda value: id(value) in skipped)


def _used_by(loss: object) -> list[object]:
    """Return the modules and generators that a loss function uses, such as a teacher model.

    Its other objects, such as a list that it logs to, are not restored.
    """
    if isinstance(loss, functools.partial):
        used = [*_used_by(loss.func), *loss.args, *loss.keywords.values()]
    elif inspect.ismethod(loss):
        used = [*_used_by(loss.__func__), *_used_by(loss.__self__)]
    elif inspect.isfunction(loss):
        used = [loss.__globals__.get(name) for name in loss.__code__.co_names]
        used += [*(loss.__defaults__ or ()), *(loss.__kwdefaults__ or {}).values()]
        for cell in loss.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                used.append(cell.cell_contents)
    else:
        used = [loss, *getattr(loss, "__dict__", {}).values()]
    return [value for value in used if isinstance(value, (Module, *GENERATORS))]


def _needs_upcast(model: Module) -> bool:
    """True if any trained weight is in low precision.

    Then the frozen ones are upcast too, since a low-precision layer cannot feed a float32 one.
    """
    return any(p.requires_grad and is_low_precision(p) for p in model.parameters())


@contextmanager
def training_on_copies(model: Module, make_optimizer: MakeOptimizer) -> Iterator[list[Optimizer]]:
    """Put the model in training mode on float32 copies of its weights, and yield its optimizers."""
    with ExitStack() as stack:
        originals: dict[Tensor, Tensor] = {p: p.data for p in model.parameters()}
        for p, data in originals.items():
            stack.callback(_restore_parameter, p, data, p.grad, p.requires_grad)
        upcast = _needs_upcast(model)

        def copied(x: Tensor) -> Tensor:
            return widen(x) if upcast and is_low_precision(x) else x.detach().clone()

        for module in model.modules():
            buffers = dict(module._buffers)
            stack.callback(setattr, module, "training", module.training)
            stack.callback(_refill, module._buffers, buffers)
            module._buffers.update(tree_map_only(Tensor, copied, buffers))
        for p in originals:
            p.grad = None
            if p.requires_grad or (upcast and is_low_precision(p)):
                p.data = copied(p)
        if upcast:
            stack.enter_context(model.register_forward_pre_hook(_upcast_inputs, with_kwargs=True))
        if not model.training:  # otherwise, a submodule in eval mode was put there on purpose
            model.train()

        optimizers = _checked_optimizers(make_optimizer(model), originals)
        for optimizer in optimizers:  # it may be the user's existing optimizer, not a new one
            stack.enter_context(_copied_optimizer_state(optimizer))
            for p in parameters_of(optimizer):  # make_optimizer may have unfrozen some
                if p.requires_grad and p.data_ptr() == originals[p].data_ptr():
                    p.data = copied(p)
        yield optimizers


def _restore_parameter(p: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    p.grad = None
    p.data, p.grad, p.requires_grad = data, grad, requires_grad


def _refill(mapping: dict, items: dict) -> None:
    mapping.clear()
    mapping.update(items)


def _upcast_inputs(_: Module, *arguments: object) -> tuple:
    return tree_map_only(Tensor, lambda x: x.float() if is_low_precision(x) else x, arguments)


def _checked_optimizers(made: object, parameters: dict[Tensor, Tensor]) -> list[Optimizer]:
    """Return what make_optimizer gave as a list, or raise InputError if a trial cannot use it."""
    given = made if isinstance(made, list | tuple) else [made]
    chains = [chain(optimizer) for optimizer in given]  # each from its outermost wrapper inward
    if any(isinstance(layer, LowPrecision) for layers in chains for layer in layers):
        raise InputError(
            "make_optimizer returned a LowPrecision, but a trial does the rounding itself: return "
            "the optimizer that it wraps, and pass its rounding in `fixes`"
        )
    optimizers = [layers[0] for layers in chains]
    optimized = [p for optimizer in optimizers for p in parameters_of(optimizer)]
    if not all(p in parameters for p in optimized):
        raise InputError(
            "the optimizer has a parameter that is not in the model: build it from the model that "
            "make_optimizer is given, and add any other trained module to that model"
        )
    if not any(p.requires_grad for p in optimized):
        raise InputError("nothing would train: give the optimizer a parameter with requires_grad")
    return optimizers


@contextmanager
def _copied_optimizer_state(optimizer: Optimizer) -> Iterator[None]:
    """Give the optimizer a float32 copy of its state, and put the original back on exit."""
    with ExitStack() as stack:
        for layer in chain(optimizer):
            attributes = dict(vars(layer))
            stack.callback(_refill, vars(layer), attributes)
            memo = {id(p): p for p in parameters_of(layer)}
            for name, value in attributes.items():
                if isinstance(value, dict | list) and not name.startswith("_optimizer_"):
                    vars(layer)[name] = copy.deepcopy(value, memo)
        for p, state in optimizer.state.items():
            if isinstance(p, Tensor) and not is_low_precision(p):
                state.update(
                    {key: widen(value) for key, value in state.items() if is_low_precision(value)}
                )
        yield
