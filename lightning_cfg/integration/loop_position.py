"""Know where in an epoch the fit loop is, and run the rest of an epoch from such a position.

Lightning infers the position from its counters. That skips validation, hooks and scheduler steps that were
due, and draws the first shuffle before any random state can be restored.
"""

import enum
import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypedDict

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    ModelCheckpoint,
    ProgressBar,
    WeightAveraging,
)
from lightning.pytorch.trainer import call

from lightning_cfg.integration.fit_loop import call_module_hook, get_loop_progress, restore_loop_progress
from lightning_cfg.integration.hook_registry import Hook, MethodHook, Subscriber
from lightning_cfg.integration.namespaces import get_counterparts, is_lightning_instance
from lightning_cfg.integration.trainer_context import TrainerContext, get_callbacks

#: Names the ``LightningModule`` among the receivers of a hook.
MODULE_KEY = "LightningModule"

_CHECKPOINT_COUNTERS = ("_last_global_step_saved", "_defer_save_until_validation")
_FRAMEWORK_PACKAGES = ("lightning", "pytorch_lightning", "lightning_cfg")


class Phase(enum.StrEnum):
    """A position in an epoch, in the order of execution. Checkpoints store the values."""

    BETWEEN_EPOCHS = "between"
    EPOCH_START = "epoch_start"
    BETWEEN_BATCHES = "between_batches"
    BATCH_START = "batch_start"
    #: In ``training_step``, before the optimizer has stepped.
    IN_BATCH = "in_batch"
    #: After the optimizer step, and before the ``on_train_batch_end`` hooks.
    AFTER_STEP = "after_step"
    BATCH_END = "batch_end"
    #: After the ``on_train_batch_end`` hooks, and before a validation that may be due.
    AFTER_BATCH = "after_batch"
    IN_VALIDATION = "in_validation"
    VALIDATION_END = "validation_end"
    EPOCH_END = "epoch_end"


#: From these phases, the batch is fetched and trained on again.
REPEATED_BATCH_PHASES = (Phase.BATCH_START, Phase.IN_BATCH)
_PHASE_HOOKS = {
    Phase.BATCH_END: "on_train_batch_end",
    Phase.VALIDATION_END: "on_validation_end",
    Phase.EPOCH_END: "on_train_epoch_end",
}


class LoopPosition(TypedDict):
    """A position in the fit loop, as a checkpoint stores it."""

    phase: str
    #: The receivers of the phase's hook that had not been called, or None to skip ``on_train_epoch_end``.
    pending_hooks: list[str] | None
    #: Whether the epoch has no batch left.
    is_epoch_finished: bool
    progress: dict[str, Any] | None
    #: The counters that each ``ModelCheckpoint`` leaves out of its ``state_dict``.
    checkpoint_counters: dict[str, list[int]]


class LoopMonitor:
    """Follows the fit loop of one Trainer call."""

    def __init__(self, context: TrainerContext) -> None:
        self._trainer = context.trainer
        self._loop: Any = context.trainer.fit_loop
        self._hooks = context.hooks
        self._phase = Phase.BETWEEN_EPOCHS
        #: The run's batch count and ``global_step`` when the latest batch and its validation had ended.
        self._finished_counts = (0, 0)
        #: The receiver of a hook that this class is calling.
        self._active_receiver: object | None = None
        self._deferred_hooks: list[tuple[Callback, Callable[[], None]]] = []
        for hook, interceptor in (
            (Hook.FIT_LOOP_START, self._start_training),
            (Hook.EPOCH_START, self._start_epoch),
            (Hook.AFTER_BATCH, self._finish_batch),
            (Hook.VALIDATION_RUN, self._run_validation),
            (Hook.EPOCH_END, self._end_epoch),
        ):
            self._hooks.intercept(hook, Subscriber.LOOP_POSITION, interceptor)

    def get_phase(self) -> Phase:
        """Return the current phase. After an exception, it is the phase in which that was raised."""
        if self._phase == Phase.IN_VALIDATION:
            is_ending = self._find_active_receiver("on_validation_end") is not None
            return Phase.VALIDATION_END if is_ending else Phase.IN_VALIDATION
        progress = self._loop.epoch_loop.batch_progress
        if self._phase != Phase.BETWEEN_BATCHES or progress.total.ready == self._finished_counts[0]:
            return self._phase
        batches = progress.current
        if batches.processed == batches.ready:
            return Phase.BATCH_END if batches.completed < batches.ready else Phase.AFTER_BATCH
        if self._trainer.global_step != self._finished_counts[1]:
            return Phase.AFTER_STEP
        return Phase.BATCH_START if batches.started < batches.ready else Phase.IN_BATCH

    def get_position(self) -> LoopPosition:
        """Return the current position."""
        phase = self.get_phase()
        pending_hooks, active = [], None
        if hook_name := _PHASE_HOOKS.get(phase):
            receivers = self._get_receivers(hook_name)
            active = self._find_active_receiver(hook_name)
            index = next((i for i, item in enumerate(receivers.values()) if item is active), len(receivers))
            pending_hooks = list(receivers)[index + 1 :]
        counters = {}
        for key, callback in get_keyed_callbacks(self._trainer).items():
            if is_lightning_instance(callback, ModelCheckpoint):
                saved_step, is_deferred = (getattr(callback, name) for name in _CHECKPOINT_COUNTERS)
                counters[key] = (
                    [self._trainer.global_step, 0] if callback is active else [saved_step, int(is_deferred)]
                )
        if phase in (Phase.BETWEEN_EPOCHS, Phase.EPOCH_START, Phase.EPOCH_END):
            is_epoch_finished = self._loop.epoch_progress.current.processed > 0
        else:
            is_epoch_finished = phase not in REPEATED_BATCH_PHASES and self.is_at_last_batch()
        return {
            "phase": phase.value,
            "pending_hooks": pending_hooks,
            "is_epoch_finished": is_epoch_finished,
            "progress": get_loop_progress(self._trainer),
            "checkpoint_counters": counters,
        }

    def is_at_last_batch(self) -> bool:
        """Return whether the current epoch has begun its last batch."""
        return bool(self._loop.epoch_loop._num_ready_batches_reached())

    def find_lost_hooks(self, position: LoopPosition) -> list[str]:
        """Return the pending receivers of ``on_train_batch_end`` that need the batch or its outputs."""
        if position["phase"] != Phase.BATCH_END:
            return []
        receivers = self._get_receivers("on_train_batch_end")
        return [
            type(receivers[key]).__name__
            for key in position["pending_hooks"] or ()
            if overrides_hook(receivers[key], "on_train_batch_end")
            and (is_user_object(receivers[key]) or is_lightning_instance(receivers[key], WeightAveraging))
            and not is_lightning_instance(receivers[key], Checkpoint, ProgressBar)
        ]

    def restore_counters(self, position: LoopPosition) -> None:
        """Set the loop's counters to those from which ``finish_epoch`` continues."""
        restore_loop_progress(self._trainer, position["progress"])
        phase, epochs, batches = (
            position["phase"],
            self._loop.epoch_progress,
            self._loop.epoch_loop.batch_progress,
        )
        if phase in (Phase.BETWEEN_EPOCHS, Phase.EPOCH_START):
            for counter in (epochs.total, epochs.current):
                counter.ready = counter.started = counter.completed = counter.processed
        elif phase in REPEATED_BATCH_PHASES:
            for counter in (batches.total, batches.current):
                counter.ready = counter.started = counter.processed = counter.ready - 1
            batches.is_last_batch = False
        elif phase == Phase.AFTER_STEP:
            batches.increment_processed()
        if position["is_epoch_finished"] and phase != Phase.EPOCH_END and not self.is_at_last_batch():
            batches.is_last_batch = True  # The resumed epoch is longer than the saved one.

    def finish_epoch(self, position: LoopPosition) -> None:
        """Run what the saved epoch had not: hooks, validation, scheduler steps and batches."""
        trainer, loop, phase = self._trainer, self._loop, Phase(position["phase"])
        for key, callback in get_keyed_callbacks(trainer).items():
            if counters := position["checkpoint_counters"].get(key):
                # `PoolCheckpoint` has restored the flag from its own state.
                is_deferred = bool(counters[1]) or getattr(callback, _CHECKPOINT_COUNTERS[1])
                vars(callback).update(zip(_CHECKPOINT_COUNTERS, (counters[0], is_deferred), strict=True))
        if phase in (Phase.BETWEEN_EPOCHS, Phase.EPOCH_START):
            return
        if phase == Phase.EPOCH_END:
            # Lightning has counted the epoch as completed at the start of training.
            loop.epoch_progress.current.completed = loop.epoch_progress.current.processed - 1
            self._finish_epoch_end(position["pending_hooks"] or ())
            return
        self._enter_epoch()
        if trainer.progress_bar_callback is not None:
            trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if phase not in (Phase.BETWEEN_BATCHES, *REPEATED_BATCH_PHASES):
            self._finish_saved_batch(phase, position["pending_hooks"] or ())
        if not position["is_epoch_finished"]:
            # Both would begin a new epoch.
            for hook in (Hook.EPOCH_LOOP_RESET, Hook.EPOCH_LOOP_START):
                self._hooks.intercept(hook, Subscriber.LOOP_POSITION, partial(self._skip_once, hook))
            loop.advance()
        if position["pending_hooks"] is None:
            loop.epoch_progress.increment_processed()
            self._finish_epoch_end(())
        else:
            loop.on_advance_end()

    def _finish_saved_batch(self, phase: Phase, pending_hooks: Sequence[str]) -> None:
        trainer, epoch_loop = self._trainer, self._loop.epoch_loop
        connector = trainer._logger_connector
        self._finished_counts = (-1, trainer.global_step)
        if phase == Phase.AFTER_STEP:
            epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)
            if self.is_at_last_batch():
                epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if phase in (Phase.AFTER_STEP, Phase.BATCH_END):
            receivers = self._get_receivers("on_train_batch_end")
            keys = [key for key in pending_hooks if is_lightning_instance(receivers.get(key), Checkpoint)]
            self._call_receivers("on_train_batch_end", keys, None, None, epoch_loop.batch_idx)
            connector.on_batch_end()
            epoch_loop.batch_progress.increment_completed()
            connector.update_train_step_metrics()
        elif phase == Phase.VALIDATION_END:
            trainer.validating, self._phase = True, Phase.IN_VALIDATION
            connector.epoch_end_reached()
            self._call_receivers("on_validation_end", pending_hooks)
            connector.reset_results()
            trainer.training, self._phase = True, Phase.BETWEEN_BATCHES
            connector._first_loop_iter = False
            epoch_loop._skip_next_val = True
        epoch_loop.on_advance_end(self._loop._data_fetcher)

    def _finish_epoch_end(self, pending_hooks: Sequence[str]) -> None:
        """Run the part of ``_FitLoop.on_advance_end`` that follows a given ``on_train_epoch_end`` hook."""
        epoch_loop, connector = self._loop.epoch_loop, self._trainer._logger_connector
        self._phase = Phase.EPOCH_END
        connector.epoch_end_reached()
        self._call_receivers("on_train_epoch_end", pending_hooks)
        connector.on_epoch_end()
        if self.is_at_last_batch():
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        epoch_loop._batches_that_stepped -= 1
        connector.update_train_epoch_metrics()
        epoch_loop._batches_that_stepped += 1
        self._loop.epoch_progress.increment_completed()
        self._phase = Phase.BETWEEN_EPOCHS

    def _skip_once(self, hook: Hook, call_next: Any, *args: Any) -> None:
        self._hooks.unsubscribe(Subscriber.LOOP_POSITION, hook)

    def _enter_epoch(self) -> None:
        self._phase = Phase.BETWEEN_BATCHES
        self._finished_counts = (self._loop.epoch_loop.batch_progress.total.ready, self._trainer.global_step)

    def _start_training(self, call_next: Callable[[], None]) -> None:
        self._phase = Phase.BETWEEN_EPOCHS
        # Lightning calls the module last, so a checkpoint would lack its hook's effect, such as an EMA step.
        if overrides_hook(self._trainer.lightning_module, "on_train_batch_end"):
            self._hooks.intercept(Hook.LOG_BATCH_END, Subscriber.LOOP_POSITION, self._run_deferred_hooks)
            for callback in self._trainer.checkpoint_callbacks:
                hook = MethodHook(callback, "on_train_batch_end")
                self._hooks.intercept(hook, Subscriber.LOOP_POSITION, partial(self._defer_hook, callback))
        call_next()

    def _defer_hook(self, callback: Callback, call_next: Callable[..., None], *args: Any) -> None:
        self._deferred_hooks.append((callback, partial(call_next, *args)))

    def _run_deferred_hooks(self, call_next: Callable[[], None]) -> None:
        deferred_hooks, self._deferred_hooks = self._deferred_hooks, []
        for callback, run_hook in deferred_hooks:
            with self._activate_receiver(callback, "on_train_batch_end"):
                run_hook()
        call_next()

    def _start_epoch(self, call_next: Callable[[], None]) -> None:
        self._phase = Phase.EPOCH_START
        call_next()
        self._enter_epoch()

    def _finish_batch(self, call_next: Callable[[Any], None], data_fetcher: Any) -> None:
        call_next(data_fetcher)
        self._enter_epoch()

    def _run_validation(self, call_next: Callable[[], Any]) -> Any:
        phase = self._phase
        self._phase = phase if self._trainer.sanity_checking else Phase.IN_VALIDATION
        outputs = call_next()
        self._phase = phase
        return outputs

    def _end_epoch(self, call_next: Callable[[], None]) -> None:
        self._phase = Phase.EPOCH_END
        call_next()
        self._phase = Phase.BETWEEN_EPOCHS

    def _get_receivers(self, hook_name: str) -> dict[str, Any]:
        """Return the callbacks and the module, in the order in which they receive a hook."""
        late_classes: tuple[Any, ...] = {
            "on_train_batch_end": (Checkpoint,),
            "on_train_epoch_end": (Checkpoint, EarlyStopping),
        }.get(hook_name, ())
        callbacks = get_keyed_callbacks(self._trainer)
        late = {key: item for key, item in callbacks.items() if is_lightning_instance(item, *late_classes)}
        early = {key: item for key, item in callbacks.items() if key not in late}
        return {**early, MODULE_KEY: self._trainer.lightning_module, **late}

    def _call_receivers(self, hook_name: str, keys: Sequence[str], *args: Any) -> None:
        for key, receiver in self._get_receivers(hook_name).items():
            if key not in keys or is_lightning_instance(receiver, ProgressBar):
                continue
            with self._activate_receiver(receiver, hook_name):
                if key == MODULE_KEY:
                    call_module_hook(self._trainer, hook_name)
                else:
                    getattr(receiver, hook_name)(self._trainer, self._trainer.lightning_module, *args)

    @contextmanager
    def _activate_receiver(self, receiver: object, hook_name: str) -> Iterator[None]:
        module = self._trainer.lightning_module
        previous_name, module._current_fx_name = module._current_fx_name, hook_name
        self._active_receiver = receiver
        yield  # After an exception the receiver stays active, for a save in `on_exception`.
        module._current_fx_name, self._active_receiver = previous_name, None

    def _find_active_receiver(self, hook_name: str) -> object | None:
        """Return the callback or module whose hook is running, or has raised the exception being handled."""
        if self._active_receiver is not None:
            return self._active_receiver
        callback_codes, module_codes = (
            [counterpart.__code__ for counterpart in get_counterparts(function)]
            for function in (call._call_callback_hooks, call._call_lightning_module_hook)
        )
        exception_traceback = getattr(sys.exception(), "__traceback__", None)
        for frames in (traceback.walk_stack(inspect.currentframe()), traceback.walk_tb(exception_traceback)):
            for frame, _ in frames:
                is_callback = any(frame.f_code is code for code in callback_codes)
                is_module = any(frame.f_code is code for code in module_codes)
                if (is_callback or is_module) and frame.f_locals["hook_name"] == hook_name:
                    return frame.f_locals["callback" if is_callback else "pl_module"]  # type: ignore[no-any-return]
        return None


def get_keyed_callbacks(trainer: Trainer) -> dict[str, Callback]:
    """Return the callbacks by ``state_key``, which is numbered from its second occurrence on."""
    counts: Counter[str] = Counter()
    callbacks = {}
    for callback in get_callbacks(trainer):
        key = callback.state_key
        callbacks[f"{key}#{counts[key]}" if counts[key] else key] = callback
        counts[key] += 1
    return callbacks


def overrides_hook(receiver: object, hook_name: str) -> bool:
    """Return whether a module or a callback has its own implementation of a hook."""
    base = LightningModule if is_lightning_instance(receiver, LightningModule) else Callback
    method = getattr(receiver, hook_name)
    return getattr(method, "__func__", method) not in get_counterparts(getattr(base, hook_name))


def is_user_object(receiver: object) -> bool:
    """Return whether the class of a module or a callback is defined outside Lightning and this package."""
    return type(receiver).__module__.partition(".")[0] not in _FRAMEWORK_PACKAGES


def validate_position(position: Mapping[str, Any], trainer: Trainer) -> None:
    """Raise ``ValueError`` or ``TypeError`` unless a stored position has the form of ``LoopPosition``."""
    Phase(position["phase"])
    expected = {"is_epoch_finished": True, "pending_hooks": [""], "progress": get_loop_progress(trainer)}
    for key, example in expected.items():
        if position[key] is not None or key == "is_epoch_finished":
            _validate_types(position[key], example, key)
    for counters in position["checkpoint_counters"].values():
        _validate_types(dict(enumerate(counters)), {0: 0, 1: 0}, "checkpoint_counters")


def _validate_types(value: Any, example: Any, path: str) -> None:
    if type(value) is not type(example) or (type(value) is int and value < 0):
        raise TypeError(f"{path} must be of type {type(example).__name__}, got {value!r:.40}")
    if isinstance(example, dict):
        for key in example:
            _validate_types(value[key], example[key], f"{path}.{key}")
    elif isinstance(example, list):
        for item in value:
            _validate_types(item, example[0], path)


def count_scheduler_steps(
    checkpoint: Mapping[str, Any], position: Mapping[str, Any] | None, config: Any
) -> int:
    """Return how often the Trainer would have stepped a scheduler before ``checkpoint`` was saved."""
    if config.interval == "step":
        return int(checkpoint["global_step"] // config.frequency)
    epoch_count = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
    # Lightning steps it after the last batch, before it counts the epoch.
    if position and position["is_epoch_finished"]:
        epoch_count += position["phase"] not in (Phase.BETWEEN_EPOCHS, Phase.EPOCH_START, Phase.EPOCH_END)
    return int(epoch_count // config.frequency)
