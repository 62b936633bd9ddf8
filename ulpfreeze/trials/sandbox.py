"""Training on the user's own objects, and leaving them as they were.

The parameters are pointed at copies, so the user's values are never written to. A deep copy of the
model would miss a loss or an optimizer that refers to the original.
"""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ulpfreeze.errors import InputError
from ulpfreeze.optim.low_precision import LowPrecision
from ulpfreeze.optim.widening import is_short, widen
from ulpfreeze.optim.wrapper import chain, parameters_of
from ulpfreeze.trials.task import MakeOptimizer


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


@contextmanager
def borrowed(model: Module, make_optimizer: MakeOptimizer) -> Iterator[list[Optimizer]]:
    """The model in training mode, on float32 copies of its weights, with its optimizers."""
    with ExitStack() as stack:
        originals: dict[Tensor, Tensor] = {p: p.data for p in model.parameters()}
        for p, data in originals.items():
            stack.callback(_restore_parameter, p, data, p.grad, p.requires_grad)
        # A short layer cannot feed a float32 one, so all of them are widened, or none.
        short = any(p.requires_grad and is_short(p) for p in originals)

        def copied(x: Tensor) -> Tensor:
            return widen(x) if short and is_short(x) else x.detach().clone()

        for module in model.modules():
            buffers = dict(module._buffers)
            stack.callback(setattr, module, "training", module.training)
            stack.callback(_refill, module._buffers, buffers)
            module._buffers.update(tree_map_only(Tensor, copied, buffers))
        for p in originals:
            p.grad = None
            if p.requires_grad or (short and is_short(p)):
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
    return tree_map_only(Tensor, lambda x: x.float() if is_short(x) else x, arguments)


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
            if isinstance(p, Tensor) and not is_short(p):
                state.update({key: widen(value) for key, value in state.items() if is_short(value)})
        yield
