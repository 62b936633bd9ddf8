"""The step at which each schedule crosses a given learning rate."""

import sympy as sp

from theory.proof import Claims, Formula, Lemma, proves, same, solve_for

peak, floor, critical_lr = sp.symbols("eta_max eta_min eta", positive=True)
p, t, warmup, start, total = sp.symbols("p t W S T", positive=True)


@proves("freeze_step", "moving_window")
def crossings() -> Claims:
    r"""The freeze step of a schedule.

    Step $t$, counted from 1, uses the learning rate $f(t-1)$. That rises linearly from 0 over $W$
    steps, and decays from $\eta_{max}$ to $\eta_{min}$ between steps $S$ and $T$. $S$ equals $W$,
    except in warm-up-stable-decay (wsd), which decays linearly over its last steps. The critical
    learning rate $\eta$ is constant, and lies between $\eta_{min}$ and $\eta_{max}$. The decay
    reaches it after the fraction $p$. The freeze step is the first whole step from $t_{freeze}$ on,
    and the first step that changes the weight is the first one after $t_{thaw}$.
    """
    span = peak - floor
    linear = floor + span * (1 - p)
    yield Formula(
        "linear and wsd", "p", solve_for(p, linear, critical_lr), (peak - critical_lr) / span
    )

    shape = (1 + sp.cos(sp.pi * p)) / 2
    roots = sp.solve(sp.Eq(floor + span * shape, critical_lr), p)
    (root,) = (r for r in roots if same(r.subs(critical_lr, peak), 0))
    yield Formula("cosine", "p", root, sp.acos((2 * critical_lr - peak - floor) / span) / sp.pi)
    turns = sp.solveset(shape.diff(p), p, sp.Interval.open(0, 1))
    yield Lemma(
        "the cosine falls monotonically, so it crosses once",
        turns == sp.EmptySet and shape.subs(p, 0) > shape.subs(p, 1),
    )

    exponential = sp.expand_log(sp.log(peak * (floor / peak) ** p))
    root = solve_for(p, exponential, sp.log(critical_lr))
    yield Formula("exponential", "p", root, sp.log(critical_lr / peak) / sp.log(floor / peak))

    step = solve_for(t, (t - 1 - start) / (total - start), p)
    yield Formula("end of the window", "t_{freeze}", step, 1 + start + (total - start) * p)
    step = solve_for(t, peak * (t - 1) / warmup, critical_lr)
    yield Formula("start of the window", "t_{thaw}", step, 1 + warmup * critical_lr / peak)


DERIVATIONS = [crossings]
