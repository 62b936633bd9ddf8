"""Where each schedule crosses a rate."""

import sympy as sp

from theory.proof import Claims, Formula, Lemma, proves, same, solve_for

peak, floor, rate = sp.symbols("eta_max eta_min eta", positive=True)
p, t, warmup, start, total = sp.symbols("p t W S T", positive=True)


@proves("freeze_step", "moving_window")
def crossings() -> Claims:
    r"""The freeze step of a schedule.

    Step $t$, from 1, uses $f(t-1)$. The rate rises in a line from 0 over $W$ steps, and decays from
    $\eta_{max}$ to $\eta_{min}$ between $S$ and $T$. $S$ is $W$, but for warm-up-stable-decay,
    which decays linearly over its last steps. The critical rate $\eta$ lies between the two and
    does not change. The decay meets it at the fraction $p$. The freeze step is the first whole
    step from $t_{freeze}$ on, and the first moving step is the first one after $t_{thaw}$.
    """
    span = peak - floor
    linear = floor + span * (1 - p)
    yield Formula("linear and wsd", "p", solve_for(p, linear, rate), (peak - rate) / span)

    shape = (1 + sp.cos(sp.pi * p)) / 2
    roots = sp.solve(sp.Eq(floor + span * shape, rate), p)
    (root,) = (r for r in roots if same(r.subs(rate, peak), 0))
    yield Formula("cosine", "p", root, sp.acos((2 * rate - peak - floor) / span) / sp.pi)
    turns = sp.solveset(shape.diff(p), p, sp.Interval.open(0, 1))
    yield Lemma(
        "the cosine falls without turning, so it crosses once",
        turns == sp.EmptySet and shape.subs(p, 0) > shape.subs(p, 1),
    )

    exponential = sp.expand_log(sp.log(peak * (floor / peak) ** p))
    root = solve_for(p, exponential, sp.log(rate))
    yield Formula("exponential", "p", root, sp.log(rate / peak) / sp.log(floor / peak))

    step = solve_for(t, (t - 1 - start) / (total - start), p)
    yield Formula("end of the window", "t_{freeze}", step, 1 + start + (total - start) * p)
    step = solve_for(t, peak * (t - 1) / warmup, rate)
    yield Formula("start of the window", "t_{thaw}", step, 1 + warmup * rate / peak)


DERIVATIONS = [crossings]
