"""Which optimizers `fix` can step a few weights at a time, and how few."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.optim.twin import steps_tensors_independently
from ulpfreeze.optim.widening import is_low_precision
from ulpfreeze.support.arrays import StateDict, dtype_name

# These classes update each weight from its own gradient and state alone. A subclass may not.
_ELEMENTWISE = re.compile(
    r"torch\.optim\..*\.(SGD|ASGD|AdamW?|NAdam|RAdam|Adamax|Adadelta|Adagrad|RMSprop|Rprop)"
    r"|lion_pytorch\.lion_pytorch\.Lion"
)
# These treat each tensor independently, so they need no trial step.
_TENSORWISE = re.compile(r"(torch\.optim|bitsandbytes|torchao\.optim\.adam|transformers)\..*")
_POOLS = re.compile(r"LBFGS|Prodigy.*|DAdapt.*|CDRGE")
_USE_MASTERS = "Keep the weights in float32, and use autocast for the arithmetic"


def _qualified_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_elementwise(kind: type) -> bool:
    return bool(_ELEMENTWISE.fullmatch(_qualified_name(kind)))


def trained_in_low_precision(optimizer: Optimizer) -> Iterator[tuple[StateDict, Tensor]]:
    for group in optimizer.param_groups:
        for p in group["params"]:
            if is_low_precision(p) and (p.requires_grad or p.grad is not None):
                yield group, p


def check_steps_itself(optimizer: Optimizer) -> None:
    """Refuse a wrapper, whose own parameter groups may be only for show."""
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value
        for inner in items if isinstance(value, list | tuple | dict) else [value]:
            is_other = isinstance(inner, Optimizer) and inner is not optimizer
            if is_other and any(trained_in_low_precision(inner)):
                raise InputError(
                    f"fix cannot change {type(optimizer).__name__}, which steps another optimizer: "
                    f"pass that {type(inner).__name__} to fix"
                )


def check_fixable(optimizer: Optimizer, kind: type) -> None:
    """Refuse an optimizer of class `kind`, if its name, options or tensors rule a fix out."""
    name = kind.__name__
    check_steps_itself(optimizer)
    if any(_POOLS.fullmatch(base.__name__) for base in kind.__mro__):
        raise _pooling_error(name)
    if hasattr(optimizer, "fused_backward"):  # LOMO's
        raise InputError(f"fix cannot change {name}, which never calls step(). {_USE_MASTERS}")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise InputError(f"fix cannot change {name} with differentiable=True. {_USE_MASTERS}")
    for _, p in trained_in_low_precision(optimizer):
        if p.dtype not in (torch.bfloat16, torch.float16):
            raise InputError(
                f"fix rounds to bfloat16 and float16, and {name} has a {dtype_name(p)} parameter: "
                "emulate that format on float32 parameters, with ulpfreeze.optim.LowPrecision"
            )


def check_independent(optimizer: Optimizer, kind: type) -> None:
    """Refuse an unknown optimizer if a trial shows that a tensor's update depends on the others."""
    if is_elementwise(kind) or _TENSORWISE.fullmatch(_qualified_name(kind)):
        return
    # An optimizer may have another rule for matrices than for vectors.
    largest_first = sorted(trained_in_low_precision(optimizer), key=lambda pair: -pair[1].numel())
    smallest = {p.ndim: (group, p) for group, p in largest_first if p.numel()}
    if not all(steps_tensors_independently(optimizer, kind, *pair) for pair in smallest.values()):
        raise _pooling_error(kind.__name__)


def _pooling_error(name: str) -> InputError:
    return InputError(
        f"fix cannot change {name}, which needs all the tensors at once: in float32 they would "
        f"take as much memory as a master copy. {_USE_MASTERS}"
    )
