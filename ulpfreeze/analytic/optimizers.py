"""The usual size of other optimizers' updates over the lr, on independent Gaussian noise."""

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check
from ulpfreeze.support.checks import check_choice

MUON_SCALINGS = ("original", "match_rms_adamw", "spectral_norm", "none")
_MOST_LAGS = 100_000


def sgd_update_size(momentum: ArrayLike = 0.0, *, nesterov: bool = False) -> np.ndarray:
    """The stationary RMS of SGD's update, over the lr and the gradient's own RMS.

    `nesterov` is as torch's. Raises InputError unless 0 <= `momentum` < 1.
    """
    mu = check.beta("momentum", momentum)
    return np.sqrt((1 + mu) ** 2 + mu**4 / (1 - mu**2) if nesterov else 1 / (1 - mu**2))


def rmsprop_update_size(momentum: ArrayLike = 0.0) -> np.ndarray:
    """The stationary RMS of RMSprop's update over the lr, with its second moment at its mean.

    Raises InputError unless 0 <= `momentum` < 1.
    """
    return sgd_update_size(momentum)


def adafactor_update_size(beta1: ArrayLike = 0.0, *, clip: ArrayLike = 1.0) -> np.ndarray:
    """The stationary RMS of Adafactor's update over its step size.

    That is the lr, times the weights' RMS where it scales by that. Assumes that each gradient's
    variance is a row's factor times a column's. Raises InputError unless 0 <= `beta1` < 1 and
    `clip` > 0.
    """
    b1, d = check.together(beta1=check.beta("beta1", beta1), clip=check.positive("clip", clip))
    return np.minimum(d, 1) * np.sqrt((1 - b1) / (1 + b1))


def lion_update_size(
    beta1: ArrayLike = 0.9, beta2: ArrayLike = 0.99, *, steps: ArrayLike = 1
) -> np.ndarray:
    """The RMS of the sum of so many of Lion's updates, over the lr and the root of `steps`.

    One update is a sign, so it is 1 at one step. The signs persist, so it rises: to 6.8 at the
    default betas, where Adam's rises to 1. Raises InputError unless `beta1` and `beta2` are
    in [0, 1).
    """
    b1, b2, n = check.together(
        beta1=check.beta("beta1", beta1),
        beta2=check.beta("beta2", beta2),
        steps=check.count("steps", steps),
    )
    memory = b1**2 * (1 - b2) / (1 + b2)
    first = (memory * b2 + b1 * (1 - b1) * (1 - b2)) / (memory + (1 - b1) ** 2)
    lags = np.arange(1, min(n.max(), _MOST_LAGS))
    agreement = 2 / np.pi * np.arcsin(first[..., None] * b2[..., None] ** (lags - 1))
    return np.sqrt(1 + 2 * (agreement * np.maximum(1 - lags / n[..., None], 0)).sum(axis=-1))


def muon_update_size(rows: ArrayLike, columns: ArrayLike, scaling: str = "original") -> np.ndarray:
    """The RMS of Muon's update of a matrix over the lr, if all its singular values are 1.

    Five Newton-Schulz steps leave it up to a fifth smaller, and more so on gradients of low rank.
    `scaling` is torch's `adjust_lr_fn`, `spectral_norm` or `none`. Raises InputError for another,
    or if `rows` or `columns` is not a whole number.
    """
    m, n = check.together(rows=check.count("rows", rows), columns=check.count("columns", columns))
    squares = np.maximum(1, m / n), 0.04 * np.maximum(m, n), m / n, np.ones_like(m)
    factor = squares[MUON_SCALINGS.index(check_choice("scaling", scaling, MUON_SCALINGS))]
    return np.sqrt(factor / np.maximum(m, n))
