"""A fix within a real stack: all of its memory, and other optimizers that do the same."""

from dataclasses import replace

from ulpfreeze.advice import snippets
from ulpfreeze.formats import FORMATS, Format
from ulpfreeze.results.prediction import Advice, Fix
from ulpfreeze.rules.base import Footprint

# Optimizers that round as a fix does, but keep short moments: each one's kind, that fix's kind,
# its bytes of state and its description.
_SHORT_STATE = (
    ("torchao-8bit", "stochastic", 2, "torchao's 8-bit AdamW with stochastic rounding"),
    ("adamw", "stochastic", 4, "ulpfreeze's AdamW, which rounds stochastically"),
    ("adamw-kahan", "kahan", 6, "ulpfreeze's AdamW with Kahan summation"),
)


def as_advice(fixes: list[Fix], fmt: Format, footprint: Footprint) -> Advice:
    """With other optimizers that do what those fixes do, the cheapest first."""
    held = _held(fmt)
    now = 2 * held + footprint.values * (1 if footprint.eight_bit else held)
    fixes = [*_short_state(fixes, fmt, footprint), *fixes]
    fixes.sort(key=lambda fix: fix.kind != "none")
    for fix in fixes:
        if fix.total_bytes_per_parameter is None:
            fix.total_bytes_per_parameter = _total(fix, fmt, footprint, now)
    # Sorting is stable, so among equals the earlier wins.
    fixes.sort(key=lambda fix: fix.total_bytes_per_parameter or 0)
    sure = (fix for fix in fixes if footprint.is_adamw or not fix.kind.startswith("adamw"))
    recommended = next((fix.kind for fix in sure if fix.suffices), None)
    return Advice(recommended=recommended, fixes=fixes, current_bytes_per_parameter=float(now))


def _held(fmt: Format) -> int:
    """The bytes of a weight, and of its gradient: torch trains no parameter in under 16 bits."""
    return 2 if fmt.bits <= 16 else 4


def _total(fix: Fix, fmt: Format, footprint: Footprint, now: float) -> float:
    if fix.kind in ("none", "lr-floor"):
        return float(now)
    state = footprint.values * (1 if footprint.eight_bit else 4)  # LowPrecision's is float32
    if fix.kind == "mantissa":
        return float(2 * fix.bytes_per_parameter + state)
    return 2 * _held(fmt) + fix.bytes_per_parameter - fmt.bits / 8 + state


def _short_state(fixes: list[Fix], fmt: Format, footprint: Footprint) -> list[Fix]:
    if footprint.is_adamw is False or fmt not in (FORMATS["bf16"], FORMATS["fp16"]):
        return []
    by_kind, others = {fix.kind: fix for fix in fixes}, []
    for kind, like, state, description in _SHORT_STATE:
        if like not in by_kind:
            continue
        if kind != "torchao-8bit":
            code_for = snippets.adamw(like)
        elif footprint.eight_bit and fmt.name == "bf16":
            code_for = snippets.torchao()
        else:
            continue
        if footprint.is_adamw is None:
            description += " (in place of torch's)"
        others.append(
            replace(
                by_kind[like],
                kind=kind,
                description=description,
                code=code_for["loop"],
                code_for=code_for,
                total_bytes_per_parameter=float(4 + state),
            )
        )
    return others
