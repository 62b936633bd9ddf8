"""Frozen shares and delivered progress, as expectations over the update."""

import sympy as sp

from theory.proof import Claims, Formula, Lemma, normal_density, proves, same

a, b, c, u, sigma, tau = sp.symbols("a b c u sigma tau", positive=True)
d, w = sp.symbols("d w", real=True)
root2 = sp.sqrt(2)


@proves("Histogram", "frozen_share")
def frozen_share() -> Claims:
    r"""The frozen share.

    A weight has thresholds $a$ downward and $b$ upward. Its update has RMS $\sigma$ and is
    independent of it. The frozen share is the mean, over the weights, of the probability $P$ that a
    weight does not change. For Gaussian weights of standard deviation $\tau$, each stored magnitude
    $c$ has the probability $p$. $\theta$ is the unit step function.
    """
    stays = sp.integrate(normal_density(d, sigma), (d, -a, b))
    stated = (sp.erf(a / (root2 * sigma)) + sp.erf(b / (root2 * sigma))) / 2
    yield Formula("Gaussian updates", "P", stays, stated)
    yield Lemma(
        r"$P$ falls as $\sigma$ grows, so each share has one critical size",
        stays.diff(sigma).is_negative,
    )

    inside = sp.Piecewise((1, (-a < d) & (d < b)), (0, True))
    sides = [inside.subs(d, sign * sigma) for sign in (-1, 1)]
    mean = sum(_as_step(side) for side in sides) / 2
    stated = (sp.Heaviside(a - sigma) + sp.Heaviside(b - sigma)) / 2
    yield Formula("sign updates, ties aside", "P", mean, stated)

    mass = 2 * sp.integrate(normal_density(w, tau), (w, c - a, c + b))
    stated = sp.erf((c + b) / (root2 * tau)) - sp.erf((c - a) / (root2 * tau))
    yield Formula("Gaussian weights", "p", mass, stated)


def _as_step(indicator: sp.Piecewise) -> sp.Expr:
    """Rewrite the indicator of one inequality as a unit step function."""
    (_, condition), _ = indicator.args
    return sp.Heaviside(condition.gts - condition.lts)


@proves("delivered_progress")
def delivered_progress() -> Claims:
    r"""Delivered progress.

    Delivered progress, $E[\text{applied} \cdot d] / E[d^2]$, is the share of the update $d$ that
    gets through rounding. The applied update is a staircase in $d$: it grows by a gap $u$ at each
    midpoint between representable values, at a distance $c$ above or below the weight. So the share
    is a sum with one term $T$ for each midpoint.
    """
    density = normal_density(d, sigma)
    power = sp.integrate(d**2 * density, (d, -sp.oo, sp.oo))
    above = sp.integrate(u * d * density, (d, c, sp.oo)) / power
    below = sp.integrate(-u * d * density, (d, -sp.oo, -c)) / power
    yield Formula("one midpoint, Gaussian updates", "T", above, u * normal_density(c, sigma))
    yield Lemma("a midpoint below the weight gives the same term", same(above, below))
    fine = sp.integrate((above + below) / u, (c, 0, sp.oo))
    yield Formula("all midpoints of a fine grid", r"\sum T", fine, sp.Integer(1))

    applied = u * sp.Heaviside(d - c)
    mean = sum((applied * d).subs(d, sign * sigma) for sign in (-1, 1)) / 2
    stated = u * sp.Heaviside(sigma - c) / (2 * sigma)
    yield Formula("one midpoint, sign updates", "T", mean / sigma**2, stated)


DERIVATIONS = [frozen_share, delivered_progress]
