"""The size of Adam's update."""

import sympy as sp
from sympy import Expr

from theory.proof import Claims, Formula, Lemma, geometric_sum, proves, same, solve_for

beta1, beta2, sigma = sp.symbols("beta_1 beta_2 sigma", positive=True)
snr = sp.Symbol("r", nonnegative=True)
k = sp.Symbol("k", integer=True, nonnegative=True)
t = sp.Symbol("t", integer=True, positive=True)


def weight(beta: Expr) -> Expr:
    """Return the weight, in a moment, of the gradient from k steps ago."""
    return (1 - beta) * beta**k


@proves("adam_update_size")
def stationary() -> Claims:
    r"""Adam's stationary update.

    The update is $\eta m / \sqrt{v}$, with $\epsilon = 0$. Gradients are independent, with
    standard deviation $\sigma$ and mean $r\sigma$. The run is long, and $\beta_2$ is so near 1 that
    $v$ is at its mean. $s$ is the RMS update over $\eta$.
    """
    mean = geometric_sum(weight(beta1) * snr * sigma, k, sp.oo)
    variance = geometric_sum(weight(beta1) ** 2 * sigma**2, k, sp.oo)
    second = geometric_sum(weight(beta2) * ((snr * sigma) ** 2 + sigma**2), k, sp.oo)
    stated = ((1 - beta1) / (1 + beta1) + snr**2) / (1 + snr**2)
    yield Formula("stationary size", "s^2", (mean**2 + variance) / second, stated)


@proves("adam_step_bound", "adam_step_after_silence")
def bound() -> Claims:
    r"""The bound on Adam's step.

    At step $t$ the corrected moments are $m = \sum a_k g_k$ and $v = \sum b_k g_k^2$, over the
    gradient $g_k$ of $k$ steps ago, with $\epsilon = 0$. By Cauchy and Schwarz,
    $m^2 / v \le \sum a_k^2 / b_k = B^2$, whatever the gradients. The last formula is for $t$ equal
    gradients after so many zeros that the bias corrections are 1.
    """
    a, b = (weight(beta) / geometric_sum(weight(beta), k, t) for beta in (beta1, beta2))

    # Summed over k with x = m/v, this inequality reads 2 m^2/v - m^2/v <= sum of a^2/b.
    x, g, a_k = sp.symbols("x g a_k", real=True)
    b_k = sp.Symbol("b_k", positive=True)
    slack = sp.factor(a_k**2 / b_k - (2 * x * a_k * g - x**2 * b_k * g**2))
    yield Lemma(
        r"each term has $2 x a_k g_k - x^2 b_k g_k^2 \le a_k^2/b_k$; sum them at $x = m/v$",
        slack.is_nonnegative,
    )
    squared = geometric_sum(a**2 / b, k, t)
    ratio = beta1**2 / beta2
    corrections = (1 - beta2**t) / (1 - beta1**t) ** 2
    long_run = (1 - beta1) ** 2 / ((1 - beta2) * (1 - ratio))
    yield Formula("bound at step t", "B^2", squared, long_run * corrections * (1 - ratio**t))

    witness = solve_for(g, slack.subs(x, 1), 0).subs({a_k: a, b_k: b})
    reached = geometric_sum(a * witness, k, t) ** 2 / geometric_sum(b * witness**2, k, t)
    growth = witness / witness.subs(k, k + 1)
    yield Formula("growth of the worst gradients", "g_k / g_{k+1}", growth, beta2 / beta1)
    yield Lemma("those gradients reach the bound, so it is tight", same(reached, squared))

    limit = geometric_sum(weight(beta1) ** 2 / weight(beta2), k, sp.oo)
    yield Formula("bound in a long run", "B^2", limit, long_run)

    burst = geometric_sum(weight(beta1), k, t) ** 2 / geometric_sum(weight(beta2), k, t)
    yield Formula("step after silence", "s^2", burst, (1 - beta1**t) ** 2 / (1 - beta2**t))


DERIVATIONS = [stationary, bound]
