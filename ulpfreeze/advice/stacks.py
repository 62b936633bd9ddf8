"""A fix within a real stack: all of its memory, and its code for each kind of trainer."""

from dataclasses import replace

from ulpfreeze.formats import FORMATS, Format, get_format
from ulpfreeze.results.prediction import Advice, Fix
from ulpfreeze.rules.base import Footprint

# Optimizers that round as a fix does, but keep short moments: each one's kind, that fix's kind,
# its bytes of state, its description and its call.
_TORCHAO = "torchao.optim.AdamW8bit({}, bf16_stochastic_round=True{})"
_OWN = "ulpfreeze.optim.AdamW({}{})"
_OWN_KAHAN = 'ulpfreeze.optim.AdamW({}, rounding="kahan"{})'
_SHORT_STATE = (
    ("torchao-8bit", "stochastic", 2, "torchao's 8-bit AdamW with stochastic rounding", _TORCHAO),
    ("adamw", "stochastic", 4, "ulpfreeze's AdamW, which rounds stochastically", _OWN),
    ("adamw-kahan", "kahan", 6, "ulpfreeze's AdamW with Kahan summation", _OWN_KAHAN),
)
_IN_LIGHTNING = "# in configure_optimizers, before any scheduler is made:\n"


def low_precision_code(fmt: str, *arguments: str) -> str:
    listed = ", ".join(["optimizer", f'"{fmt}"', *arguments])
    return f"optimizer = ulpfreeze.optim.LowPrecision({listed})"


def as_advice(fixes: list[Fix], fmt: Format, footprint: Footprint) -> Advice:
    """With other optimizers that do what those fixes do, the cheapest first."""
    held = _held(fmt)
    now = 2 * held + footprint.values * (1 if footprint.eight_bit else held)
    fixes = [*_short_state(fixes, fmt, footprint), *fixes]
    fixes.sort(key=lambda fix: fix.kind != "none")
    for fix in fixes:
        if fix.total_bytes_per_parameter is None:
            fix.total_bytes_per_parameter, fix.code_for = (
                _total(fix, fmt, footprint, now),
                _code(fix),
            )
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
    for kind, like, state, description, call in _SHORT_STATE:
        if like not in by_kind or (
            call is _TORCHAO and not (footprint.eight_bit and fmt.name == "bf16")
        ):
            continue
        imports = "import torchao.optim\n" * (call is _TORCHAO)
        loop = f"{imports}optimizer = {call.format('optimizer.param_groups', '')}"
        groups = "trainer.create_optimizer().param_groups"
        code_for = {
            "loop": loop,
            "trainer": f"{imports}trainer.optimizer = {call.format(groups, '')}",
            "lightning": _IN_LIGHTNING + loop,
        }
        if call is not _TORCHAO:
            code_for["backward"] = _in_backward(
                call.format("[group | {'params': [p]}]", ", seed=seed")
            )
        others.append(
            replace(
                by_kind[like],
                kind=kind,
                description=description + " (in place of torch's)" * (footprint.is_adamw is None),
                code=loop,
                code_for=code_for,
                total_bytes_per_parameter=float(4 + state),
            )
        )
    return others


def _in_backward(call: str) -> str:
    """One optimizer for each tensor. With one seed, equal tensors would draw the same bits."""
    return (
        "pairs = [(group, p) for group in optimizer.param_groups for p in group['params']]\n"
        f"optimizers = {{\n    p: {call}\n    for seed, (group, p) in enumerate(pairs)\n}}"
    )


def _code(fix: Fix) -> dict[str, str] | None:
    if not fix.code:
        return None
    if fix.kind == "lr-floor":
        kwargs = f'"cosine_with_min_lr", {{"min_lr": {fix.min_lr:g}}}'
        keys = "trainer.args.lr_scheduler_type, trainer.args.lr_scheduler_kwargs"
        return {
            "loop": fix.code,
            "trainer": f"{keys} = {kwargs}",
            "lightning": f"# in on_before_optimizer_step:\n{fix.code}",
        }
    cast = ""
    if fix.kind == "mantissa":
        dtypes = {"bf16": "bfloat16", "fp16": "half"}
        cast = f"model.{dtypes.get(get_format(fix.format).name, 'float')}()\n"
    loop = (cast + fix.code * fix.code.startswith("optimizer")).strip()
    in_trainer = loop.replace("optimizer = ", "trainer.optimizer = ")
    code = {
        "loop": loop,
        "trainer": f"model, optimizer = trainer.model, trainer.create_optimizer()\n{in_trainer}",
        "lightning": _IN_LIGHTNING
        + loop.replace("=model", "=self").replace("model.", "self.", bool(cast)),
    }
    if fix.kind == "stochastic":
        call = fix.code.removeprefix("optimizer = ").removesuffix(")") + ", seed=seed)"
        inner = "(type(optimizer)([group | {'params': [p]}]),"
        code["backward"] = _in_backward(call.replace("(optimizer,", inner))
    return code
