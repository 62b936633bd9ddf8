"""`LowPrecision`: training with the weights stored in a short format."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels.quantize import check_holds
from ulpfreeze.kernels.types import Key, check_rounding, kahan_format
from ulpfreeze.optim import dcp_state, widening
from ulpfreeze.optim.history import History
from ulpfreeze.optim.wrapper import Wrapper, parameters_of
from ulpfreeze.ranks import shards
from ulpfreeze.ranks.rounding import all_reduce_sum, round_like, store
from ulpfreeze.replay.summary import summarize
from ulpfreeze.replay.tally import Tally
from ulpfreeze.results.prediction import FormatResult
from ulpfreeze.stream.tensor_names import Reason, as_patterns, matches
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_seed, check_threshold
from ulpfreeze.support.frames import in_dcp_state_dict

STATE_KEY = "low_precision"
STATE_VERSION = 1
_PER_PARAMETER = _NOTE, _KAHAN, _MASTER = STATE_KEY, f"{STATE_KEY}_kahan", f"{STATE_KEY}_master"
_FP32, _FP64 = get_format("fp32"), get_format("e11m52")
_ALONE = (
    "ulpfreeze: this state has nothing of LowPrecision's, so its buffers and step count are not "
    "restored. If it is a flattened state of LowPrecision's, call get_state_dict before loading it."
)


class LowPrecision(Wrapper):
    """Keeps an optimizer's weights on a format's grid, with no master copy.

    The whole step, weight decay included, is formed in float32 and rounded once. float32
    parameters emulate the format. bfloat16 and float16 ones are stepped a tensor at a time.

    rounding: `nearest`, `stochastic` (its bits fixed by `seed`) or `kahan`.
    keep_fp32: glob patterns of tensors that keep full precision.
    master_from: the step from which all of them do.
    model: gives the tensors their names, if the optimizer was not given named parameters.

    Under DDP and FSDP2, give every rank the same arguments.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        format: str | Format = "bf16",
        rounding: str = "nearest",
        seed: int = 0,
        *,
        keep_fp32: str | Iterable[str] | None = None,
        master_from: int | None = None,
        model: torch.nn.Module | None = None,
    ) -> None:
        check_rounding(rounding)
        if master_from is not None and (not isinstance(master_from, int) or master_from < 1):
            raise InputError(f"master_from must be a step from 1, not {master_from!r}")
        self.format, self.rounding, self._seed = get_format(format), rounding, check_seed(seed)
        self._patterns, self._master_from = as_patterns(keep_fp32), master_from
        super().__init__(optimizer)
        if model is not None and any(map(shards.is_sharded, parameters_of(self))):
            shards.reshard(model)
        named = model.named_parameters() if model is not None else ()
        self._names: dict[torch.Tensor, str] = {p: name for name, p in named}
        self._kept: set[torch.Tensor] = set()
        self._kahan: dict[torch.Tensor, torch.Tensor] = {}
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        self._history, self._attached = History(), False
        self._adopt(self.param_groups, every_pattern=True)
        self._on_grid = False  # weights may yet be loaded into the model
        if hasattr(optimizer, "set_grid"):
            optimizer.set_grid(self._round)

    @property
    def frozen_share(self) -> float | None:
        """The share of coordinates that lost their update at the last step; None before one."""
        if not (tally := self._tally()):
            return None
        _, size, sums = tally.latest()
        return sums[self.format.name, "frozen"] / size if size else 1.0

    def measured(self, threshold: float = 0.5) -> FormatResult:
        """Every step's real shares, in the shape of `predict(...)[format]`.

        Like `frozen_share`, it leaves out the tensors of `keep_fp32`, as `exclude` would.
        `threshold` is the frozen share that counts as a freeze. Raises InputError before the first
        step, or if no weight has had an update.
        """
        threshold = check_threshold(threshold)
        if not (tally := self._tally()):
            raise InputError("nothing is measured yet: call step() first")
        totals, _ = tally.totals().without_untrained(Reason.NOT_TRAINED)
        return summarize(totals, self.format.name, self.rounding, threshold)

    def _tally(self) -> Tally:
        parameters = parameters_of(self)
        names = {i: self._names[p] for i, p in enumerate(parameters)}
        short = {i: name for i, name in names.items() if parameters[i] not in self._kept}
        return self._history.tally(short or names, [p.numel() for p in parameters], self.format)

    def _skip_step(self) -> None:
        """Count a step that a wrapper did not take, so that the steps keep the loop's numbers."""
        parameters = parameters_of(self)
        self._history.add(
            all_reduce_sum(parameters, [History.idle(shards.local(p)) for p in parameters])
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        parameters = parameters_of(self)
        self._detach()
        if in_dcp_state_dict():
            return self._make_state(parameters)
        if not self._on_grid:
            self._snap(parameters)
            self._on_grid = True
        if not any(map(widening.is_short, parameters)):
            with torch.no_grad():
                flat = torch.contiguous_format
                old = [shards.local(p).detach().clone(memory_format=flat) for p in parameters]
            loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
            with torch.no_grad():
                sums = [self._store(i, p, old[i], p) for i, p in enumerate(parameters)]
        else:
            self._check_native()
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with torch.no_grad(), widening.OneAtATime(self.optimizer) as stepper:
                sums = [self._step_native(stepper, i, p) for i, p in enumerate(parameters)]
        self._history.add(all_reduce_sum(parameters, sums))
        return loss

    @torch.no_grad()
    def _make_state(self, parameters: list[torch.Tensor]) -> None:
        if not any(map(widening.is_short, parameters)):
            self.optimizer.step()
            return
        with widening.OneAtATime(self.optimizer) as stepper:
            for p in parameters:
                if p.grad is not None:
                    stepper.step(p, widening.widen(p).contiguous().clone())

    def _step_native(
        self, stepper: widening.OneAtATime, index: int, p: torch.Tensor
    ) -> torch.Tensor:
        if p.grad is None:
            return self._history.idle(shards.local(p))
        old = self._masters[p] if p in self._masters else widening.widen(p).contiguous()
        new = old.clone()
        stepper.step(p, new)
        if self._is_kept(p) and widening.is_short(p):
            self._masters[p] = new
        return self._store(index, p, old, new)

    def _store(
        self, index: int, p: torch.Tensor, old: torch.Tensor, new: torch.Tensor
    ) -> torch.Tensor:
        old, new = shards.local(old), shards.local(new).detach().contiguous()
        if self._is_kept(p):
            self._kahan.pop(p, None)
            sums = store(p, old, new, _FP64 if new.dtype == torch.float64 else _FP32)
        elif self.rounding == "kahan":
            held = self._kahan.get(p)
            buffer = torch.zeros_like(new) if held is None else shards.local(held).to(new)
            sums = store(p, old, new, self.format, buffer=buffer)
            self._kahan[p] = shards.like(p, buffer.to(self._buffer_dtype(new.dtype)))
        else:
            key = Key(self._seed, self._history.steps + 1, index)
            sums = store(p, old, new, self.format, key if self.rounding != "nearest" else None)
        if new.data_ptr() != (own := shards.local(p)).data_ptr():
            own.copy_(new)
        return sums

    def _buffer_dtype(self, wide: torch.dtype) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
            kahan_format(self.format).name, wide
        )

    def _is_kept(self, p: torch.Tensor) -> bool:
        late = self._master_from is not None and self._history.steps + 1 >= self._master_from
        return late or p in self._kept

    def _round(self, p: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values if self._is_kept(p) else round_like(p, values, self.format)

    @torch.no_grad()
    def _snap(self, parameters: Iterable[torch.Tensor]) -> None:
        for p in parameters:
            p.copy_(self._round(p, p.detach()))

    def _check_native(self) -> None:
        inner = self.optimizer
        if isinstance(inner, Wrapper | torch.optim.LBFGS) or hasattr(inner, "set_grid"):
            raise InputError(
                f"{type(inner).__name__} needs all the tensors at once, but bfloat16 and float16 "
                "parameters are stepped one at a time: use float32 parameters, or put "
                "LowPrecision innermost"
            )

    def _adopt(self, groups: list[StateDict], every_pattern: bool = False) -> None:
        """Check new parameters, and only then put them on the grid."""
        numbers = {p: i for i, p in enumerate(parameters_of(self))}
        parameters = [p for group in groups for p in group["params"]]
        for group in groups:
            self._names |= dict(zip(group["params"], group.get("param_names", ()), strict=False))
        unnamed = {p: f"parameter.{numbers[p]}" for p in parameters if p not in self._names}
        self._names |= unnamed
        for pattern in self._patterns if every_pattern else ():
            if not any(matches(self._names[p], [pattern]) for p in parameters):
                remedy = "pass model= to name them" if unnamed else "check it against their names"
                raise InputError(f"keep_fp32 pattern {pattern!r} matches no tensor: {remedy}")
        for p in parameters:
            shards.check_layout(p, self._names[p])
            if not p.is_floating_point():
                raise InputError(f"{self._names[p]!r} is {dtype_name(p)}: pass real float weights")
            if matches(self._names[p], self._patterns):
                self._kept.add(p)
            else:
                check_holds(dtype_name(p), self.format)
        if any(map(widening.is_short, parameters)):
            self._check_native()
        self._snap(parameters)

    def add_param_group(self, param_group: StateDict) -> None:
        super().add_param_group(param_group)
        try:
            self._adopt(self.param_groups[-1:])
        except InputError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> StateDict:
        """The inner optimizer's state, with this one's under `low_precision`."""
        self._detach()
        parameters = parameters_of(self)
        settings = {
            "version": STATE_VERSION,
            "format": self.format.name,
            "rounding": self.rounding,
            "seed": str(self._seed),  # not every store takes 64-bit integers
        }
        if in_dcp_state_dict():
            self._attached = True
            extras = {p: self._extras(p, settings) for p in parameters if p.requires_grad}
            return dcp_state.attach(self, super().state_dict(), extras)
        own = {
            **settings,
            "shapes": [list(p.shape) for p in parameters],
            "history": self._history.table(),
            "missed": self._history.missed,
            "kahan": {i: self._kahan[p] for i, p in enumerate(parameters) if p in self._kahan},
            "masters": {
                i: self._masters[p] for i, p in enumerate(parameters) if p in self._masters
            },
        }
        return {**super().state_dict(), STATE_KEY: own}

    def _extras(self, p: torch.Tensor, settings: StateDict) -> dict[str, torch.Tensor]:
        """What `p` has or may come to have, for torch.distributed.checkpoint."""
        note = {**settings, "missed": self._history.steps, "mastered": p in self._masters}
        extras = {_NOTE: dcp_state.write_note(note, p.device)}
        if self.rounding == "kahan" and p not in self._kept:
            dtype = self._buffer_dtype(torch.promote_types(p.dtype, torch.float32))
            held = self._kahan.get(p)
            extras[_KAHAN] = torch.zeros_like(p, dtype=dtype).contiguous() if held is None else held
        if widening.is_short(p) and (p in self._kept or self._master_from is not None):
            held = self._masters.get(p)
            extras[_MASTER] = widening.widen(p).contiguous() if held is None else held
        return extras

    def _from_extras(self, extras: dict[torch.Tensor, StateDict]) -> StateDict:
        own: StateDict = {"shapes": [], "history": None, "kahan": {}, "masters": {}}
        for i, p in enumerate(parameters_of(self)):
            extra = extras.get(p, {})
            own["shapes"].append(
                list(cast(torch.Tensor, extra.get(_KAHAN, extra.get(_MASTER, p))).shape)
            )
            own |= dcp_state.read_note(extra[_NOTE]) if extra else {"mastered": False}
            if _KAHAN in extra:
                own["kahan"][i] = extra[_KAHAN]
            if own["mastered"] and _MASTER in extra:
                own["masters"][i] = extra[_MASTER]
        return own

    def _detach(self) -> None:
        if self._attached:
            dcp_state.forget(self, _PER_PARAMETER)
            self._attached = False

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this class's state, or a plain optimizer's. Nothing changes if it does not fit."""
        parameters, own = parameters_of(self), state_dict.get(STATE_KEY)
        inner = {key: value for key, value in state_dict.items() if key != STATE_KEY}
        widening.check_fits(self.optimizer, inner)
        inner, extras = dcp_state.detach(self, inner, _PER_PARAMETER)
        own = self._from_extras(extras) if extras else own
        if own is None:
            if in_dcp_state_dict():
                warnings.warn(_ALONE, RuntimeWarning, stacklevel=2)
            widening.load_state(self.optimizer, inner)
            self._on_grid = False
            return
        self._check_state(own, [list(p.shape) for p in parameters])
        kahan, masters = (
            {parameters[i]: value.to(parameters[i].device, copy=True) for i, value in held.items()}
            for held in (own["kahan"], own["masters"])
        )
        seed, history = int(own["seed"]), History(own["history"], own.get("missed", 0))
        widening.load_state(self.optimizer, inner)
        self._kahan, self._masters, self._seed, self._history = kahan, masters, seed, history
        self._on_grid = True

    def _check_state(self, own: StateDict, shapes: list[list[int]]) -> None:
        if own["version"] > STATE_VERSION:
            raise InputError(
                f"the state has version {own['version']}: upgrade ulpfreeze to load it"
            )
        for what, ours in (("format", self.format.name), ("rounding", self.rounding)):
            if own[what] != ours:
                raise InputError(
                    f"the state was saved with {what} {own[what]}, not {ours}: use the same, or "
                    f"delete its {STATE_KEY!r} key to take the inner optimizer's state alone"
                )
        if own["shapes"] != shapes:
            raise InputError("the state was saved for other shapes: load it into the same model")
