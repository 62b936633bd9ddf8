"""Gradient descent on a quadratic."""

import sympy as sp

from theory.grid import e, eta, m, outward
from theory.proof import Claims, Formula, proves, solve_for

curvature, start, x, t = sp.symbols("lambda x_0 x t", positive=True)
n, j = sp.symbols("n j", positive=True, integer=True)


@proves("quadratic_freeze")
def descent() -> Claims:
    r"""Gradient descent on a quadratic.

    The loss is $\lambda x^2/2$ at a distance $x$ from the optimum. Descent starts at $x_0$, with
    $\eta\lambda < 1$. The weight freezes between $2^e$ and $2^{e+1}$, at the first value within
    $x^*$ of the optimum. Each mantissa bit divides the bound on the loss by 4, and adds the same
    number of steps.

    The rounded run moves by whole gaps. Where its update rounds to $j$ gaps it moves $j$ gaps a
    step, so from an update of $n + 1/2$ gaps it needs $H_n / (\eta\lambda)$ steps, for a small
    $\eta\lambda$. It therefore freezes earlier than the unrounded reference run predicts.
    """
    loss = curvature * x**2 / 2
    update = eta * loss.diff(x)
    stall = solve_for(x, update, outward())
    yield Formula("stall distance", "x^*", stall, 2 ** (e - m - 1) / (eta * curvature))
    stated = 2 ** (2 * (e - m) - 3) / (eta**2 * curvature)
    yield Formula("bound on the loss floor", "L^*", loss.subs(x, stall), stated)

    factor, path = sp.Symbol("factor", positive=True), sp.Function("path")
    after = sp.rsolve(path(n + 1) - factor * path(n), path(n), {path(0): start})
    # Step t starts from the distance after t - 1 steps.
    step = solve_for(t, sp.expand_log(sp.log(after.subs(n, t - 1))), sp.log(x))
    step = step.subs(factor, sp.expand((x - update) / x)).subs(x, stall)
    distance = 2 ** (e - m - 1) / (eta * curvature)
    stated = 1 + sp.log(distance / start) / sp.log(1 - eta * curvature)
    yield Formula("reference's freeze step", "t", step, stated)

    # With gaps as the unit, the update rounds to j over a stretch of this length.
    half = sp.Rational(1, 2)
    stretch = solve_for(x, update, j + half) - solve_for(x, update, j - half)
    rounded = sp.summation(sp.simplify(stretch / j), (j, 1, n))
    yield Formula("rounded run's steps", "t", rounded, sp.harmonic(n) / (eta * curvature))
    unrounded = sp.integrate(1 / update, (x, *(solve_for(x, update, y) for y in (half, n + half))))
    lead = sp.limit(sp.simplify((unrounded - rounded) * eta * curvature), n, sp.oo)
    stated = sp.log(2) - sp.EulerGamma
    yield Formula(
        "rounded run's lead, from a distant start", r"\eta\lambda\,\Delta t", lead, stated
    )


DERIVATIONS = [descent]
