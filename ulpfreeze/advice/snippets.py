"""The code that applies a fix, for each place where it may be pasted.

A scheduler keeps driving the optimizer that it was made for. So code that replaces the optimizer
says that it comes first, and code that could not follow an earlier scheduler asserts that.
Each function gives the code by the keys of `Fix.code_for`.
"""

from ulpfreeze.formats import Format

WIDTH = 96  # the longest line that the terminal shows without wrapping
_BEFORE = "before the lr scheduler is made"
_IN_LIGHTNING = f"# in configure_optimizers, {_BEFORE}:"
# Every scheduler of torch's but ReduceLROnPlateau leaves this key.
_NO_SCHEDULER = f'assert "initial_lr" not in optimizer.param_groups[0], "do this {_BEFORE}"'
_NO_TRAINER_SCHEDULER = f'assert trainer.lr_scheduler is None, "do this {_BEFORE}"'
_TRAINER_GROUPS = "trainer.create_optimizer().param_groups"
_ONE_TENSOR = "[group | {'params': [p]}]"
TORCH_DTYPES = {"bf16": "bfloat16()", "fp16": "half()"}  # the formats that torch trains in


def adamw(rounding: str) -> dict[str, str]:
    option = ""
    if rounding != "stochastic":
        option = f', rounding="{rounding}"'
    line = f"optimizer = ulpfreeze.optim.AdamW(optimizer.param_groups{option})"
    in_trainer = f"trainer.optimizer = ulpfreeze.optim.AdamW({_TRAINER_GROUPS}{option})"
    return {
        "loop": _with_reminder(line),
        "trainer": _lines(_NO_TRAINER_SCHEDULER, in_trainer),
        "lightning": _lines(_IN_LIGHTNING, line),
        "backward": _in_backward(f"ulpfreeze.optim.AdamW({_ONE_TENSOR}{option}, seed=seed)"),
    }


def torchao() -> dict[str, str]:
    imports, call = (
        "import torchao.optim",
        "torchao.optim.AdamW8bit({}, bf16_stochastic_round=True)",
    )
    loop = _lines(imports, _NO_SCHEDULER, f"optimizer = {call.format('optimizer.param_groups')}")
    in_trainer = f"trainer.optimizer = {call.format(_TRAINER_GROUPS)}"
    return {
        "loop": loop,
        "trainer": _lines(imports, _NO_TRAINER_SCHEDULER, in_trainer),
        "lightning": _lines(_IN_LIGHTNING, loop),
    }


def low_precision(fmt: str, option: str = "", names_tensors: bool = False) -> dict[str, str]:
    """LowPrecision shares the wrapped optimizer's groups, so an earlier scheduler works too."""

    def call(optimizer: str, model: str) -> str:
        arguments = [optimizer, f'"{fmt}"']
        if option:
            arguments.append(option)
        if names_tensors:
            arguments.append(f"model={model}")
        return f"ulpfreeze.optim.LowPrecision({', '.join(arguments)})"

    in_trainer = f"trainer.optimizer = {call('trainer.create_optimizer()', 'trainer.model')}"
    if len(in_trainer) > WIDTH:
        wrap = f"trainer.optimizer = {call('optimizer', 'trainer.model')}"
        in_trainer = _lines("optimizer = trainer.create_optimizer()", wrap)
    return {
        "loop": _with_reminder(f"optimizer = {call('optimizer', 'model')}"),
        "trainer": _with_reminder(in_trainer),
        "lightning": _lines(_IN_LIGHTNING, f"optimizer = {call('optimizer', 'self')}"),
    }


def in_place(rounding: str) -> dict[str, str]:
    option = "" if rounding == "stochastic" else f', rounding="{rounding}"'
    line = f"ulpfreeze.fix(optimizer{option})"
    return {
        "loop": line,
        "trainer": f"ulpfreeze.fix(trainer.create_optimizer(){option})",
        "lightning": f"{line}  # in configure_optimizers",
        "backward": _in_backward(
            f"ulpfreeze.fix(type(optimizer)({_ONE_TENSOR}){option}, seed=seed)"
        ),
    }


def rounded(fmt: str, rounding: str) -> dict[str, str]:
    if fmt in TORCH_DTYPES:
        return in_place(rounding)
    option = f'rounding="{rounding}"'
    code = low_precision(fmt, option)
    if rounding == "stochastic":
        arguments = f'type(optimizer)({_ONE_TENSOR}), "{fmt}", {option}, seed=seed'
        code["backward"] = _in_backward(f"ulpfreeze.optim.LowPrecision({arguments})")
    return code


def cast(fmt: Format) -> dict[str, str]:
    """Cast the model to `fmt` if torch has that dtype, and otherwise to float32."""
    if fmt.name not in TORCH_DTYPES:
        return {
            "loop": "model.float()",
            "trainer": "trainer.model.float()",
            "lightning": "# in configure_optimizers:\nself.float()",
        }
    method, code = TORCH_DTYPES[fmt.name], low_precision(fmt.name)
    return {
        "loop": _lines(f"model.{method}", code["loop"]),
        "trainer": _lines(f"trainer.model.{method}", code["trainer"]),
        "lightning": _lines(f"self.{method}", code["lightning"]),
    }


def lr_floor(floor: float) -> dict[str, str]:
    """A hook suits any scheduler. The floor rises with the warm-up, so as not to cut it short."""
    hook = _lines(
        "def lr_floor(optimizer, *_):",
        "    for group in optimizer.param_groups:",
        f'        reached = min(float(group["lr"]), {floor:.2g})  # lower during warm-up',
        '        group["lr_floor"] = max(group.get("lr_floor", 0.0), reached)',
        '        group["lr"] = max(group["lr"], group["lr_floor"])',
    )
    loop = _lines(hook, "optimizer.register_step_pre_hook(lr_floor)  # once, before training")
    return {
        "loop": loop,
        "trainer": _lines(hook, "trainer.create_optimizer().register_step_pre_hook(lr_floor)"),
        "lightning": _lines("# in configure_optimizers:", loop),
    }


def _in_backward(call: str) -> str:
    """One optimizer for each tensor. With one seed, equal tensors would draw the same bits."""
    return _lines(
        _NO_SCHEDULER,
        "pairs = [(group, p) for group in optimizer.param_groups for p in group['params']]",
        "optimizers = {",
        f"    p: {call}",
        "    for seed, (group, p) in enumerate(pairs)",
        "}",
        "del optimizer.param_groups  # it is done with: give each of `optimizers` a scheduler",
    )


def _with_reminder(line: str) -> str:
    commented = f"{line}  # {_BEFORE}"
    if len(commented) <= WIDTH:
        return commented
    return _lines(f"# {_BEFORE}:", line)


def _lines(*lines: str) -> str:
    return "\n".join(lines)
