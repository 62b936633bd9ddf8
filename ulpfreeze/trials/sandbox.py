"""Training on the user's own objects, and leaving them as they were.

The trained parameters and the buffers are pointed at copies, so their values are never written to.
All else is saved, and put back after each run. A deep copy of the model would miss a loss or an
optimizer that refers to the original.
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
from ulpfreeze.trials.saved_state import GENERATORS, SavedState
from ulpfreeze.trials.task import MakeOptimizer, Task


@contextmanager
def own_random_state(model: Module) -> Iterator[None]:
    """Python's, NumPy's and torch's, on the CPU and on the model's devices."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in _accelerators(model):
            api = torch.get_device_module(device)
            stack.callback(api.set_rng_state, api.get_rng_state(device), device)
        yield


def reseed(model: Module, seed: int) -> None:
    """Those same generators alone: torch.manual_seed would reach every device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    for device in _accelerators(model):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def _accelerators(model: Module) -> set[torch.device]:
    return {p.device for p in model.parameters() if p.device.type != "cpu"}


def saved_without_weights(*roots: object) -> SavedState:
    """For loaders and trainers, while no model runs."""
    return SavedState(roots, skip=lambda value: isinstance(value, Module))


def saved_for_runs(task: Task) -> SavedState:
    """What a run may change and `borrowed` does not copy, such as frozen parameters."""
    model, widened = task.model, _is_widened(task.model)
    copied = [p for p in model.parameters() if p.requires_grad or (widened and is_low_precision(p))]
    skipped = {id(tensor) for tensor in (*copied, *model.buffers())}
    roots = [model, *task.loss_state, *_named_by(task.loss)]
    return SavedState(roots, skip=lambda value: id(value) in skipped)


def _named_by(loss: object) -> list[object]:
    """The modules and generators that a loss uses, such as a teacher. Its logs are left to it."""
    if isinstance(loss, functools.partial):
        named = [*_named_by(loss.func), *loss.args, *loss.keywords.values()]
    elif inspect.ismethod(loss):
        named = [*_named_by(loss.__func__), *_named_by(loss.__self__)]
    elif inspect.isfunction(loss):
        named = [loss.__globals__.get(name) for name in loss.__code__.co_names]
        named += [*(loss.__defaults__ or ()), *(loss.__kwdefaults__ or {}).values()]
        for cell in loss.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                named.append(cell.cell_contents)
    else:
        named = [loss, *getattr(loss, "__dict__", {}).values()]
    return [value for value in named if isinstance(value, (Module, *GENERATORS))]


def _is_widened(model: Module) -> bool:
    """A low-precision layer cannot feed a float32 one, so all of them are widened, or none."""
    return any(p.requires_grad and is_low_precision(p) for p in model.parameters())


@contextmanager
def borrowed(model: Module, make_optimizer: MakeOptimizer) -> Iterator[list[Optimizer]]:
    """The model in training mode, on float32 copies of its weights, with its optimizers."""
    with ExitStack() as stack:
        originals: dict[Tensor, Tensor] = {p: p.data for p in model.parameters()}
        for p, data in originals.items():
            stack.callback(_restore_parameter, p, data, p.grad, p.requires_grad)
        short = _is_widened(model)

        def copied(x: Tensor) -> Tensor:
            return widen(x) if short and is_low_precision(x) else x.detach().clone()

        for module in model.modules():
            buffers = dict(module._buffers)
            stack.callback(setattr, module, "training", module.training)
            stack.callback(_refill, module._buffers, buffers)
            module._buffers.update(tree_map_only(Tensor, copied, buffers))
        for p in originals:
            p.grad = None
            if p.requires_grad or (short and is_low_precision(p)):
                p.data = copied(p)
        if short:
            stack.enter_context(model.register_forward_pre_hook(_widen_inputs, with_kwargs=True))
        if not model.training:  # otherwise, what is in eval mode is so on purpose
            model.train()

        optimizers = _checked(make_optimizer(model), originals)
        for optimizer in optimizers:  # it may be the user's own, and not a new one
            stack.enter_context(_borrowed_state(optimizer))
            for p in parameters_of(optimizer):
                if p.requires_grad and p.data_ptr() == originals[p].data_ptr():
                    p.data = copied(p)
        yield optimizers


def _restore_parameter(p: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    p.grad = None
    p.data, p.grad, p.requires_grad = data, grad, requires_grad


def _refill(mapping: dict, items: dict) -> None:
    mapping.clear()
    mapping.update(items)


def _widen_inputs(_: Module, *arguments: object) -> tuple:
    return tree_map_only(Tensor, lambda x: x.float() if is_low_precision(x) else x, arguments)


def _checked(made: object, parameters: dict[Tensor, Tensor]) -> list[Optimizer]:
    chains = [chain(each) for each in (made if isinstance(made, list | tuple) else [made])]
    if any(isinstance(link, LowPrecision) for links in chains for link in links):
        raise InputError(
            "make_optimizer gave a LowPrecision, and the trial does the rounding itself: "
            "return the optimizer inside it, and name its rounding in `fixes`"
        )
    optimizers = [links[0] for links in chains]
    held = [p for optimizer in optimizers for p in parameters_of(optimizer)]
    if not all(p in parameters for p in held):
        raise InputError(
            "the optimizer holds a parameter that the model does not: make it from the model that "
            "make_optimizer is given, and put any other trained module in that model too"
        )
    if not any(p.requires_grad for p in held):
        raise InputError("nothing would train: give the optimizer a parameter with requires_grad")
    return optimizers


@contextmanager
def _borrowed_state(optimizer: Optimizer) -> Iterator[None]:
    with ExitStack() as stack:
        for link in chain(optimizer):
            attributes = dict(vars(link))
            stack.callback(_refill, vars(link), attributes)
            memo = {id(p): p for p in parameters_of(link)}
            for name, value in attributes.items():
                if isinstance(value, dict | list) and not name.startswith("_optimizer_"):
                    vars(link)[name] = copy.deepcopy(value, memo)
        for p, state in optimizer.state.items():
            if isinstance(p, Tensor) and not is_low_precision(p):
                state.update(
                    {key: widen(value) for key, value in state.items() if is_low_precision(value)}
                )
        yield
