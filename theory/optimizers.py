"""The size of other optimizers' updates."""

import sympy as sp

from theory.adam import beta1, beta2, k, weight
from theory.proof import Claims, Formula, Lemma, geometric_sum, proves, same

mu, d = sp.symbols("mu d", positive=True)
m, n = sp.symbols("m n", integer=True, positive=True)


@proves("sgd_update_size", "rmsprop_update_size", "adafactor_update_size")
def momenta() -> Claims:
    r"""SGD, RMSprop and Adafactor.

    Gradients are independent, with mean 0 and variance 1, and the run is long. $s$ is the RMS
    update over $\eta$. SGD's buffer is $b = \mu b + g$, and Nesterov's update is $g + \mu b$.
    RMSprop and Adafactor first divide by the root of a second moment, which is taken at its mean,
    so their variance is 1 for any gradients. RMSprop then has SGD's buffer. Adafactor clips the RMS
    at $d \le 1$, and averages by $\beta_1$.
    """
    buffer = geometric_sum(mu ** (2 * k), k, sp.oo)
    yield Formula("SGD and RMSprop", "s^2", buffer, 1 / (1 - mu**2))
    nesterov = (1 + mu) ** 2 + geometric_sum(mu ** (2 * k + 4), k, sp.oo)
    yield Formula("Nesterov", "s^2", nesterov, (1 + 2 * mu - 2 * mu**3) / (1 - mu**2))
    averaged = geometric_sum((d * weight(beta1)) ** 2, k, sp.oo)
    yield Formula("Adafactor", "s^2", averaged, d**2 * (1 - beta1) / (1 + beta1))


@proves("lion_update_size")
def lion() -> Claims:
    r"""Lion.

    The update is $\eta$ times the sign of $c = \beta_1 m + (1 - \beta_1) g$, where $m$ averages the
    earlier gradients by $\beta_2$. They are independent, standard and Gaussian. Two values of $c$
    that are $j$ steps apart have the correlation $\rho_1 \beta_2^{j-1}$, and the product of their
    signs has the mean $a_j$. So the sum of $N$ updates has the variance
    $\eta^2 (N + 2 \sum_j (N - j) a_j)$.
    """
    older = beta1 * weight(beta2)  # the weight of the gradient from k + 1 steps ago
    variance = (1 - beta1) ** 2 + geometric_sum(older**2, k, sp.oo)
    shared = (1 - beta1) * older.subs(k, 0) + geometric_sum(older * older.subs(k, k + 1), k, sp.oo)
    memory = beta1**2 * (1 - beta2) / (1 + beta2)
    stated = (memory * beta2 + beta1 * (1 - beta1) * (1 - beta2)) / (memory + (1 - beta1) ** 2)
    yield Formula("correlation at one step", r"\rho_1", shared / variance, stated)

    # Two such values are projections of an isotropic Gaussian on lines at an angle of acos(rho).
    rho = sp.Symbol("rho", positive=True)
    agreement = (1 - 2 * sp.acos(rho) / sp.pi).rewrite(sp.asin)
    yield Formula("agreement of the signs", "a", agreement, 2 * sp.asin(rho) / sp.pi)


@proves("muon_update_size")
def muon() -> Claims:
    r"""Muon.

    The update of an $m \times n$ matrix, with $m \le n$, is $\eta f$ times a matrix whose $m$
    singular values are 1. Its squared norm is their sum of squares. $s$ is its RMS over $\eta$. The
    factor $f$ is $\sqrt{\max(1, \mathrm{rows} / \mathrm{columns})}$ by default, and $0.2 \sqrt{n}$
    to match AdamW.
    """
    f = sp.Symbol("f", positive=True)
    size = sp.sqrt(sp.summation(f**2, (k, 1, m)) / (m * n))
    yield Formula("size", "s", size, f / sp.sqrt(n))
    matched = size.subs(f, sp.sqrt(n) / 5)
    yield Lemma("matched to AdamW, it is 0.2 for every shape", same(matched, sp.Rational(1, 5)))


DERIVATIONS = [momenta, lion, muon]
