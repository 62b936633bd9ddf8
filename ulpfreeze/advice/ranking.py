"""Ranks the fixes by the memory that training takes with each: weights, gradients and state."""

from dataclasses import replace
from typing import NamedTuple

from ulpfreeze.advice import snippets
from ulpfreeze.formats import Format
from ulpfreeze.results.prediction import Advice, Fix
from ulpfreeze.rules.base import Footprint


class _AdamWReplacement(NamedTuple):
    """An optimizer that rounds as one of the fixes does, but keeps its state in low precision."""

    kind: str
    rounding: str  # the `kind` of that fix
    state_bytes: int
    description: str


_TORCHAO = _AdamWReplacement(
    "torchao-8bit", "stochastic", 2, "torchao's 8-bit AdamW with stochastic rounding"
)
_OUR_ADAMWS = (
    _AdamWReplacement("adamw", "stochastic", 4, "ulpfreeze's AdamW, which rounds stochastically"),
    _AdamWReplacement("adamw-kahan", "kahan", 6, "ulpfreeze's AdamW with Kahan summation"),
)


def rank_fixes(fixes: list[Fix], fmt: Format, footprint: Footprint) -> Advice:
    """Add the optimizers that could replace the run's. Recommend the cheapest that keeps it."""
    weight = _weight_bytes(fmt)
    current = 2 * weight + footprint.values * (1 if footprint.eight_bit else weight)
    priced = [
        replace(fix, total_bytes_per_parameter=_total_bytes(fix, fmt, footprint, current))
        for fix in fixes
    ]
    # The sort is stable, so at equal cost a fix in place comes before another optimizer.
    ranked = sorted(
        [*priced, *_replacements(fixes, fmt, footprint)],
        key=lambda fix: (fix.total_bytes_per_parameter, fix.kind != "none"),
    )
    replacing = {each.kind for each in (_TORCHAO, *_OUR_ADAMWS)}
    sufficient = [fix.kind for fix in ranked if fix.suffices and fix.kind not in replacing]
    return Advice(
        recommended=sufficient[0] if sufficient else None,
        fixes=ranked,
        current_bytes_per_parameter=float(current),
    )


def _weight_bytes(fmt: Format) -> int:
    """Return the bytes of a weight, or of its gradient. torch trains nothing in under 16 bits."""
    return 2 if fmt.bits <= 16 else 4


def _total_bytes(fix: Fix, fmt: Format, footprint: Footprint, current: float) -> float:
    if fix.kind in ("none", "lr-floor"):
        return float(current)
    if fix.kind in ("stochastic", "kahan") and fmt.name in snippets.TORCH_DTYPES:
        return current + fix.bytes_per_parameter - fmt.bits / 8  # `ulpfreeze.fix` keeps the state
    state = footprint.values * (1 if footprint.eight_bit else 4)  # LowPrecision's is float32
    if fix.kind == "mantissa":
        return float(2 * fix.bytes_per_parameter + state)
    return 2 * _weight_bytes(fmt) + fix.bytes_per_parameter - fmt.bits / 8 + state


def _replacements(fixes: list[Fix], fmt: Format, footprint: Footprint) -> list[Fix]:
    if footprint.is_adamw is False or fmt.name not in snippets.TORCH_DTYPES:
        return []
    candidates = [(each, snippets.adamw(each.rounding)) for each in _OUR_ADAMWS]
    if footprint.eight_bit and fmt.name == "bf16":
        candidates.insert(0, (_TORCHAO, snippets.torchao()))
    by_kind, replacements = {fix.kind: fix for fix in fixes}, []
    for optimizer, code_for in candidates:
        if optimizer.rounding not in by_kind:
            continue
        description = optimizer.description
        if footprint.is_adamw is None:
            description += " (in place of torch's)"
        replacements.append(
            replace(
                by_kind[optimizer.rounding],
                kind=optimizer.kind,
                description=description,
                code=code_for["loop"],
                code_for=code_for,
                total_bytes_per_parameter=float(4 + optimizer.state_bytes),
            )
        )
    return replacements
