"""What the name of a checkpoint says of its step."""

from __future__ import annotations

import re
from pathlib import Path

from ulpfreeze.checkpoints.files import SUFFIXES

_COUNT = r"(\d+)(k(?![a-z]))?"
_STEP = re.compile(rf"(?:step|(?<![a-z])(?:iter(?:ation|_num)?|it|update))s?[-_= ]?{_COUNT}")
_STEP_AFTER = re.compile(rf"(?<![\d.a-z]){_COUNT}[-_]?(?:steps|iters)$")
_SAVE = re.compile(rf"(?:^|(?:checkpoint|ckpt|chkpt|snapshot|^model|^weights)[-_= .]?){_COUNT}$")
_EPOCH = re.compile(r"(?:epoch|(?<![a-z])(?:ep|e))s?[-_= ]?\d+|\d+[-_]?epochs?(?![-_= ]?\d)")
# A version, a metric, a rate, a date, or a labelled number that counts something else.
_OTHER = re.compile(
    r"-v\d+$|\d+(?:\.\d+)?e-\d+|\d+\.\d+|\d{4}-\d\d-\d\d|(?:seed|rank|fold|run|trial|version)[-_=]?\d+"
)


def stem(path: Path) -> str:
    name = path.name or path.resolve().name
    return next((name[: -len(s)] for s in SUFFIXES if name.endswith(s)), name).lower()


def family(path: Path) -> str:
    """The name with its numbers blanked: the same for all the saves of one script."""
    return re.sub(r"\d+(\.\d+)?", "#", path.name)


def labelled_step(path: Path) -> int | None:
    """A number that the name itself calls a step."""
    name = stem(path)
    found = _STEP.search(name) or _STEP_AFTER.search(name)
    return _value(*found.groups()) if found else None


def counts_epochs(path: Path) -> bool:
    return bool(_EPOCH.search(stem(path)))


def named_step(path: Path) -> int | None:
    """The step that a name gives by itself. `gpt2` and `resnet-50` give none."""
    if (step := labelled_step(path)) is not None:
        return step
    found = _SAVE.search(_OTHER.sub("", stem(path)).rstrip("-_"))
    return _value(*found.groups()) if found else None


def named_steps(paths: list[Path]) -> list[int | None]:
    """Each name's step: the labelled one, else the one number that differs between like names."""
    steps = [named_step(path) for path in paths]
    families: dict[str, list[int]] = {}
    for i, path in enumerate(paths):
        if steps[i] is None:
            families.setdefault(family(path), []).append(i)
    for members in families.values():
        names = [_OTHER.sub("#", _EPOCH.sub("#", stem(paths[i]))) for i in members]
        numbers = [[_value(*parts) for parts in re.findall(_COUNT, name)] for name in names]
        if len({len(row) for row in numbers}) > 1:
            continue
        varying = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
        if len(varying) == 1:
            for i, step in zip(members, varying[0], strict=True):
                steps[i] = step
    return steps


def _value(digits: str, thousands: str | None) -> int:
    return int(digits) * (1000 if thousands else 1)
