"""The callback for Hugging Face's Trainer."""

import warnings
from pathlib import Path
from typing import Any

try:
    from transformers import TrainerControl as Control
    from transformers import TrainerState as State
    from transformers import TrainingArguments as Arguments
    from transformers import trainer_callback
except ImportError as error:
    raise ImportError(
        'TrainerCallback needs transformers: install ulpfreeze with its "trainer" extra'
    ) from error

from ulpfreeze.callbacks.monitor import ARGUMENTS, RunMonitor
from ulpfreeze.schedules.schedulers import Cadence
from ulpfreeze.support.frames import calling_instance

Logs = dict[str, float] | None
_KEY = "ulpfreeze"


class TrainerCallback(RunMonitor, trainer_callback.TrainerCallback):
    __doc__ = f"""`Trainer(..., callbacks=[TrainerCallback()])` records a run and warns of a freeze.
    {ARGUMENTS}"""
    _TRAINER = "trainer"

    def on_train_begin(self, args: Arguments, state: State, control: Control, **parts: Any) -> None:
        self._go_before_the_loggers()
        self._saved = state.stateful_callbacks.get(_KEY)
        self._figures: dict[str, float] = {}
        model, optimizer, folder = parts["model"], parts["optimizer"], Path(args.output_dir)
        self._start_recording(model, optimizer, lambda: state.global_step + 1, folder, root=folder)
        cadence = Cadence(state.global_step, state.max_steps)
        self._start_alarm(parts["lr_scheduler"], cadence, is_main=state.is_world_process_zero)
        state.stateful_callbacks[_KEY] = self._state()  # saved in each trainer_state.json

    def _go_before_the_loggers(self) -> None:
        """Trainer calls its loggers ahead of users' callbacks, too early to see what those add."""
        if (handler := calling_instance(trainer_callback.CallbackHandler)) is None:
            message = "ulpfreeze: the trainer's loggers may miss the shares; see its log_history."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        callbacks = handler.callbacks
        if self in callbacks:
            # Just after the callback that decides when to log. Moving towards the front leaves
            # those that are yet to be called where they are.
            place = callbacks.index(self)
            flow = trainer_callback.DefaultFlowCallback
            front = max((i + 1 for i in range(place) if isinstance(callbacks[i], flow)), default=0)
            callbacks.insert(front, callbacks.pop(place))

    # The figures are fetched here and not in on_log, which one rank may reach alone.
    def on_step_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        self._watch(state.global_step)
        self._figures = self._to_log(state.global_step) if control.should_log else {}

    def on_epoch_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        self._figures = self._to_log(state.global_step) if control.should_log else {}

    def on_log(
        self, args: Arguments, state: State, control: Control, logs: Logs = None, **_: object
    ) -> None:
        if self._running and self._figures and logs and "loss" in logs:
            logs.update(self._figures)
            state.log_history[-1].update(self._figures)
            self._figures = {}

    def on_train_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        self._end()
