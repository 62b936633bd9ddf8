"""Tensor names: include and exclude patterns, wrapper prefixes, ties, and reasons to leave out."""

import fnmatch
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Self

from ulpfreeze.errors import InputError
from ulpfreeze.support.arrays import Shape, dtype_name

if TYPE_CHECKING:
    import torch

_WRAPPERS = re.compile(
    r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."
)
_NUMBERED = re.compile(r"(?<=\.)\d+(?=\.)")


class Reason(StrEnum):
    """Why a tensor is left out. Results and traces store the text, with `{}` filled in."""

    BUFFER = "buffer"
    TIED = "tied to {}"
    NOT_FLOAT = "{}, not floating-point"
    NOT_PLAIN = "not a plain tensor"
    AVERAGE = "an average of the weights"
    OPTIMIZER_STATE = "optimizer state"
    QUANTIZED = "a quantized code or scale"
    EMPTY = "empty"
    EXCLUDED = "excluded"
    NOT_TRAINED = "not trained"
    LAYER_NOT_TRAINED = "not trained, going by its layer"
    NO_OPTIMIZER = "in no optimizer that was given"
    NO_GRADIENT = "no gradient"
    NO_STATE = "no {} state to tell its updates by"
    OTHER_STORAGE = "stored otherwise ({})"
    KEPT_IN_FP32 = "kept in fp32"

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the reason that a stored text stands for, or None if there is none."""
        return next((r for r in cls if fnmatch.fnmatchcase(text, r.format("*"))), None)


@dataclass(frozen=True)
class Scope:
    """The `--include` and `--exclude` patterns, which choose the tensors to analyse."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @classmethod
    def of(cls, include: str | Iterable[str] | None, exclude: str | Iterable[str] | None) -> Self:
        return cls(as_patterns(include), as_patterns(exclude))

    def select(
        self,
        shapes: dict[str, Shape],
        left_out: dict[str, str],
        aliases: Mapping[str, str] | None = None,
    ) -> dict[str, Shape]:
        """Return the shapes of the tensors in scope, and add the others to `left_out`.

        A pattern may also match a name's alias: its name with wrapper prefixes in a live model.
        """

        def is_matched(name: str, patterns: Sequence[str]) -> bool:
            return matches(name, patterns) or matches((aliases or {}).get(name, name), patterns)

        for pattern in self.include:
            if not any(is_matched(name, [pattern]) for name in shapes):
                raise InputError(
                    f"include pattern {pattern!r} matches no tensor: "
                    f"names look like {next(iter(shapes), '')!r}, and * matches any text"
                )
        selected = {}
        for name, shape in shapes.items():
            if (self.include and not is_matched(name, self.include)) or is_matched(
                name, self.exclude
            ):
                left_out[name] = Reason.EXCLUDED
            elif not math.prod(shape):
                left_out[name] = Reason.EMPTY
            else:
                selected[name] = shape
        if not selected:
            raise InputError(
                "no floating-point tensor is left to analyse: check the source and the exclude "
                "patterns"
            )
        return selected


def as_patterns(patterns: str | Iterable[str] | None) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Map each name to itself without the prefixes of torch.compile, DDP, FSDP and Fabric.

    If that would make two names equal, all the names stay as they are.
    """
    plain = {name: _WRAPPERS.sub("", name) for name in names}
    while plain and all(name.startswith("module.") for name in plain.values()):
        plain = {wrapped: name.removeprefix("module.") for wrapped, name in plain.items()}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in plain}


def find_ties(storages: Mapping[str, Hashable | None]) -> dict[str, str]:
    """Map each name that shares its storage with an earlier name to that name. None never ties."""
    owners: dict[Hashable, str] = {}
    ties = {}
    for name, storage in storages.items():
        if storage is not None:
            owner = owners.setdefault(storage, name)
            if owner != name:
                ties[name] = owner
    return ties


def module_names(model: "torch.nn.Module") -> dict[str, str]:
    """Map the names of a module's buffers and parameters to those without wrapper prefixes."""
    named = (*model.named_buffers(), *model.named_parameters(remove_duplicate=False))
    return unwrapped(name for name, _ in named)


def module_weights(
    model: "torch.nn.Module", trains: "Callable[[torch.Tensor], bool]"
) -> "tuple[dict[str, torch.Tensor], dict[str, str]]":
    """Return the parameters to count by unwrapped name, and why each other tensor is left out."""
    plain = module_names(model)
    left_out: dict[str, str] = {plain[name]: Reason.BUFFER for name, _ in model.named_buffers()}
    parameters = {plain[name]: p for name, p in model.named_parameters(remove_duplicate=False)}
    ties = find_ties({name: id(p) for name, p in parameters.items()})
    for name, p in parameters.items():
        if name in ties:
            left_out[name] = Reason.TIED.format(ties[name])
        elif not trains(p):
            left_out[name] = Reason.NOT_TRAINED
        elif not p.is_floating_point():
            left_out[name] = Reason.NOT_FLOAT.format(dtype_name(p))
    return {name: p for name, p in parameters.items() if name not in left_out}, left_out


def family(name: str, number: str = "0") -> str:
    """Replace each layer's and expert's index in a name with `number`.

    Even a large model has few distinct results, so work on them can be cached.
    """
    return _NUMBERED.sub(number, name)
