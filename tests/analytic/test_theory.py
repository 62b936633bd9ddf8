"""The derivations hold, a wrong one fails, and the functions compute what was derived."""

import contextlib
import io
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sympy as sp
from pytest import approx

import theory
from tests.analytic.oracle import every_value
from theory import page
from theory.__main__ import main
from theory.proof import Formula, Lemma
from ulpfreeze import analytic
from ulpfreeze.analytic import Histogram, Schedule

pytestmark = pytest.mark.slow

DERIVATIONS = [derivation for topic in theory.TOPICS.values() for derivation in topic]

# Weights of bf16 that are not powers of two.
RNG = np.random.default_rng(0)
BF16 = {"m": 7.0, "e": RNG.integers(-12, 4, 50) * 1.0, "k": RNG.integers(1, 128, 50) * 1.0}
POWERS = 2 ** BF16["e"]
WEIGHTS = POWERS * (1 + BF16["k"] / 128)


def formulas():
    return {c.name: c for d in DERIVATIONS for c in d.claims if isinstance(c, Formula)}


def derived(name, **values):
    expression = formulas()[name].derived
    symbols = sorted(expression.free_symbols, key=str)
    function = sp.lambdify(symbols, expression, ["scipy", "numpy"])
    return function(*(values[symbol.name] for symbol in symbols))


def close(value):
    return approx(value, rel=1e-9, abs=0)


def test_every_derivation_holds_and_the_page_is_current(tmp_path):
    assert main(["--output", str(tmp_path / "page.md")]) == 0
    written, committed = (p.read_text("utf-8") for p in (tmp_path / "page.md", page.PATH))
    assert written == committed, "run `python -m theory`"


def test_the_pages_example_prints_what_it_says():
    example = re.search(r"```python\n(.*?)```", page.PATH.read_text("utf-8"), re.S)[1]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(example, {})
    assert output.getvalue().splitlines() == re.findall(r"^print.*  # (.*)$", example, re.M)


def test_every_public_function_has_a_derivation():
    covered = {name for derivation in DERIVATIONS for name in derivation.functions}
    assert covered == {name for name in analytic.__all__ if name.islower()} | {"Histogram"}


def test_a_wrong_formula_fails_the_command_and_writes_no_page(tmp_path):
    copy = shutil.copytree(Path(theory.__file__).parent, tmp_path / "theory") / "stalls.py"
    copy.write_text(copy.read_text().replace("h / (1 - beta))", "h / (1 + beta))"))
    command = [sys.executable, "-m", "theory", "--output", "page.md"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "dead zone: derived" in result.stderr and result.stderr.count("FAILED") == 1
    assert not (tmp_path / "page.md").exists()


def test_no_formula_survives_a_small_error():
    for formula in formulas().values():
        assert not replace(formula, stated=formula.stated + sp.Rational(1, 10**9)).holds()
    assert not Lemma("undecided", None).holds()


def test_gaps():
    assert analytic.ulp(WEIGHTS) == close(derived("ULP", **BF16))
    assert analytic.ulp(0.004, "e4m3") == derived("subnormal ULP", e_min=-6.0, m=3, k=2)
    down, up, _ = analytic.thresholds(WEIGHTS)
    assert up == close(derived("threshold away from zero", **BF16))
    assert down == close(derived("threshold toward zero", **BF16))
    edge = derived("threshold toward zero at a power of two", **BF16)
    assert analytic.thresholds(POWERS).down == close(edge)
    assert analytic.is_frozen(-POWERS, edge).all()
    assert not analytic.is_frozen(-POWERS, edge * 1.0001).any()


def test_limits():
    lr = analytic.critical_lr(WEIGHTS, update_per_lr=0.23)
    assert lr == close(derived("critical lr", s=0.23, **BF16))
    d = np.geomspace(1.1e-7, 1.3e-5, 50)
    bound = derived("bound on a moving weight", eta=d, s=0.23, m=7)
    largest = analytic.largest_moving_weight(d, update_per_lr=0.23)
    assert largest == close(2 ** np.floor(np.log2(bound)))
    bits = np.floor(derived("bound on the mantissa", d=d, **BF16)) + 1
    assert analytic.mantissa_needed(POWERS * 1.2, d) == close(bits)
    h = derived("threshold away from zero", **BF16)
    assert analytic.rho(WEIGHTS, h) == close(derived("rho at the threshold", **BF16))


def test_shares_and_progress():
    values = every_value("e4m3")
    midpoints, gaps = (values[1:] + values[:-1]) / 2, np.diff(values)
    at = np.searchsorted(values, [0.25, 0.28125, 2.0**-7])
    q, a, b = values[at], gaps[at - 1] / 2, gaps[at] / 2
    terms = {"u": gaps, "c": abs(midpoints - q[:, None])}
    for sigma in (1e-3, 0.009, 0.05, 0.4):
        for updates, share in [
            ("gaussian", "Gaussian updates"),
            ("sign", "sign updates, ties aside"),
        ]:
            expected = derived(share, a=a, b=b, sigma=sigma).mean()
            assert analytic.frozen_share(q, sigma, "e4m3", updates=updates) == approx(expected)
            name = f"one midpoint, {share.split(',')[0]}"
            expected = derived(name, sigma=sigma, **terms).sum(1).mean()
            progress = analytic.delivered_progress(q, sigma, "e4m3", updates=updates)
            assert progress == approx(expected, abs=2e-4)

    inner = values[1:-1]
    sides = {"a": gaps[:-1] / 2, "b": gaps[1:] / 2}
    chance = derived("Gaussian weights", c=inner, tau=0.5, **sides) / 2
    weights = Histogram.gaussian(0.5, "e4m3")
    size = weights.critical_size(0.7)
    assert chance @ derived("Gaussian updates", sigma=size, **sides) == close(0.7)


@pytest.mark.parametrize(
    ("kind", "name", "start"),
    [
        ("cosine", "cosine", 100),
        ("linear", "linear and wsd", 100),
        ("wsd", "linear and wsd", 8000),
        ("exponential", "exponential", 100),
    ],
)
def test_schedules(kind, name, start):
    lrs = {"eta": np.geomspace(1.3e-5, 9.7e-4, 30) * 1.001, "eta_max": 1e-3, "eta_min": 1e-5}
    schedule = Schedule(1e-3, 10_000, kind, warmup=100, min_lr=1e-5)
    end = derived("end of the window", p=derived(name, **lrs), S=start, T=10_000)
    assert analytic.freeze_step(schedule, lrs["eta"]) == close(np.ceil(end))
    thaw = derived("start of the window", W=100, **lrs)
    assert analytic.moving_window(schedule, lrs["eta"]).first == close(np.floor(thaw) + 1)


@pytest.mark.parametrize("m", [14, 18, 23])
def test_the_quadratic(m):
    values = {"e": 0.0, "m": m, "eta": 1e-3, "lambda": 2.0, "x_0": 0.75 - 1e-9}
    result = analytic.quadratic_freeze(1.875, 1.125 + 1e-9, 1e-3, f"m{m}", curvature=2)
    assert -(2.0**-m) < result.weight - (1.125 + 1e-9) - derived("stall distance", **values) <= 0
    assert 0.99 < result.loss / derived("bound on the loss floor", **values) <= 1
    assert result.reference_step == np.ceil(derived("reference's freeze step", **values))
    lead = derived("rounded run's lead, from a distant start") / 2e-3
    assert result.reference_step - result.step == approx(lead, abs=2)


def test_adam():
    betas = {"beta_1": np.array([0.5, 0.9, 0.95]), "beta_2": np.array([0.9, 0.999, 0.95])}
    b1, b2 = betas.values()
    assert analytic.adam_update_size(b1, snr=0.4) ** 2 == close(
        derived("stationary size", r=0.4, sigma=3, **betas)
    )
    assert analytic.adam_step_bound(b1, b2) ** 2 == close(derived("bound in a long run", **betas))
    bound = analytic.adam_step_bound(b1, b2, step=37)
    assert bound**2 == close(derived("bound at step t", t=37, **betas))
    burst = analytic.adam_step_after_silence(12, b1, b2)
    assert burst**2 == close(derived("step after silence", t=12, **betas))


def test_stochastic_rounding_and_kahan():
    u = derived("ULP", **BF16)
    values = {"u": u, "d": u * np.linspace(0.011, 0.97, 50), "N": 8, "n": 200}
    step = analytic.stochastic_step(WEIGHTS, values["d"])
    assert step.move_chance == close(derived("chance to round away", **values))
    assert step.bias == approx(derived("bias", **values))
    assert step.variance == close(derived("variance", **values))
    coarse = analytic.stochastic_step(WEIGHTS, values["d"], random_bits=3)
    assert coarse.bias == close(derived("bias with few bits", **values))
    snr = analytic.stochastic_snr(WEIGHTS, values["d"], 200)
    assert snr**2 == close(derived("signal to noise", **values))

    limit = derived("buffer's limit", m=7, **values)
    assert analytic.kahan_buffer_limit(values["d"]) == close(2 ** np.ceil(np.log2(limit)))
    threshold = analytic.kahan_thresholds(POWERS, buffer="fp32").up
    assert threshold == close(derived("Kahan's threshold", h=u / 2, m=23))


def test_stalls():
    rate = derived("critical decay rate", **BF16)
    assert analytic.decay_stalls(WEIGHTS, rate * 0.9999).all()
    assert not analytic.decay_stalls(WEIGHTS, rate * 1.0001).any()
    ends = [
        derived(name, **BF16) for name in ("lowest, at a power of two", "highest, just above it")
    ]
    for got, expected in zip(analytic.decay_limits(), ends, strict=True):
        assert expected == close(got)

    beta2 = np.array([0.9, 0.99, 0.999])
    rho = derived("typical width", beta_2=beta2, m=7, e=0)
    a, b = np.sqrt(np.maximum(0, [1 - rho, 1 + rho]))
    stays = derived("stall chance, nearest", a=a, b=b)
    assert analytic.second_moment_stall_chance(beta2) == close(stays)
    a, b = ends = np.sqrt(np.maximum(0, [1 - 2 * rho, 1 + 2 * rho]))
    lost = derived("loss to stochastic moves", b=ends).sum(0) / (2 * rho)
    stays = derived("stall chance, nearest", a=a, b=b) - lost
    assert analytic.second_moment_stall_chance(beta2, rounding="stochastic") == close(stays)

    zone = derived("dead zone", h=derived("threshold away from zero", **BF16), beta=0.99)
    assert analytic.ema_dead_zone(WEIGHTS, 0.99).up == close(zone)
    assert analytic.ema_stalls(WEIGHTS, WEIGHTS + 0.999 * zone, 0.99).all()
    assert not analytic.ema_stalls(WEIGHTS, WEIGHTS + 1.001 * zone, 0.99).any()
