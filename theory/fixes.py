"""Stochastic rounding and Kahan summation."""

import sympy as sp

from theory.grid import e, m, outward
from theory.proof import Claims, Formula, proves, solve_for

d, u, h = sp.symbols("d u h", positive=True)
n, levels = sp.symbols("n N", positive=True, integer=True)


@proves("stochastic_step", "stochastic_snr")
def stochastic() -> Claims:
    """Stochastic rounding.

    The exact result lies $d$ past a representable value, away from zero, in a gap $u > d$. A
    uniform random fraction of the gap is added, and the sum is truncated toward zero. With $r$
    random bits that fraction takes $N = 2^r$ values. Over $n$ steps the draws are independent, and
    $d$ and $u$ stay the same.
    """
    noise = sp.Symbol("noise", real=True)
    enough = solve_for(noise, d + noise * u, u)
    chance = sp.integrate(1, (noise, enough, 1))
    yield Formula("chance to round away", "p", chance, d / u)

    def expect(outcome: sp.Expr, p: sp.Expr = chance) -> sp.Expr:
        return p * outcome.subs(applied, u) + (1 - p) * outcome.subs(applied, 0)

    applied, z = sp.symbols("applied z", real=True)
    yield Formula("bias", r"E[\text{error}]", expect(applied - d), sp.Integer(0))
    yield Formula("variance", r"E[\text{error}^2]", expect((applied - d) ** 2), d * (u - d))

    draw = sp.Symbol("draw", integer=True)
    first = sp.ceiling(sp.expand(levels * enough))
    coarse = sp.summation(1 / levels, (draw, first, levels - 1)).rewrite(sp.floor)
    stated = u * sp.floor(levels * d / u) / levels - d
    yield Formula("bias with few bits", r"E[\text{error}]", expect(applied - d, coarse), stated)

    # Cumulants of independent steps add up.
    cumulants = n * sp.log(expect(sp.exp(z * applied)))
    mean, variance = (cumulants.diff(z, order).subs(z, 0) for order in (1, 2))
    yield Formula("signal to noise", r"\text{SNR}^2", mean**2 / variance, n * d / (u - d))


@proves("kahan_buffer_limit", "kahan_thresholds")
def kahan() -> Claims:
    """Kahan summation.

    Until the weight changes, the compensation buffer, with $m$ mantissa bits, only adds up equal
    updates $d$. It stops growing at the first power of two at or above $c^*$. The threshold $h$ of
    a weight is also a power of two, so an even weight never changes if $c^*$ is at most $h$.
    """
    c = sp.Symbol("c", positive=True)
    stop = solve_for(c, d, sp.expand(outward()).subs(2**e, c))
    yield Formula("buffer's limit", "c^*", stop, 2 ** (m + 1) * d)
    yield Formula("Kahan's threshold", "d^*", solve_for(d, stop, h), h / 2 ** (m + 1))


DERIVATIONS = [stochastic, kahan]
