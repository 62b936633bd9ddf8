"""Probes of zero-order training that are too small to change a low-precision weight."""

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

    Attributes:
        lost_share: the share of the weights at which both +epsilon and -epsilon round away, so
            that the loss carries no information about them.
        one_sided_share: the share at which only one of the two does, as at a power of two or a tie.
        delivered: the mean distance between the two rounded values, divided by `2 * epsilon`.
        tensors: the lost share of each tensor, by name.
    """

    lost_share: float
    one_sided_share: float
    delivered: float
    tensors: dict[str, float]


def probe_freeze(weights: object, fmt: object, epsilon: float) -> ProbeFreeze:
    """Measure how much of a zero-order probe survives rounding to a format.

    Args:
        weights: a module (its trainable parameters), a mapping of names to tensors, or one tensor.
        fmt: the format that the weights are stored in.
        epsilon: the size of the probe.

    Returns:
        The shares of the weights at which the probe is lost, wholly or on one side.

    Raises:
        InputError: if `epsilon` is not positive, there is no trainable floating-point weight, or a
            weight is not finite in `fmt`.
    """
    fmt, epsilon = get_format(fmt), check_number("epsilon", epsilon, zero=False)
    tensors, totals = {}, np.zeros(4)
    for name, stored in _stored_weights(weights, fmt).items():
        up, down = _probed_values(stored, fmt, epsilon)
        same_up, same_down = up == stored, down == stored
        lost = int((same_up & same_down).sum())
        one_sided = int((same_up ^ same_down).sum())
        distance = float((up - down).sum(dtype=torch.float64))
        tensors[name] = lost / stored.numel()
        totals += stored.numel(), lost, one_sided, distance / 2 / epsilon
    lost_share, one_sided_share, delivered = (totals[1:] / totals[0]).tolist()
    return ProbeFreeze(lost_share, one_sided_share, delivered, tensors)


def smallest_epsilon(weights: object, fmt: object, *, lost_share: float = 0.0) -> float:
    """Find the smallest probe size that survives rounding to a format.

    Weights grow during training, so pass the largest weights that the run will have.

    Args:
        weights: a module (its trainable parameters), a mapping of names to tensors, or one tensor.
        fmt: the format that the weights are stored in.
        lost_share: the share of the weights at which the probe may be lost.

    Returns:
        The smallest float32 epsilon that is lost at no more than `lost_share` of the weights.

    Raises:
        InputError: if `lost_share` is not from 0 to 1, there is no trainable floating-point
            weight, or a weight is not finite in `fmt`.
    """
    fmt, lost_share = get_format(fmt), check_number("lost_share", lost_share, most=1)
    tensors = list(_stored_weights(weights, fmt).values())
    allowed = lost_share * sum(stored.numel() for stored in tensors)
    largest = max(fmt.smallest, *(float(stored.abs().max()) for stored in tensors))
    # Positive floats sort as their bit patterns do, so 31 bisections of those find the exact float.
    lost_at, usable_at = 0, int(np.float32(min(2 * largest, 3e38)).view(np.int32))
    while usable_at - lost_at > 1:
        middle, lost = (lost_at + usable_at) // 2, 0
        for stored in tensors:
            up, down = _probed_values(stored, fmt, float(np.int32(middle).view(np.float32)))
            lost += int(((up == stored) & (down == stored)).sum())
        if lost <= allowed:
            usable_at = middle
        else:
            lost_at = middle
    return float(np.int32(usable_at).view(np.float32))


def _probed_values(stored: Tensor, fmt: Format, epsilon: float) -> tuple[Tensor, Tensor]:
    return quantize(stored + epsilon, fmt), quantize(stored - epsilon, fmt)


def _stored_weights(weights: object, fmt: Format) -> dict[str, Tensor]:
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
            upcast = tensor if tensor.dtype == torch.float64 else tensor.float()
            stored[name] = quantize(upcast, fmt)
            if not stored[name].isfinite().all():
                raise InputError(
                    f"{name} is not finite in {fmt.name}: check the weights, "
                    "or use a :scaled format"
                )
    if not stored:
        raise InputError(
            "weights holds no trained floating-point tensor: give a model that has one"
        )
    return stored
