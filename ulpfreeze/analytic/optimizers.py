"""Typical update sizes of other optimizers than Adam, on independent Gaussian gradients."""

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.support.checks import check_choice

MUON_SCALINGS = ("original", "match_rms_adamw", "spectral_norm", "none")
_MAX_LAGS = 100_000


def sgd_update_size(momentum: ArrayLike = 0.0, *, nesterov: bool = False) -> np.ndarray:
    """Return the steady-state RMS of SGD's update on noisy gradients.

    Args:
        momentum: The momentum, as in `torch.optim.SGD`.
        nesterov: Whether it uses Nesterov momentum, as in `torch.optim.SGD`.

    Returns:
        The RMS update, divided by the learning rate and by the gradient's RMS.

    Raises:
        InputError: If `momentum` is outside [0, 1).
    """
    mu = check.beta("momentum", momentum)
    if nesterov:
        return np.sqrt((1 + mu) ** 2 + mu**4 / (1 - mu**2))
    return np.sqrt(1 / (1 - mu**2))


def rmsprop_update_size(momentum: ArrayLike = 0.0) -> np.ndarray:
    """Return the steady-state RMS of RMSprop's update, with its second moment at its mean.

    Args:
        momentum: The momentum, as in `torch.optim.RMSprop`.

    Returns:
        The RMS update divided by the learning rate.

    Raises:
        InputError: If `momentum` is outside [0, 1).
    """
    return sgd_update_size(momentum)


def adafactor_update_size(beta1: ArrayLike = 0.0, *, clip: ArrayLike = 1.0) -> np.ndarray:
    """Return the steady-state RMS of Adafactor's update.

    It assumes that each gradient's variance is a factor of its row times a factor of its column.

    Args:
        beta1: The decay of the first moment, or 0 if there is none.
        clip: The threshold at which Adafactor clips the update's RMS.

    Returns:
        The RMS update divided by the step size. The step size is the learning rate, times the
        weights' RMS if Adafactor scales by that.

    Raises:
        InputError: If `beta1` is outside [0, 1), or `clip` is not above 0.
    """
    b1, d = check.broadcast(beta1=check.beta("beta1", beta1), clip=check.positive("clip", clip))
    return np.minimum(d, 1) * np.sqrt((1 - b1) / (1 + b1))


def lion_update_size(
    beta1: ArrayLike = 0.9, beta2: ArrayLike = 0.99, *, steps: ArrayLike = 1
) -> np.ndarray:
    """Return the RMS of the sum of consecutive Lion updates.

    One update is a sign, so the result is 1 for one step. Consecutive signs are correlated, so it
    rises with `steps`: to 6.8 at the default betas, whereas the same measure for Adam rises to 1.

    Args:
        beta1: The weight of the momentum in the update's direction.
        beta2: The decay of the momentum.
        steps: The number of updates to sum.

    Returns:
        The RMS of the sum, divided by the learning rate and by the square root of `steps`.

    Raises:
        InputError: If a beta is outside [0, 1), or `steps` is not a positive integer.
    """
    b1, b2, n = check.broadcast(
        beta1=check.beta("beta1", beta1),
        beta2=check.beta("beta2", beta2),
        steps=check.positive_integer("steps", steps),
    )
    momentum_variance = b1**2 * (1 - b2) / (1 + b2)
    correlation = (momentum_variance * b2 + b1 * (1 - b1) * (1 - b2)) / (
        momentum_variance + (1 - b1) ** 2
    )
    lags = np.arange(1, min(n.max(), _MAX_LAGS))
    agreement = 2 / np.pi * np.arcsin(correlation[..., None] * b2[..., None] ** (lags - 1))
    return np.sqrt(1 + 2 * (agreement * np.maximum(1 - lags / n[..., None], 0)).sum(axis=-1))


def muon_update_size(rows: ArrayLike, columns: ArrayLike, scaling: str = "original") -> np.ndarray:
    """Return the RMS of Muon's update of a matrix, if all the update's singular values are 1.

    Five Newton-Schulz steps give an update up to a fifth smaller, and smaller still on gradients of
    low rank.

    Args:
        rows: The matrix's number of rows.
        columns: Its number of columns.
        scaling: torch's `adjust_lr_fn` (`original` or `match_rms_adamw`), `spectral_norm` or
            `none`.

    Returns:
        The RMS update divided by the learning rate.

    Raises:
        InputError: If `scaling` is unknown, or `rows` or `columns` is not a positive integer.
    """
    m, n = check.broadcast(
        rows=check.positive_integer("rows", rows),
        columns=check.positive_integer("columns", columns),
    )
    check_choice("scaling", scaling, MUON_SCALINGS)
    squared_factors = {
        "original": np.maximum(1, m / n),
        "match_rms_adamw": 0.04 * np.maximum(m, n),
        "spectral_norm": m / n,
        "none": np.ones_like(m),
    }
    return np.sqrt(squared_factors[scaling] / np.maximum(m, n))
