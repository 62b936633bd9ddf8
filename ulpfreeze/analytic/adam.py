"""The size of Adam's update, in units of the learning rate. Its epsilon is taken as 0."""

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check


def adam_update_size(beta1: ArrayLike = 0.9, *, snr: ArrayLike = 0.0) -> np.ndarray:
    """Return the steady-state RMS of Adam's update, in units of the learning rate.

    It assumes independent gradients and a second moment at its mean. On Gaussian noise it is within
    1% for a beta2 of 0.99 or more, and up to 2.5% too high at 0.95. Rare or heavy-tailed gradients,
    such as an embedding's, give other sizes.

    Args:
        beta1: The decay of the first moment.
        snr: The gradient's mean divided by its standard deviation.

    Returns:
        The RMS update divided by the learning rate: 0.229 on pure noise at a beta1 of 0.9.

    Raises:
        InputError: If `beta1` is outside [0, 1), or `snr` is negative.
    """
    b1, ratio = check.broadcast(
        beta1=check.beta("beta1", beta1), snr=check.not_negative_or_infinite("snr", snr)
    )
    return np.sqrt(1 - 2 * b1 / (1 + b1) / (1 + ratio**2))


def adam_step_bound(
    beta1: ArrayLike = 0.9, beta2: ArrayLike = 0.999, *, step: ArrayLike | None = None
) -> np.ndarray:
    """Return the largest bias-corrected Adam update that any gradients can produce.

    Gradients that grow by a factor of `beta2 / beta1` at each step reach this bound.

    Args:
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        step: The step, counted from 1, or None for the limit of a long run.

    Returns:
        The bound, in units of the learning rate. In a long run it is 7.27 at the default betas, and
        infinite if `beta1^2 >= beta2`.

    Raises:
        InputError: If a beta is outside [0, 1), or `step` is not a positive integer.
    """
    b1, b2, t = check.broadcast(
        beta1=check.beta("beta1", beta1),
        beta2=check.beta("beta2", beta2),
        step=np.asarray(np.inf) if step is None else check.positive_integer("step", step),
    )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratio = np.where(b1 == 0, 0.0, b1**2 / b2)
        series = np.where(np.isinf(ratio), np.inf, np.expm1(t * np.log(ratio)) / (ratio - 1))
    terms = np.where((ratio == 1) | (t == 1), t, series)
    return (1 - b1) / (1 - b1**t) * np.sqrt((1 - b2**t) / (1 - b2) * terms)


def adam_step_after_silence(
    steps: ArrayLike, beta1: ArrayLike = 0.9, beta2: ArrayLike = 0.999
) -> np.ndarray:
    """Return Adam's update after some equal gradients that follow a long run of zero gradients.

    At the default betas it peaks at 6.57 after 12 steps, so the learning rate does not bound a
    step.

    Args:
        steps: The number of equal gradients.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.

    Returns:
        The update, in units of the learning rate.

    Raises:
        InputError: If a beta is outside [0, 1), or `steps` is not a positive integer.
    """
    k, b1, b2 = check.broadcast(
        steps=check.positive_integer("steps", steps),
        beta1=check.beta("beta1", beta1),
        beta2=check.beta("beta2", beta2),
    )
    return (1 - b1**k) / np.sqrt(1 - b2**k)
