"""Muon: torch's, Keller Jordan's, and Moonshot's, which Axolotl and LLaMA-Factory have."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ulpfreeze.analytic.optimizers import MUON_SCALINGS, muon_update_size, sgd_update_size
from ulpfreeze.rules.base import Footprint, LastUpdate, ParamGroup, State, UpdateRule, UpdateScale
from ulpfreeze.support.arrays import LazyTensor, Shape, StateDict, as_number, mapped

_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_MAX_WORK = 1 << 28  # a matrix's size times its shorter side; more takes too long to orthogonalize
_MAX_ITERATIONS = 100
_REAL_SIZE = 0.85  # a real update's RMS, over that of an exactly orthogonal matrix


@dataclass(frozen=True)
class Muon(UpdateRule):
    scaling: str = "original"
    momentum: float = 0.95
    nesterov: bool = True
    name = "Muon"
    scale = UpdateScale.NORMALIZED
    hidden_matrices_only = True

    @property
    def shares_lr_with_adamw(self) -> bool:  # type: ignore[override]
        return self.scaling == "match_rms_adamw"

    def owns(self, group: ParamGroup) -> bool:
        options, keys = group.options, group.state_keys
        if _scaling(group) not in MUON_SCALINGS or options.get("use_muon") is False:
            return False
        if group.optimizer_type is not None:
            return group.may_be(".*Muon.*") and "momentum" in options
        allowed = {"momentum_buffer"}
        if "adamw_betas" in options:  # Moonshot's has an AdamW built in
            allowed |= {"use_muon", "step", "moment1", "moment2"}
        return bool({"ns_steps", "use_muon"} & options.keys()) and keys <= allowed

    def for_group(self, group: ParamGroup) -> Self:
        momentum = min(max(group.number("momentum"), 0), 0.999)
        nesterov = bool(group.options.get("nesterov", True))
        return replace(self, scaling=_scaling(group), momentum=momentum, nesterov=nesterov)

    def split(self, group: ParamGroup, state: dict[str, StateDict]) -> list[ParamGroup]:
        """Moonshot's Muon updates embeddings and vectors by AdamW, within the same group."""
        options = group.options
        if not (rest := [k for k in group.keys if state.get(k, {}).get("use_muon") is False]):
            return [group]
        adam: StateDict = {key: options[key] for key in ("lr", "initial_lr") if key in options}
        adam |= {"betas": options.get("adamw_betas"), "eps": options.get("adamw_eps")}
        adam |= {"weight_decay": self.weight_decay(group), "use_muon": False}
        matrices = [key for key in group.keys if key not in rest]
        return [replace(group, keys=matrices), replace(group, options=adam, keys=rest)]

    def rounds_to_nearest(self, group: ParamGroup) -> bool:
        return True

    def footprint(self, group: ParamGroup) -> Footprint:
        return Footprint(1, is_adamw=False)

    def weight_decay(self, group: ParamGroup) -> float | None:
        return group.number("weight_decay") or group.number("wd")

    def why_not_rebuildable(self, group: ParamGroup) -> str | None:
        return None

    def last_update(
        self, group: ParamGroup, state: State, lr: float, momentum: float | None
    ) -> LastUpdate | None:
        """With Nesterov momentum only the size is exact: the step also used the last gradient."""
        buffer = state.get("momentum_buffer")
        if not isinstance(buffer, LazyTensor) or len(buffer.shape) < 2 or not buffer.size:
            return None
        rows, columns = buffer.shape[0], buffer.size // buffer.shape[0]
        size = float(muon_update_size(rows, columns, self.scaling))
        small = buffer.size * min(rows, columns) <= _MAX_WORK

        def direction(values: np.ndarray) -> np.ndarray:
            x = values.reshape(rows, columns)
            unit = _orthogonal(x, group) * max(x.shape) ** 0.5 if small else _balanced(x)
            return np.ascontiguousarray(unit * size).reshape(values.shape)

        return LastUpdate(
            self,
            mapped(buffer, direction),
            None,
            lr,
            (self.momentum, 0.0),
            weight_decay=self.weight_decay(group) or 0.0,
            exact=small and not self.nesterov,
        )

    def tensor_scale(self, rms: np.ndarray, shape: Shape) -> np.ndarray:
        size = muon_update_size(math.prod(shape[:1]), math.prod(shape[1:]), self.scaling)
        return np.full_like(rms, _REAL_SIZE * size)

    def update_momentum(self, beta1: float) -> float:
        return self.momentum

    def walk_size(self, beta1: float) -> float:
        size = float(sgd_update_size(self.momentum, nesterov=self.nesterov))
        return 1 / (1 - self.momentum) / size


def _scaling(group: ParamGroup) -> str:
    default = "match_rms_adamw" if "adamw_betas" in group.options else "original"
    return str(group.options.get("adjust_lr_fn") or default)


def _orthogonal(x: np.ndarray, group: ParamGroup) -> np.ndarray:
    """Orthogonalize by the Newton-Schulz iteration."""
    if x.shape[0] > x.shape[1]:
        return _orthogonal(x.T, group).T
    saved = [as_number(c) for c in group.options.get("ns_coefficients") or ()]
    a, b, c = _COEFFICIENTS if len(saved) != 3 else (value or 0.0 for value in saved)
    x = x / max(float(np.linalg.norm(x)), 1e-7)
    for _ in range(min(int(group.number("ns_steps")) or 5, _MAX_ITERATIONS)):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def _balanced(x: np.ndarray) -> np.ndarray:
    """Normalize the columns and the rows: a cheap stand-in for orthogonalizing."""
    for axis in (0, 1):
        x = x / np.sqrt(np.mean(x * x, axis, keepdims=True)).clip(1e-18)
    return x * _REAL_SIZE
