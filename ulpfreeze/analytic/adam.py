"""The size of Adam's update, in units of the learning rate. Its epsilon is taken as 0."""

import numpy as np
from numpy.typing import ArrayLike

from ulpfreeze.analytic import _arguments as check


def adam_update_size(beta1: ArrayLike = 0.9, *, snr: ArrayLike = 0.0) -> np.ndarray:
    """The stationary RMS of Adam's update over the lr: 0.229 on pure noise, at beta1 0.9.

    `snr` is the gradient's mean over its standard deviation. Assumes independent gradients and a
    second moment at its mean: on Gaussian noise it is within 1% for beta2 of 0.99 or more, and up
    to 2.5% high at 0.95. Rare or heavy-tailed gradients, such as an embedding's, give other sizes.
    Raises InputError unless 0 <= `beta1` < 1 and `snr` >= 0.
    """
    b1, ratio = check.together(beta1=check.beta("beta1", beta1), snr=check.limit("snr", snr))
    return np.sqrt(1 - 2 * b1 / (1 + b1) / (1 + ratio**2))


def adam_step_bound(
    beta1: ArrayLike = 0.9, beta2: ArrayLike = 0.999, *, step: ArrayLike | None = None
) -> np.ndarray:
    """The largest update over the lr that any gradients can give at `step`, bias-corrected.

    Gradients that grow by `beta2 / beta1` a step reach it. With no `step` it is the limit of a long
    run: 7.27 at the default betas, and infinite if `beta1^2 >= beta2`. Raises InputError unless
    `beta1` and `beta2` are in [0, 1).
    """
    b1, b2, t = check.together(
        beta1=check.beta("beta1", beta1),
        beta2=check.beta("beta2", beta2),
        step=np.asarray(np.inf) if step is None else check.count("step", step),
    )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        ratio = np.where(b1 == 0, 0.0, b1**2 / b2)
        series = np.where(np.isinf(ratio), np.inf, np.expm1(t * np.log(ratio)) / (ratio - 1))
    terms = np.where((ratio == 1) | (t == 1), t, series)
    return (1 - b1) / (1 - b1**t) * np.sqrt((1 - b2**t) / (1 - b2) * terms)


def adam_step_after_silence(
    steps: ArrayLike, beta1: ArrayLike = 0.9, beta2: ArrayLike = 0.999
) -> np.ndarray:
    """The update over the lr after `steps` equal gradients that follow a long run of zeros.

    At the default betas it peaks at 6.57, after 12 steps: the lr is no bound on a step. Raises
    InputError unless `beta1` and `beta2` are in [0, 1), and `steps` is 1 or more.
    """
    k, b1, b2 = check.together(
        steps=check.count("steps", steps),
        beta1=check.beta("beta1", beta1),
        beta2=check.beta("beta2", beta2),
    )
    return (1 - b1**k) / np.sqrt(1 - b2**k)
