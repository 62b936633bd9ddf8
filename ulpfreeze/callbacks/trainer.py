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

from ulpfreeze.callbacks.monitor import SHARED_DOCSTRING, RunMonitor
from ulpfreeze.schedules.schedulers import Cadence
from ulpfreeze.support.frames import calling_instance

Logs = dict[str, float] | None
_STATE_KEY = "ulpfreeze"


class TrainerCallback(RunMonitor, trainer_callback.TrainerCallback):
    __doc__ = f"""Records a run of Hugging Face's Trainer: `Trainer(callbacks=[TrainerCallback()])`.
{SHARED_DOCSTRING}"""
    _TRAINER = "trainer"

    def on_train_begin(
        self, args: Arguments, state: State, control: Control, **objects: Any
    ) -> None:
        self._move_before_loggers()
        self._saved = state.stateful_callbacks.get(_STATE_KEY)
        self._metrics: dict[str, float] = {}
        model, optimizer, folder = objects["model"], objects["optimizer"], Path(args.output_dir)
        self._start_recording(model, optimizer, lambda: state.global_step + 1, folder, root=folder)
        cadence = Cadence(state.global_step, state.max_steps)
        self._start_alarm(objects["lr_scheduler"], cadence, is_main=state.is_world_process_zero)
        # Trainer saves this in each trainer_state.json.
        state.stateful_callbacks[_STATE_KEY] = self._checkpoint_state()

    def _move_before_loggers(self) -> None:
        """Move ahead of the loggers, which Trainer would otherwise call before we add metrics."""
        if (handler := calling_instance(trainer_callback.CallbackHandler)) is None:
            message = (
                "ulpfreeze: this callback could not be moved ahead of the trainer's loggers, so "
                "they may miss its metrics. You can find those in trainer.state.log_history."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return
        callbacks = handler.callbacks
        if self in callbacks:
            # Go just after the callback that decides when to log. Trainer is iterating over this
            # list, but moving towards the front does not shift the callbacks still to be called.
            index = callbacks.index(self)
            flow = trainer_callback.DefaultFlowCallback
            front = max((i + 1 for i in range(index) if isinstance(callbacks[i], flow)), default=0)
            callbacks.insert(front, callbacks.pop(index))

    # The metrics are fetched here, since only one rank may call on_log.
    def on_step_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        self._after_step(state.global_step)
        self._metrics = self._metrics_to_log(state.global_step) if control.should_log else {}

    def on_epoch_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        self._metrics = self._metrics_to_log(state.global_step) if control.should_log else {}

    def on_log(
        self, args: Arguments, state: State, control: Control, logs: Logs = None, **_: object
    ) -> None:
        if self._running and self._metrics and logs and "loss" in logs:
            logs.update(self._metrics)
            state.log_history[-1].update(self._metrics)
            self._metrics = {}

    def on_train_end(self, args: Arguments, state: State, control: Control, **_: object) -> None:
        self._finish()
