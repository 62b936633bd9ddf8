"""Gaps and thresholds, from the definition of a float."""

import sympy as sp
from sympy import Expr

from theory.proof import Claims, Formula, Lemma, proves, same, solve_for

m = sp.Symbol("m", positive=True)
e, e_min = sp.symbols("e e_min", real=True)
k = sp.Symbol("k", nonnegative=True)
d, eta, s = sp.symbols("d eta s", positive=True)


def value(fraction: Expr, exponent: Expr, bits: Expr = m) -> Expr:
    """Return the normal number with this stored fraction, from 0 to 2^bits - 1."""
    return 2**exponent * (1 + fraction / 2**bits)


def halfway(here: Expr, neighbour: Expr) -> Expr:
    """Return the signed update after which both values are equally near."""
    x, a, b = sp.symbols("x a b", cls=sp.Dummy)
    update = solve_for(x, x**2, (a + x - b) ** 2)
    return sp.simplify(update.subs({a: here, b: neighbour}))


def outward(bits: Expr = m) -> Expr:
    return halfway(value(k, e, bits), value(k + 1, e, bits))


def inward_at_power_of_two() -> Expr:
    return -halfway(value(0, e), value(2**m - 1, e - 1))


@proves("ulp", "thresholds", "is_frozen")
def gaps() -> Claims:
    """Gaps and thresholds.

    A normal weight is $2^e (1 + k/2^m)$ and a subnormal one $2^{e_{min}} k/2^m$, for a whole $k$
    from 0 to $2^m - 1$. Rounding picks the nearer neighbour, and on a tie the even $k$. So a weight
    stays until its update $d$ passes the point where two values are equally near.
    """
    yield Formula("ULP", "u", value(k + 1, e) - value(k, e), 2 ** (e - m))
    last_gap = value(0, e + 1) - value(2**m - 1, e)
    yield Lemma("the gap up to the next power of two is also $u$", same(last_gap, 2 ** (e - m)))
    subnormal = 2**e_min * k / 2**m
    step = subnormal.subs(k, k + 1) - subnormal
    yield Formula("subnormal ULP", "u", step, 2 ** (e_min - m))
    yield Formula("threshold away from zero", "h", outward(), 2 ** (e - m - 1))
    inward = -halfway(value(k + 1, e), value(k, e))
    yield Formula("threshold toward zero", "h", inward, 2 ** (e - m - 1))
    at_edge = inward_at_power_of_two()
    yield Formula("threshold toward zero at a power of two", "h", at_edge, 2 ** (e - m - 2))


@proves("critical_lr", "largest_moving_weight", "mantissa_needed", "rho")
def limits() -> Claims:
    r"""The critical learning rate, weight and mantissa.

    The update is $d = \eta s$, at learning rate $\eta$. Each limit solves $d = h$ for a different
    unknown. The largest weight that changes is the largest power of two below its bound, and the
    mantissa needed is the first integer above its bound. $\rho = d / (2^{-(m+1)} |w|)$ is the
    indicator of Shang (arXiv 2607.09800), as third-party notes on that paper give it.
    """
    critical = solve_for(eta, eta * s, outward())
    yield Formula("critical lr", r"\eta^*", critical, 2 ** (e - m - 1) / s)

    w = sp.Symbol("w", positive=True)
    threshold = sp.expand(inward_at_power_of_two()).subs(2**e, w)
    bound = solve_for(w, eta * s, threshold)
    yield Formula("bound on a moving weight", "w^*", bound, 2 ** (m + 2) * eta * s)

    bits = sp.Symbol("bits", real=True)
    needed = sp.expand_log(solve_for(bits, d, outward(bits)))
    yield Formula("bound on the mantissa", "m^*", needed, e - 1 - sp.log(d) / sp.log(2))

    rho = d / (2 ** -(m + 1) * value(k, e))
    yield Formula("rho at the threshold", r"\rho", rho.subs(d, outward()), 2**m / (2**m + k))
    lowest = rho.subs({d: inward_at_power_of_two(), k: 0})
    yield Formula("rho toward zero at a power of two", r"\rho", lowest, sp.Rational(1, 2))
    at_threshold = sp.simplify(rho.subs(d, outward()))
    falls = sp.simplify(at_threshold.diff(k)).is_negative
    yield Lemma(
        r"between two powers of two, $\rho$ at the threshold falls from 1 toward 1/2",
        falls and same(at_threshold.subs(k, 0), 1) and same(at_threshold.subs(k, 2**m), lowest),
    )


DERIVATIONS = [gaps, limits]
