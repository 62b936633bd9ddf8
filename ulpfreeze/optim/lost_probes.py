"""Zero-order training's second freeze: a probe too small to change the stored weight."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels.quantize import quantize
from ulpfreeze.support.arrays import named_arrays
from ulpfreeze.support.checks import check_number


@dataclass(frozen=True)
class ProbeFreeze:
    """What a probe of +-epsilon does to weights that are stored in a format.

    lost_share: coordinates at which both sides round away, so that the loss says nothing of them.
    one_sided_share: those at which one side does, at a power of two or on a tie.
    delivered: the mean stored width of a probe, over the intended `2 * epsilon`.
    tensors: the lost share of each tensor.
    """

    lost_share: float
    one_sided_share: float
    delivered: float
    tensors: dict[str, float]


def probe_freeze(weights: object, fmt: object, epsilon: float) -> ProbeFreeze:
    """How much of a probe of size `epsilon` survives in `fmt`.

    weights: a module (its trained parameters), a mapping of names to tensors, or one tensor.
    Returns a `ProbeFreeze`. Raises InputError if no weight trains, or one is not finite in `fmt`.
    """
    fmt, epsilon = get_format(fmt), check_number("epsilon", epsilon, zero=False)
    tensors, totals = {}, np.zeros(4)
    for name, stored in _stored(weights, fmt).items():
        up, down = _ends(stored, fmt, epsilon)
        same_up, same_down = up == stored, down == stored
        lost, width = int((same_up & same_down).sum()), (up - down).sum(dtype=torch.float64)
        tensors[name] = lost / stored.numel()
        totals += stored.numel(), lost, int((same_up ^ same_down).sum()), float(width) / 2 / epsilon
    lost_share, one_sided_share, delivered = (totals[1:] / totals[0]).tolist()
    return ProbeFreeze(lost_share, one_sided_share, delivered, tensors)


def smallest_epsilon(weights: object, fmt: object, *, lost_share: float = 0.0) -> float:
    """The smallest float32 epsilon whose probes are lost at no more than `lost_share` of `weights`.

    Weights grow in training, so ask it of the largest that the run will hold. Its `fmt` and errors
    (InputError) are those of `probe_freeze`.
    """
    fmt, lost_share = get_format(fmt), check_number("lost_share", lost_share, most=1)
    tensors = list(_stored(weights, fmt).values())
    allowed = lost_share * sum(stored.numel() for stored in tensors)
    largest = max(fmt.smallest, *(float(stored.abs().max()) for stored in tensors))
    # Positive floats are ordered as their bits are, so 31 halvings find the very float.
    lost_at, usable_at = 0, int(np.float32(min(2 * largest, 3e38)).view(np.int32))
    while usable_at - lost_at > 1:
        middle, lost = (lost_at + usable_at) // 2, 0
        for stored in tensors:
            up, down = _ends(stored, fmt, float(np.int32(middle).view(np.float32)))
            lost += int(((up == stored) & (down == stored)).sum())
        lost_at, usable_at = (lost_at, middle) if lost <= allowed else (middle, usable_at)
    return float(np.int32(usable_at).view(np.float32))


def _ends(stored: Tensor, fmt: Format, epsilon: float) -> tuple[Tensor, Tensor]:
    return quantize(stored + epsilon, fmt), quantize(stored - epsilon, fmt)


def _stored(weights: object, fmt: Format) -> dict[str, Tensor]:
    if isinstance(weights, torch.nn.Module):
        weights = {name: p for name, p in weights.named_parameters() if p.requires_grad}
    stored = {}
    arrays = named_arrays(weights) if isinstance(weights, Mapping) else {"weights": weights}
    for name, value in arrays.items():
        if not isinstance(value, Tensor | np.ndarray):
            raise InputError(
                f"{name} is a {type(value).__name__}: give a module, a state dict or a tensor"
            )
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
        if tensor.is_floating_point() and tensor.numel():
            wide = tensor if tensor.dtype == torch.float64 else tensor.float()
            stored[name] = quantize(wide, fmt)
            if not stored[name].isfinite().all():
                raise InputError(
                    f"{name} is not finite in {fmt.name}: check the weights, or scale the format"
                )
    if not stored:
        raise InputError(
            "weights holds no trained floating-point tensor: give a model that has one"
        )
    return stored
