"""GPT-2 with its weight matrices stored in fp8."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from papers.section import Finding, Picture, Section, panels, table
from papers.stored import Record, Stored
from papers.studies._pairs import curve, described, rmse

ORDER = 6
TITLE = "GPT-2 in fp8"
NAMES = {"e5m2": "e5m2", "e4m3:scaled": "e4m3 scaled", "e4m3": "e4m3"}
LEVELLING_OFF = 0.25  # a loss that falls by less than this share of fp32's fall has levelled off


@dataclass(frozen=True)
class Case:
    """One real run, and the reference run's predictions for it."""

    format: str
    rounding: str  # or "native": nearest, in torch's own type
    real: Record
    reference: Record

    @property
    def name(self) -> str:
        return NAMES.get(self.format, self.format)

    @property
    def carried(self) -> Record:
        rounding = "stochastic" if self.rounding == "stochastic" else "nearest"
        return self.reference["predicted"][f"carried-{rounding}"][self.format]

    def predicted(self, field: str) -> Record:
        """The curve of the projected replay where it has one, and otherwise of the carried one."""
        if self.rounding == "stochastic" or field == "never_moved_share":
            return self.carried[field]
        return self.reference["predicted"]["projected"][self.format][field]

    def both(self, field: str) -> tuple[np.ndarray, np.ndarray]:
        return curve(self.predicted(field))[1], curve(self.real["measured"][field])[1]

    @property
    def rmse(self) -> float:
        return rmse(self.predicted("unchanged_share"), self.real["measured"]["unchanged_share"])

    @property
    def carried_rmse(self) -> float:
        return rmse(self.carried["unchanged_share"], self.real["measured"]["unchanged_share"])

    @property
    def never_moved(self) -> tuple[float, float]:
        predicted, real = self.both("never_moved_share")
        return predicted[-1], real[-1]


def section(stored: Stored) -> Section:
    blocks: list[str | Picture] = [
        "GPT-2 is trained from its initialization, with one seed. Its matrices are stored in fp8, "
        "with no master copy; Adam's moments and the norm weights are fp32. One fp32 run predicts "
        "every format and rounding, from a sample of its weights. The real never-moved share is "
        "measured on every 97th weight. Stochastic rounding can also leave a weight unchanged at "
        "most steps, so only the never-moved share shows whether a freeze lasts."
    ]
    findings = []
    lengths = sorted(int(name.partition("=")[2]) for name in stored.names("predicted-*"))
    # A length counts once a format has run under both roundings. The short run is the first.
    finished = [steps for steps in lengths if stored.names(f"measured-steps={steps}-*-stochastic")]
    for steps in finished or lengths:
        reference = stored[f"predicted-steps={steps}"]
        size = described(stored, f"predicted-steps={steps}")
        prefix = f"measured-steps={steps}-"
        # A format counts once it has run under both roundings.
        done = [f for f in NAMES if f"{prefix}{f}-stochastic" in stored.records] or list(NAMES)
        names = [f"{prefix}{fmt}-{how}" for how in ("nearest", "stochastic") for fmt in done]
        cases = [
            Case(name.split("-")[2], name.split("-")[3], stored[name], reference)
            for name in names + stored.names(f"{prefix}*-native")
        ]
        nearest, stochastic = cases[: len(done)], cases[len(done) : 2 * len(done)]
        recipe = stored.record(f"predicted-steps={steps}")["config"]["recipe"]
        blocks += [
            f"{size}, computed in {reference.get('arithmetic', 'float32')}. The validation "
            f"loss is over {recipe['eval_size'] * recipe['context']:,} "
            f"tokens, the same for every run; fp32 ends at {_loss(reference):.3f}.",
            Picture(f"gpt2-{steps}", "Shares and validation loss", _figure(nearest + stochastic)),
            _table(cases),
            *(f"Not run: {name}." for fmt, name in NAMES.items() if fmt not in done),
        ]
        findings += _findings(nearest, stochastic, size)
        findings += _version_4_findings(nearest, stochastic, size, steps)
    return Section(blocks, findings)


def _loss(run: Record, evaluation: int = -1) -> float:
    value = run["evaluations"][evaluation]["val_loss"]
    return np.nan if value is None else value


def _late_fall(run: Record) -> float:
    """How far the loss falls from the last evaluation in the first half of the run to its end."""
    return _loss(run, max(len(run["evaluations"]) // 2 - 1, 0)) - _loss(run)


def _findings(nearest: list[Case], stochastic: list[Case], size: str) -> list[Finding]:
    lowest = {c.name: [s.min() for s in c.both("dense_unchanged_share")] for c in nearest}
    fall = _late_fall(nearest[0].reference)
    return [
        Finding(
            "gpt2-frozen",
            "lowest frozen share of the dense weights, predicted / real: "
            + "; ".join(f"{name} {p:.3f} / {m:.3f}" for name, (p, m) in lowest.items()),
            size,
            "in each format, both stay at 0.5 or more from the first step",
            [min(both) >= 0.5 for both in lowest.values()],
        ),
        Finding(
            "gpt2-levels-off",
            f"fall in loss over the second half: fp32 {fall:.3f}; "
            + "; ".join(f"{c.name} {_late_fall(c.real):.3f}" for c in nearest),
            size,
            "from the last evaluation in the first half, the loss falls by less than "
            f"{LEVELLING_OFF:.0%} of fp32's fall",
            [_late_fall(c.real) < LEVELLING_OFF * fall for c in nearest] if fall > 0 else None,
        ),
        Finding(
            "stochastic",
            "never-moved share, predicted / real: "
            + "; ".join("{} {:.3f} / {:.3f}".format(c.name, *c.never_moved) for c in stochastic),
            size,
            "both are under half of the real share under nearest rounding",
            [
                max(s.never_moved) < n.never_moved[1] / 2
                for n, s in zip(nearest, stochastic, strict=True)
            ],
        ),
        Finding(
            "gpt2-rmse",
            "projected / carried: "
            + "; ".join(f"{c.name} {c.rmse:.4f} / {c.carried_rmse:.4f}" for c in nearest),
            size,
            "the projected replay, which is the paper's: at most 0.006 in each format",
            [c.rmse <= 0.006 for c in nearest],
        ),
    ]


def _version_4_findings(
    nearest: list[Case], stochastic: list[Case], size: str, steps: int
) -> list[Finding]:
    fp32, pairs = _loss(nearest[0].reference), list(zip(nearest, stochastic, strict=True))
    losses = {n.name: (_loss(n.real), _loss(s.real)) for n, s in pairs}
    closed = {name: (n - s) / (n - fp32) if n > fp32 else np.nan for name, (n, s) in losses.items()}
    published = {"e5m2": 0.60, "e4m3:scaled": 0.41, "e4m3": 0.41}
    long_enough = steps == 10_000
    too_short = "none: the published numbers are for 10,000 steps"
    return [
        Finding(
            "gpt2-losses",
            f"fp32 {fp32:.3f}; "
            + "; ".join(f"{k} {n:.3f} / {s:.3f}" for k, (n, s) in losses.items()),
            size,
            "only the order: nearest is worse than both fp32 and stochastic",
            [n > max(s, fp32) for n, s in losses.values()],
        ),
        Finding(
            "gpt2-never-moved",
            "; ".join(f"{c.name} {c.never_moved[1]:.2f}" for c in nearest),
            size,
            "within 0.05" if long_enough else too_short,
            [abs(c.never_moved[1] - published[c.format]) <= 0.05 for c in nearest]
            if long_enough
            else None,
        ),
        Finding(
            "gpt2-gap",
            "; ".join(f"{name} {share:.0%}" for name, share in closed.items()),
            size,
            "89% or more" if long_enough else too_short,
            [share >= 0.89 for share in closed.values()] if long_enough else None,
        ),
    ]


def _table(cases: list[Case]) -> str:
    header = ["Format", "Rounding", "Mean unchanged share, predicted / real"]
    header += ["Curve RMSE, projected", "Curve RMSE, carried"]
    rows = [
        [
            case.name,
            case.rounding,
            " / ".join(f"{shares.mean():.3f}" for shares in case.both("unchanged_share")),
            "" if case.rounding == "stochastic" else f"{case.rmse:.4f}",
            f"{case.carried_rmse:.4f}",
            " / ".join(f"{share:.3f}" for share in case.never_moved),
            f"{_loss(case.real):.3f}",
        ]
        for case in cases
    ]
    return table([*header, "Never moved, predicted / real", "Validation loss"], rows)


def _figure(cases: list[Case]) -> Figure:
    figure, axes = panels(3, 2, sharex=True, sharey="col")
    for case in cases:
        row = axes[3:] if case.rounding == "stochastic" else axes[:3]
        color = f"C{list(NAMES).index(case.format)}"
        for panel, field in zip(row, ("unchanged_share", "never_moved_share"), strict=False):
            real = curve(case.real["measured"][field])
            panel.plot(*real, color, lw=3, alpha=0.6, label=f"real {case.name}")
            panel.plot(*curve(case.predicted(field)), "k", lw=0.6)
            panel.set(ylabel=field.replace("_", " "), title=case.rounding)
        row[2].plot(*_losses(case.real), f"{color}o-", label=case.name)
        row[2].set(ylabel="validation loss", title=case.rounding)
    axes[0].plot([], [], "k", lw=0.6, label="predicted from fp32")
    for panel in axes[2::3]:
        panel.plot(*_losses(cases[0].reference), "k.--", label="fp32")
    for panel in axes[3:]:
        panel.set_xlabel("step")
    for panel in (axes[0], axes[2]):
        panel.legend(fontsize=8, frameon=False)
    return figure


def _losses(run: Record) -> np.ndarray:
    return np.array([(e["step"], e["val_loss"]) for e in run["evaluations"]], float).T
