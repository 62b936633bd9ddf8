"""`LowPrecision`: training with weights that are stored in a low-precision format."""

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
from ulpfreeze.optim import low_precision_state, state_dicts
from ulpfreeze.optim.history import History, idle_sums
from ulpfreeze.optim.low_precision_state import DCP_KEYS, STATE_KEY
from ulpfreeze.optim.scaling import UnscalesGradients, is_capturing_cuda_graph
from ulpfreeze.optim.tensor_batches import contiguous_copies, in_batches
from ulpfreeze.optim.widening import (
    Float32Stepper,
    is_low_precision,
    upcast_copies,
    upcast_dtype,
    widen,
)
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

_FP32, _FP64 = get_format("fp32"), get_format("e11m52")
_INNER_STATE_ONLY = (
    "ulpfreeze: this state dict holds only the inner optimizer's state, so LowPrecision's buffers "
    "and step count are not restored. If it was saved from LowPrecision with "
    "flatten_optimizer_state_dict=True, call get_state_dict on this optimizer before loading it."
)
_POOLS_STATISTICS = (
    "ulpfreeze: {} pools statistics across tensors, but LowPrecision updates bfloat16 and float16 "
    "parameters a few at a time, so these updates are wrong. Keep the parameters in float32; "
    "LowPrecision then emulates the format on them."
)
# Added to a tensor's index, so that train() and eval() round with other random bits than a step.
_MODE_INDEX_OFFSET = 1 << 31


class LowPrecision(UnscalesGradients, Wrapper):  # type: ignore[misc]
    """Wraps an optimizer so that its weights are stored in a low-precision format.

    There is no fp32 master copy. The whole update, weight decay included, is computed in float32,
    and the new weight is rounded once. float32 parameters emulate the format: they only take
    values that it can represent. bfloat16 and float16 parameters are updated a few at a time.

    Under DDP and FSDP2, give every rank the same arguments.

    Args:
        optimizer: the torch optimizer to wrap.
        format: the format that the weights are stored in.
        rounding: "nearest", "stochastic" or "kahan" (Kahan summation).
        seed: fixes the random bits of stochastic rounding. Two wrappers in one process should
            have different seeds.
        keep_fp32: glob patterns of the names of tensors that keep full precision.
        master_from: the step from which every tensor keeps full precision.
        model: supplies the tensors' names, if `optimizer` was not given named parameters.

    Raises:
        InputError: if an option is out of range, a parameter's dtype cannot hold the format, or a
            pattern matches no tensor.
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
            raise InputError(f"master_from must be a step number, 1 or more, not {master_from!r}")
        # Pickles hold these attributes by name, and the method `_round` too: do not rename them.
        self.format = get_format(format)
        self.rounding = rounding
        self._seed = check_seed(seed)
        self._patterns = as_patterns(keep_fp32)
        self._master_from = master_from
        super().__init__(optimizer)
        self._names: dict[Tensor, str] = {}
        if model is not None:
            if any(map(shards.is_sharded, parameters_of(self))):
                shards.reshard(model)
            self._names = {p: name for name, p in model.named_parameters()}
        self._kept: set[Tensor] = set()  # the parameters that `keep_fp32` matches
        self._kahan: dict[Tensor, Tensor] = {}  # each parameter's compensation buffer
        self._masters: dict[Tensor, Tensor] = {}  # fp32 master copies of 16-bit parameters
        self._history = History()
        self._attached = False  # True while the live state holds placeholders for DCP
        self._register_groups(self.param_groups, check_patterns=True)
        self._on_grid = False  # the first step rounds again, as weights may be loaded before it
        if hasattr(optimizer, "set_grid"):
            optimizer.set_grid(self._round)

    @property
    def frozen_share(self) -> float | None:
        """The share of the weights that lost their update at the last step, or None before one."""
        if not self._history:
            return None
        sizes = [p.numel() for p in parameters_of(self)]
        return self._history.frozen_share(sizes, self._measured_indices())

    def measured(self, threshold: float = 0.5) -> FormatResult:
        """Return what rounding did to the updates at every step so far.

        Like `frozen_share`, it leaves out the tensors that `keep_fp32` matches.

        Args:
            threshold: the frozen share that counts as a freeze.

        Returns:
            The measured shares, as the same type that `predict(...)[format]` has.

        Raises:
            InputError: before the first step, or if no weight has had an update.
        """
        threshold = check_threshold(threshold)
        if not self._history:
            raise InputError("nothing is measured yet: call step() first")
        parameters = parameters_of(self)
        names = [self._names[p] for p in parameters]
        sizes = [p.numel() for p in parameters]
        sums = self._history.sums(names, sizes, self._measured_indices(), self.format)
        trained, _ = sums.without_untrained(Reason.NOT_TRAINED)
        return summarize(trained, self.format.name, self.rounding, threshold)

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Step the inner optimizer, and round the new weights to the format.

        Args:
            closure: recomputes the loss, as for torch's optimizers.

        Returns:
            What `closure` returns, if there is one.

        Raises:
            InputError: if a CUDA graph is being captured, or the inner optimizer cannot update
                bfloat16 or float16 parameters a few at a time.
        """
        parameters = parameters_of(self)
        self._remove_dcp_placeholders()
        if in_dcp_state_dict():
            return self._initialize_state(parameters)
        if any(map(is_capturing_cuda_graph, parameters)):
            raise InputError(
                "LowPrecision counts its steps on the CPU, so a CUDA graph would replay the same "
                "random bits: call step() outside the graph, or use ulpfreeze.optim.AdamW"
            )
        gradient_factor = self._gradient_factor()
        if gradient_factor is None:
            return None
        if not self._on_grid:
            self._round_in_place(parameters)
            self._on_grid = True
        if any(map(is_low_precision, parameters)):
            loss, sums = self._step_in_batches(parameters, closure, gradient_factor)
        else:
            loss, sums = self._step_emulated(parameters, closure)
        self._add_to_history(parameters, sums)
        return loss

    def _step_emulated(
        self, parameters: list[Tensor], closure: Callable[[], Any] | None
    ) -> tuple[Any, dict[int, Tensor]]:
        """Update full-precision parameters in place, and round them. Returns the loss and sums."""
        with torch.no_grad():
            old = upcast_copies(list(map(shards.local, parameters)))
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        with torch.no_grad():
            return loss, self._store(dict(enumerate(parameters)), old, parameters)

    def _step_in_batches(
        self, parameters: list[Tensor], closure: Callable[[], Any] | None, gradient_factor: float
    ) -> tuple[Any, dict[int, Tensor]]:
        """Update 16-bit parameters through float32 copies. Returns the loss and the sums."""
        self._check_can_step_in_batches()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), Float32Stepper(self.optimizer, gradient_factor) as stepper:
            with_gradient = {i: p for i, p in enumerate(parameters) if p.grad is not None}
            sums = self._update_in_batches(with_gradient, stepper.step)
        if stepper.pools_statistics:
            message = _POOLS_STATISTICS.format(type(self.optimizer).__name__)
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return loss, sums

    def _skip_step(self) -> None:
        """Count a step that an outer wrapper skipped, so that step numbers match the loop's."""
        self._add_to_history(parameters_of(self), {})

    @torch.no_grad()
    def _initialize_state(self, parameters: list[Tensor]) -> None:
        """Take the step with an lr of 0 by which torch.distributed.checkpoint creates the state."""
        if not any(map(is_low_precision, parameters)):
            self.optimizer.step()
            return
        with Float32Stepper(self.optimizer) as stepper:
            for p in parameters:
                if p.grad is not None:
                    stepper.step({p: upcast_copies([p])[0]})

    def _mode_method(self, mode: str) -> Callable[[], object]:
        super()._mode_method(mode)  # raises AttributeError if the inner optimizer has no modes
        return partial(self._switch_mode, mode)

    @uncompiled
    @torch.no_grad()
    def _switch_mode(self, mode: str) -> None:
        """Call a schedule-free optimizer's `train` or `eval`, and round the weights it moves."""
        if all(group.get("train_mode") == (mode == "train") for group in self.param_groups):
            return
        with Float32Stepper(self.optimizer) as stepper:
            parameters = dict(enumerate(parameters_of(self), _MODE_INDEX_OFFSET))
            self._update_in_batches(parameters, partial(stepper.call, mode))

    def _update_in_batches(
        self, parameters: dict[int, Tensor], update: Callable[[dict[Tensor, Tensor]], None]
    ) -> dict[int, Tensor]:
        """Let `update` change a float32 copy of each parameter, and store the results.

        Only one batch of copies exists at a time. Returns the sums that `_store` measures.
        """
        sums: dict[int, Tensor] = {}
        for indices in in_batches(parameters, parameters.__getitem__):
            batch = {i: parameters[i] for i in indices}
            old = upcast_copies([self._masters.get(p, p) for p in batch.values()])
            new = upcast_copies(old)
            fp32_copies = dict(zip(batch.values(), new, strict=True))
            update(fp32_copies)
            for p, copy in fp32_copies.items():
                if self._keeps_full_precision(p) and is_low_precision(p):
                    self._masters[p] = copy
            sums |= self._store(batch, old, new)
        return sums

    def _store(
        self, parameters: dict[int, Tensor], old: list[Tensor], new: list[Tensor]
    ) -> dict[int, Tensor]:
        """Round the `new` values, and write them into the parameters.

        Returns the measured STORE_SUMS of each parameter, by its index.
        """
        new = [shards.local(x).detach().contiguous() for x in new]
        buffers = self._upcast_kahan_buffers(dict(zip(parameters.values(), new, strict=True)))

        by_format: dict[Format, dict[int, Stored]] = defaultdict(dict)
        for (i, p), before, after in zip(parameters.items(), old, new, strict=True):
            fmt, key = self.format, None
            if self._keeps_full_precision(p):
                self._kahan.pop(p, None)
                fmt = _FP64 if after.dtype == torch.float64 else _FP32
            elif self.rounding == "stochastic":
                key = Key(self._seed, self._history.steps + 1, i)
            by_format[fmt][i] = Stored(after, after, shards.local(before), buffers.get(p), key)
        sums: dict[int, Tensor] = {}
        for fmt, updates in by_format.items():
            rows = shards.store_all([parameters[i] for i in updates], list(updates.values()), fmt)
            sums |= zip(updates, rows, strict=True)

        downcast = contiguous_copies(list(buffers.values()), lambda x: self._kahan_dtype(x.dtype))
        self._kahan |= {p: shards.like(p, x) for p, x in zip(buffers, downcast, strict=True)}

        to_copy = {}
        for p, rounded in zip(parameters.values(), new, strict=True):
            shard = shards.local(p)
            if (rounded.data_ptr(), rounded.dtype) != (shard.data_ptr(), shard.dtype):
                to_copy[shard] = rounded  # it was not rounded in the parameter's own memory
        copy_all(list(to_copy), list(to_copy.values()))
        return sums

    def _upcast_kahan_buffers(self, new: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Return a copy of each parameter's Kahan buffer, in the dtype of its `new` values."""
        if self.rounding != "kahan":
            return {}
        buffers = {
            p: torch.empty_like(values) if p in self._kahan else torch.zeros_like(values)
            for p, values in new.items()
            if not self._keeps_full_precision(p)
        }
        existing = [p for p in buffers if p in self._kahan]
        copy_all([buffers[p] for p in existing], [shards.local(self._kahan[p]) for p in existing])
        return buffers

    def _kahan_dtype(self, emulating_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of the Kahan buffer's format, or `emulating_dtype` if torch has none."""
        dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
        return dtypes.get(kahan_format(self.format).name, emulating_dtype)

    def _keeps_full_precision(self, p: Tensor) -> bool:
        if self._master_from is not None and self._history.steps + 1 >= self._master_from:
            return True
        return p in self._kept

    def _round(self, p: Tensor, values: Tensor) -> Tensor:
        if self._keeps_full_precision(p):
            return values
        return shards.round_like(p, values, self.format)

    @torch.no_grad()
    def _round_in_place(self, parameters: Iterable[Tensor]) -> None:
        for p in parameters:
            p.copy_(self._round(p, p.detach()))

    @torch.no_grad()
    def _add_to_history(self, parameters: list[Tensor], sums: dict[int, Tensor]) -> None:
        """Add one step. A parameter that is missing from `sums` had no update."""
        rows = [
            sums[i] if i in sums else idle_sums(shards.local(p)) for i, p in enumerate(parameters)
        ]
        self._history.add(shards.all_reduce_sum(parameters, rows))

    def _measured_indices(self) -> list[int]:
        """Return the indices of the parameters outside `keep_fp32`, or all if it matches all."""
        parameters = parameters_of(self)
        rounded = [i for i, p in enumerate(parameters) if p not in self._kept]
        return rounded or list(range(len(parameters)))

    def _check_can_step_in_batches(self) -> None:
        inner = self.optimizer
        if isinstance(inner, Wrapper | torch.optim.LBFGS) or hasattr(inner, "set_grid"):
            raise InputError(
                f"{type(inner).__name__} needs all the tensors at once, but LowPrecision updates "
                "bfloat16 and float16 parameters a few at a time: use float32 parameters, or make "
                "LowPrecision the innermost wrapper"
            )

    def _register_groups(self, groups: list[StateDict], check_patterns: bool = False) -> None:
        """Name and check the parameters of new groups, and only then round them to the format."""
        indices = {p: i for i, p in enumerate(parameters_of(self))}
        parameters = [p for group in groups for p in group["params"]]
        for group in groups:
            self._names |= dict(zip(group["params"], group.get("param_names", ()), strict=False))
        unnamed = {p: f"parameter.{indices[p]}" for p in parameters if p not in self._names}
        self._names |= unnamed
        if check_patterns:
            for pattern in self._patterns:
                if not any(matches(self._names[p], [pattern]) for p in parameters):
                    fix = "pass model= to name them" if unnamed else "check it against their names"
                    raise InputError(
                        f"keep_fp32 pattern {pattern!r} matches no tensor of the optimizer: {fix}"
                    )
        for p in parameters:
            shards.check_layout(p, self._names[p])
            if not p.is_floating_point():
                raise InputError(
                    f"{self._names[p]!r} is {dtype_name(p)}: pass only real floating-point weights"
                )
            if matches(self._names[p], self._patterns):
                self._kept.add(p)
            else:
                check_holds(dtype_name(p), self.format)
        if any(map(is_low_precision, parameters)):
            self._check_can_step_in_batches()
        self._round_in_place(parameters)

    def add_param_group(self, param_group: StateDict) -> None:
        """Add a parameter group to the inner optimizer, and round its weights to the format.

        Args:
            param_group: the parameters under "params", and their options.

        Raises:
            InputError: if a parameter cannot be stored in the format. The group is not added.
        """
        super().add_param_group(param_group)
        try:
            self._register_groups(self.param_groups[-1:])
        except InputError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> StateDict:
        """Return everything that a resumed run needs, apart from the model's weights.

        Returns:
            The inner optimizer's state dict, with this wrapper's state under "low_precision".
        """
        self._remove_dcp_placeholders()
        parameters = parameters_of(self)
        if in_dcp_state_dict():
            self._attached = True
            extras = {p: self._dcp_entries(p) for p in parameters if p.requires_grad}
            return state_dicts.add_extras(self, super().state_dict(), extras)
        entry = low_precision_state.plain_entry(
            self._settings(), parameters, self._history, self._kahan, self._masters
        )
        return {**super().state_dict(), STATE_KEY: entry}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a saved state.

        Args:
            state_dict: what `state_dict()` of this class, or of the inner optimizer, returned.

        Raises:
            InputError: if it was saved with another format, rounding or parameters, or by a newer
                ulpfreeze. Nothing is changed then.
        """
        parameters = parameters_of(self)
        saved = state_dict.get(STATE_KEY)
        inner = {key: value for key, value in state_dict.items() if key != STATE_KEY}
        state_dicts.check_fits(self.optimizer, inner)
        inner, extras = state_dicts.split_extras(self, inner, DCP_KEYS)
        if extras:
            saved = low_precision_state.plain_entry_from_dcp(parameters, extras)
        if saved is None:
            if in_dcp_state_dict():
                warnings.warn(_INNER_STATE_ONLY, RuntimeWarning, stacklevel=2)
            state_dicts.load_without_downcast(self.optimizer, inner)
            self._on_grid = False
            return
        # Read everything first, so that a bad state dict changes nothing.
        low_precision_state.check_entry(saved, self._settings(), parameters)
        kahan = low_precision_state.load_buffers(saved["kahan"], parameters)
        masters = low_precision_state.load_buffers(saved["masters"], parameters)
        seed = int(saved["seed"])
        history = History(saved["history"], saved.get("missed", 0))
        state_dicts.load_without_downcast(self.optimizer, inner)
        self._kahan, self._masters, self._seed, self._history = kahan, masters, seed, history
        self._on_grid = True

    def _settings(self) -> StateDict:
        return low_precision_state.saved_settings(self.format.name, self.rounding, self._seed)

    def _dcp_entries(self, p: Tensor) -> StateDict:
        """Include the buffers that `p` does not have yet, so that DCP can load into them."""
        kahan = master = None
        if self.rounding == "kahan" and p not in self._kept:
            kahan = self._kahan.get(p)
            if kahan is None:
                kahan = torch.zeros_like(p, dtype=self._kahan_dtype(upcast_dtype(p))).contiguous()
        if is_low_precision(p) and (p in self._kept or self._master_from is not None):
            master = self._masters.get(p)
            if master is None:
                master = widen(p).contiguous()
        return low_precision_state.dcp_entries(
            self._settings(), p, self._history.steps, kahan, master, p in self._masters
        )

    def _remove_dcp_placeholders(self) -> None:
        if self._attached:
            state_dicts.remove_placeholders(self, DCP_KEYS)
            self._attached = False


def storage_of(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Storage | None:
    """Return the format and rounding of a low-precision run, or None for full-precision weights."""
    wrapper = _find_low_precision(optimizer)
    if wrapper is not None:
        gets_masters = wrapper._master_from is not None and wrapper.rounding == "nearest"
        return Storage(wrapper.format.name, "master" if gets_masters else wrapper.rounding)
    low_precision = [p for p in parameters if p.requires_grad and p.dtype.itemsize < 4]
    if not low_precision:
        return None
    options = [*map(vars, chain(optimizer)), *optimizer.param_groups]
    name = get_format(low_precision[0].dtype).name
    if name != "bf16":  # torchao's option has no effect then
        options = [{**each, "bf16_stochastic_round": False} for each in options]
    return Storage(name, rounding_in(options))


def kept_in_fp32(optimizer: Optimizer) -> set[Tensor]:
    """Return the parameters that LowPrecision's `keep_fp32` matches; none without LowPrecision."""
    wrapper = _find_low_precision(optimizer)
    return set() if wrapper is None else wrapper._kept


def _find_low_precision(optimizer: Optimizer) -> LowPrecision | None:
    return next((x for x in chain(optimizer) if isinstance(x, LowPrecision)), None)
