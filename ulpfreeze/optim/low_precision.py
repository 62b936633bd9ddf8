"""`LowPrecision`: training with the weights stored in a short format."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ulpfreeze.errors import InputError
from ulpfreeze.formats import Format, get_format
from ulpfreeze.kernels.device.passes import Stored
from ulpfreeze.kernels.quantize import check_holds
from ulpfreeze.kernels.tensors import copy_all
from ulpfreeze.kernels.types import Key, check_rounding, kahan_format
from ulpfreeze.optim import dcp_state, widening
from ulpfreeze.optim.batches import copies, in_batches
from ulpfreeze.optim.history import History
from ulpfreeze.optim.scaling import SkipsOverflows, capturing
from ulpfreeze.optim.wrapper import Wrapper, chain, parameters_of
from ulpfreeze.ranks import shards
from ulpfreeze.replay.tally import summarize
from ulpfreeze.results.prediction import FormatResult
from ulpfreeze.rules import rounding_in
from ulpfreeze.stream.chunks import Storage
from ulpfreeze.stream.tensor_names import Reason, as_patterns, matches
from ulpfreeze.support.arrays import StateDict, dtype_name
from ulpfreeze.support.checks import check_seed, check_threshold
from ulpfreeze.support.frames import in_dcp_state_dict
from ulpfreeze.support.uncompiled import uncompiled

STATE_KEY = "low_precision"
STATE_VERSION = 1
_PER_PARAMETER = _SETTINGS, _KAHAN, _MASTER = STATE_KEY, f"{STATE_KEY}_kahan", f"{STATE_KEY}_master"
_FP32, _FP64 = get_format("fp32"), get_format("e11m52")
_INNER_STATE_ONLY = (
    "ulpfreeze: this state has nothing of LowPrecision's, so its buffers and step count are not "
    "restored. If it is a flattened state of LowPrecision's, call get_state_dict before loading it."
)
_POOLS = (
    "ulpfreeze: {} pools statistics across tensors, but short parameters are stepped a few at a "
    "time, so its steps are wrong. Use float32 parameters, on which the format is emulated."
)
_MODE_PLACE = 1 << 31  # added to a tensor's index, so that a change of mode draws bits of its own


class LowPrecision(SkipsOverflows, Wrapper):  # type: ignore[misc]
    """Keeps an optimizer's weights on a format's grid, with no master copy.

    The whole step, weight decay included, is formed in float32 and rounded once. float32
    parameters emulate the format. bfloat16 and float16 ones are stepped a few at a time.

    rounding: `nearest`, `stochastic` (its bits fixed by `seed`, which should differ between two
        wrappers in one process) or `kahan`.
    keep_fp32: glob patterns of tensors that keep full precision.
    master_from: the step from which all of them do.
    model: gives the tensors their names, if the optimizer was not given named parameters.

    Under DDP and FSDP2, give every rank the same arguments. Raises InputError if a parameter's
    dtype cannot hold the `format`, or a pattern matches no tensor.
    """

    def __init__(
        self,
        optimizer: Optimizer,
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
        self._names: dict[Tensor, str] = {p: name for name, p in named}
        self._kept: set[Tensor] = set()
        self._kahan: dict[Tensor, Tensor] = {}
        self._masters: dict[Tensor, Tensor] = {}
        self._history, self._attached = History(), False
        self._adopt(self.param_groups, every_pattern=True)
        self._on_grid = False  # weights may yet be loaded into the model
        if hasattr(optimizer, "set_grid"):
            optimizer.set_grid(self._round)

    @property
    def frozen_share(self) -> float | None:
        """The share of coordinates that lost their update at the last step; None before one."""
        sizes = [p.numel() for p in parameters_of(self)]
        return self._history.frozen_share(sizes, self._counted()) if self._history else None

    def measured(self, threshold: float = 0.5) -> FormatResult:
        """Every step's real shares, in the shape of `predict(...)[format]`.

        Like `frozen_share`, it leaves out the tensors of `keep_fp32`, as `exclude` would.
        `threshold` is the frozen share that counts as a freeze. Raises InputError before the first
        step, or if no weight has had an update.
        """
        threshold = check_threshold(threshold)
        if not self._history:
            raise InputError("nothing is measured yet: call step() first")
        parameters = parameters_of(self)
        names, sizes = [self._names[p] for p in parameters], [p.numel() for p in parameters]
        sums = self._history.sums(names, sizes, self._counted(), self.format)
        trained, _ = sums.without_untrained(Reason.NOT_TRAINED)
        return summarize(trained, self.format.name, self.rounding, threshold)

    def _counted(self) -> list[int]:
        """The indices of the parameters outside `keep_fp32`, or of all if it takes them all."""
        parameters = parameters_of(self)
        short = [i for i, p in enumerate(parameters) if p not in self._kept]
        return short or list(range(len(parameters)))

    def _skip_step(self) -> None:
        """Count a step that a wrapper did not take, so that the steps keep the loop's numbers."""
        self._measure(parameters_of(self), {})

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Step the inner optimizer, and round. Returns what `closure` does, if there is one."""
        parameters = parameters_of(self)
        self._detach()
        if in_dcp_state_dict():
            return self._make_state(parameters)
        if any(map(capturing, parameters)):
            raise InputError(
                "LowPrecision counts its steps on the host, so a CUDA graph would replay the same "
                "random bits: step it outside the graph, or use ulpfreeze.optim.AdamW"
            )
        if (unscaling := self._unscaling()) is None:
            return None
        if not self._on_grid:
            self._round_in_place(parameters)
            self._on_grid = True
        if not any(map(widening.is_low_precision, parameters)):
            with torch.no_grad():
                old = widening.wide_copies(list(map(shards.local, parameters)))
            loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
            with torch.no_grad():
                sums = self._store(dict(enumerate(parameters)), old, parameters)
        else:
            self._check_native()
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with torch.no_grad(), widening.Float32Stepper(self.optimizer, unscaling) as stepper:
                stepped = {i: p for i, p in enumerate(parameters) if p.grad is not None}
                sums = self._move(stepped, stepper.step)
            if stepper.pools:
                name = type(self.optimizer).__name__
                warnings.warn(_POOLS.format(name), RuntimeWarning, stacklevel=1)
        self._measure(parameters, sums)
        return loss

    @torch.no_grad()
    def _measure(self, parameters: list[Tensor], sums: dict[int, Tensor]) -> None:
        """Those that have no sums were idle."""
        rows = [
            sums[i] if i in sums else History.idle(shards.local(p))
            for i, p in enumerate(parameters)
        ]
        self._history.add(shards.all_reduce_sum(parameters, rows))

    @torch.no_grad()
    def _make_state(self, parameters: list[Tensor]) -> None:
        """torch.distributed.checkpoint takes an idle step, only so that the state exists."""
        if not any(map(widening.is_low_precision, parameters)):
            self.optimizer.step()
            return
        with widening.Float32Stepper(self.optimizer) as stepper:
            for p in parameters:
                if p.grad is not None:
                    stepper.step({p: widening.wide_copies([p])[0]})

    def _mode(self, mode: str) -> Callable[[], object]:
        super()._mode(mode)  # which raises AttributeError if the inner optimizer has none
        return partial(self._switch, mode)

    @uncompiled
    @torch.no_grad()
    def _switch(self, mode: str) -> None:
        """It moves the weights, so it is rounded as a step is."""
        if all(group.get("train_mode") == (mode == "train") for group in self.param_groups):
            return
        with widening.Float32Stepper(self.optimizer) as stepper:
            placed = dict(enumerate(parameters_of(self), _MODE_PLACE))
            self._move(placed, partial(stepper.call, mode))

    def _move(
        self, parameters: dict[int, Tensor], move: Callable[[dict[Tensor, Tensor]], None]
    ) -> dict[int, Tensor]:
        """`move` changes a float32 stand-in for each. Only a batch of them exists at a time."""
        sums: dict[int, Tensor] = {}
        for indices in in_batches(parameters, parameters.__getitem__):
            batch = {i: parameters[i] for i in indices}
            old = widening.wide_copies([self._masters.get(p, p) for p in batch.values()])
            new = widening.wide_copies(old)
            move(stand_ins := dict(zip(batch.values(), new, strict=True)))
            self._masters |= {
                p: x
                for p, x in stand_ins.items()
                if self._is_kept(p) and widening.is_low_precision(p)
            }
            sums |= self._store(batch, old, new)
        return sums

    def _store(
        self, parameters: dict[int, Tensor], old: list[Tensor], new: list[Tensor]
    ) -> dict[int, Tensor]:
        """Round each step into its parameter. Gives the sums, by index."""
        new = [shards.local(x).detach().contiguous() for x in new]
        buffers = self._wide_buffers(dict(zip(parameters.values(), new, strict=True)))
        by_format: dict[Format, dict[int, Stored]] = defaultdict(dict)
        for (i, p), before, after in zip(parameters.items(), old, new, strict=True):
            step = Stored(after, after, shards.local(before), buffers.get(p))
            if self._is_kept(p):
                self._kahan.pop(p, None)
                by_format[_FP64 if after.dtype == torch.float64 else _FP32][i] = step
            else:
                stochastic = self.rounding == "stochastic"
                key = Key(self._seed, self._history.steps + 1, i) if stochastic else None
                by_format[self.format][i] = step._replace(key=key)
        sums: dict[int, Tensor] = {}
        for fmt, steps in by_format.items():
            rows = shards.store_all([parameters[i] for i in steps], list(steps.values()), fmt)
            sums |= zip(steps, rows, strict=True)
        narrow = copies(list(buffers.values()), lambda x: self._buffer_dtype(x.dtype))
        self._kahan |= {p: shards.like(p, x) for p, x in zip(buffers, narrow, strict=True)}
        pairs = zip(map(shards.local, parameters.values()), new, strict=True)
        apart = {
            shard: x
            for shard, x in pairs
            if (x.data_ptr(), x.dtype) != (shard.data_ptr(), shard.dtype)
        }
        copy_all(list(apart), list(apart.values()))
        return sums

    def _wide_buffers(self, new: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Kahan's, in the dtype of each parameter's `new` values."""
        wanted = [p for p in new if self.rounding == "kahan" and not self._is_kept(p)]
        held = [p for p in wanted if p in self._kahan]
        wide = {
            p: (torch.empty_like if p in self._kahan else torch.zeros_like)(new[p]) for p in wanted
        }
        copy_all([wide[p] for p in held], [shards.local(self._kahan[p]) for p in held])
        return wide

    def _buffer_dtype(self, wide: torch.dtype) -> torch.dtype:
        dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return dtypes.get(kahan_format(self.format).name, wide)

    def _is_kept(self, p: Tensor) -> bool:
        late = self._master_from is not None and self._history.steps + 1 >= self._master_from
        return late or p in self._kept

    def _round(self, p: Tensor, values: Tensor) -> Tensor:
        return values if self._is_kept(p) else shards.round_like(p, values, self.format)

    @torch.no_grad()
    def _round_in_place(self, parameters: Iterable[Tensor]) -> None:
        for p in parameters:
            p.copy_(self._round(p, p.detach()))

    def _check_native(self) -> None:
        inner = self.optimizer
        if isinstance(inner, Wrapper | torch.optim.LBFGS) or hasattr(inner, "set_grid"):
            raise InputError(
                f"{type(inner).__name__} needs all the tensors at once, but bfloat16 and float16 "
                "parameters are stepped a few at a time: use float32 parameters, or put "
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
        if any(map(widening.is_low_precision, parameters)):
            self._check_native()
        self._round_in_place(parameters)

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
        state = {
            **settings,
            "shapes": [list(p.shape) for p in parameters],
            "history": self._history.table(),
            "missed": self._history.missed,
        }
        for key, buffers in (("kahan", self._kahan), ("masters", self._masters)):
            state[key] = {i: buffers[p] for i, p in enumerate(parameters) if p in buffers}
        return {**super().state_dict(), STATE_KEY: state}

    def _extras(self, p: Tensor, settings: StateDict) -> dict[str, Tensor]:
        """What `p` has or may come to have, for torch.distributed.checkpoint."""
        fields = {**settings, "missed": self._history.steps, "mastered": p in self._masters}
        extras = {_SETTINGS: dcp_state.to_tensor(fields, p.device)}
        if self.rounding == "kahan" and p not in self._kept:
            dtype = self._buffer_dtype(widening.wide_dtype(p))
            live = self._kahan.get(p)
            extras[_KAHAN] = torch.zeros_like(p, dtype=dtype).contiguous() if live is None else live
        if widening.is_low_precision(p) and (p in self._kept or self._master_from is not None):
            live = self._masters.get(p)
            extras[_MASTER] = widening.widen(p).contiguous() if live is None else live
        return extras

    def _from_extras(self, extras: dict[Tensor, StateDict]) -> StateDict:
        state: StateDict = {"shapes": [], "history": None, "kahan": {}, "masters": {}}
        for i, p in enumerate(parameters_of(self)):
            extra = extras.get(p, {})
            saved = next((extra[name] for name in (_KAHAN, _MASTER) if name in extra), p)
            state["shapes"].append(list(saved.shape))
            state |= dcp_state.from_tensor(extra[_SETTINGS]) if extra else {"mastered": False}
            if _KAHAN in extra:
                state["kahan"][i] = extra[_KAHAN]
            if state["mastered"] and _MASTER in extra:
                state["masters"][i] = extra[_MASTER]
        return state

    def _detach(self) -> None:
        if self._attached:
            dcp_state.forget(self, _PER_PARAMETER)
            self._attached = False

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load this class's `state_dict` or a plain one, or raise InputError and change nothing."""
        parameters, state = parameters_of(self), state_dict.get(STATE_KEY)
        inner = {key: value for key, value in state_dict.items() if key != STATE_KEY}
        widening.check_fits(self.optimizer, inner)
        inner, extras = dcp_state.detach(self, inner, _PER_PARAMETER)
        state = self._from_extras(extras) if extras else state
        if state is None:
            if in_dcp_state_dict():
                warnings.warn(_INNER_STATE_ONLY, RuntimeWarning, stacklevel=2)
            widening.load_state(self.optimizer, inner)
            self._on_grid = False
            return
        self._check_state(state, [list(p.shape) for p in parameters])
        kahan, masters = (
            {parameters[i]: value.to(parameters[i].device, copy=True) for i, value in part.items()}
            for part in (state["kahan"], state["masters"])
        )
        seed, history = int(state["seed"]), History(state["history"], state.get("missed", 0))
        widening.load_state(self.optimizer, inner)
        self._kahan, self._masters, self._seed, self._history = kahan, masters, seed, history
        self._on_grid = True

    def _check_state(self, state: StateDict, shapes: list[list[int]]) -> None:
        if (version := state["version"]) > STATE_VERSION:
            raise InputError(f"the state has version {version}: upgrade ulpfreeze to load it")
        for what, ours in (("format", self.format.name), ("rounding", self.rounding)):
            if state[what] != ours:
                raise InputError(
                    f"the state was saved with {what} {state[what]}, not {ours}: use the same, or "
                    f"delete its {STATE_KEY!r} key to take the inner optimizer's state alone"
                )
        if state["shapes"] != shapes:
            raise InputError("the state was saved for other shapes: load it into the same model")


def _low_precision(optimizer: Optimizer) -> LowPrecision | None:
    return next((link for link in chain(optimizer) if isinstance(link, LowPrecision)), None)


def storage_of(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Storage | None:
    """None for a run whose weights are in full precision, which can serve as a reference."""
    if wrapper := _low_precision(optimizer):
        late_masters = wrapper._master_from is not None and wrapper.rounding == "nearest"
        return Storage(wrapper.format.name, "master" if late_masters else wrapper.rounding)
    short = [p for p in parameters if p.requires_grad and p.dtype.itemsize < 4]
    options = [*map(vars, chain(optimizer)), *optimizer.param_groups]
    return Storage(get_format(short[0].dtype).name, rounding_in(options)) if short else None


def kept_in_fp32(optimizer: Optimizer) -> set[Tensor] | None:
    """The parameters that LowPrecision's `keep_fp32` names; None with no LowPrecision."""
    return wrapper._kept if (wrapper := _low_precision(optimizer)) else None
