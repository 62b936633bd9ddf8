"""Weight decay, Adam's second moment and moving averages."""

import sympy as sp

from theory.grid import e, inward_at_power_of_two, k, m, outward, value
from theory.proof import Claims, Formula, Lemma, normal_density, proves, same, solve_for

r, h, a, b, beta, beta2 = sp.symbols("r h a b beta beta_2", positive=True)


@proves("decay_stalls", "decay_limits")
def decay() -> Claims:
    r"""Decay.

    A value $w = 2^e (1 + k/2^m)$, above the smallest normal one, becomes $w (1 - r)$, which is
    rounded separately from any update. The decay rate $r$ is the learning rate times the weight
    decay, or $1 - \beta$ for a moment with no gradient. The value does not change below a decay
    rate $r^*$, which does not depend on $e$.
    """
    w = value(k, e)
    rate = sp.simplify(solve_for(r, w - w * (1 - r), outward()))
    yield Formula("critical decay rate", "r^*", rate, 1 / (2 * (2**m + k)))
    lowest = solve_for(r, r * value(0, e), inward_at_power_of_two())
    yield Formula("lowest, at a power of two", "r^*", lowest, 2 ** -(m + 2))
    yield Formula("highest, just above it", "r^*", rate.subs(k, 1), 1 / (2 ** (m + 1) + 2))
    yield Lemma(
        "$r^*$ falls with $k$ toward its value at the next power of two",
        sp.simplify(rate.diff(k)).is_negative and same(rate.subs(k, 2**m), lowest),
    )


@proves("second_moment_stall_chance")
def second_moment() -> Claims:
    r"""Adam's second moment.

    $v$ becomes $\beta_2 v + (1 - \beta_2) g^2$, rounded once, with $g \sim N(0, v)$. It does not
    change while $g^2/v$ is within $\rho$ of 1. Where $v$ is not given, its significand is the mean
    of a log-uniform one. Under rounding to nearest, $a^2 = \max(0, 1 - \rho)$ and $b^2 = 1 + \rho$.

    Under stochastic rounding, the probability of no change falls linearly to 0 at $2\rho$ from 1.
    There $a^2 = \max(0, 1 - 2\rho)$, $b^2 = 1 + 2\rho$, and
    $P = F(b) - F(a) - (G(a) + G(b))/2\rho$.
    """
    x, rho, v, g = sp.symbols("x rho v g", positive=True)
    significand = sp.integrate(2**x, (x, 0, 1))
    change = beta2 * v + (1 - beta2) * v * (1 + rho) - v
    width = solve_for(rho, change, outward()).subs(v, significand * 2**e)
    yield Formula("typical width", r"\rho", width, sp.log(2) / (2 ** (m + 1) * (1 - beta2)))

    def cdf(y: sp.Expr) -> sp.Expr:
        return sp.erf(y / sp.sqrt(2))

    density = 2 * normal_density(g, sp.Integer(1))
    yield Formula("chance of a smaller gradient", "F(b)", sp.integrate(density, (g, 0, b)), cdf(b))
    stays = sp.integrate(density, (g, a, b))
    yield Formula("stall chance, nearest", "P", stays, cdf(b) - cdf(a))

    lost = sp.integrate(sp.expand((g**2 - 1) * density), g)
    lost = lost.subs(g, b) - lost.subs(g, 1)
    stated = sp.sqrt(2 / sp.pi) * (sp.exp(-sp.S.Half) - b * sp.exp(-(b**2) / 2))
    yield Formula("loss to stochastic moves", "G(b)", lost, stated)


@proves("ema_dead_zone", "ema_stalls")
def moving_average() -> Claims:
    r"""A moving average.

    The average $w$ becomes $\beta w + (1 - \beta) (w + x)$, rounded once, for a target $x$ away.
    Its threshold on that side is $h$.
    """
    w, x = sp.symbols("w x", real=True)
    zone = solve_for(x, beta * w + (1 - beta) * (w + x) - w, h)
    yield Formula("dead zone", "x^*", zone, h / (1 - beta))


DERIVATIONS = [decay, second_moment, moving_average]
