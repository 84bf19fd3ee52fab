"""Capture everything that a resume needs besides Lightning's own checkpoint entries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_cfg.errors import emit_warning, format_name_list
from lightning_cfg.integration import fit_loop
from lightning_cfg.integration.collectives import gather_from_ranks, gather_on_rank_zero
from lightning_cfg.integration.ddp_buffers import get_unsynchronized_buffers
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.logged_metrics import (
    get_logged_metrics,
    has_unrestorable_metrics,
    remove_uncomputed_metrics,
)
from lightning_cfg.integration.loop_position import (
    REPEATED_BATCH_PHASES,
    LoopMonitor,
    Phase,
    is_user_object,
    overrides_hook,
)
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.torch_dataloader import has_live_workers
from lightning_cfg.integration.trainer_context import TrainerContext, get_callbacks
from lightning_cfg.integration.trainer_state import get_training_modes
from lightning_cfg.resume.dataloader_state import DataLoaderState
from lightning_cfg.resume.gradient_state import GradientTracker, can_store_gradients, copy_gradients
from lightning_cfg.resume.inexact import InexactReasons
from lightning_cfg.resume.model_state import BatchTracker, ModelState, find_random_sources
from lightning_cfg.resume.rng_state import RandomSources
from lightning_cfg.resume.state_codec import encode_state
from lightning_cfg.resume.stop_state import StopState, get_early_stopping_settings
from lightning_cfg.utils.garbage_collection import defer_garbage_collection

_INEXACT_SAVE_POINTS = {
    Phase.EPOCH_START: "during on_train_epoch_start",
    Phase.BATCH_START: "after a batch had been fetched, so that batch is fetched again",
    Phase.IN_BATCH: "during a training step, which is repeated",
    Phase.AFTER_STEP: "between an optimizer step and the end of its batch",
    Phase.IN_VALIDATION: "during a validation, which is repeated",
}


@dataclass
class TrainingState:
    """The state of all ranks at one position.

    Attributes:
        loop: The position in the fit loop, with the reasons why a resume from it is not exact.
        rank_count: The number of ranks whose state was gathered.
        ranks: The state of each rank. Only rank zero has it after a save.
        rewind: The state from before a stop in the middle of an epoch.
    """

    loop: dict[str, Any]
    rank_count: int
    ranks: list[dict[str, Any]] = field(default_factory=list)
    rewind: dict[str, Any] | None = None


class StateRecorder:
    """Follows one fit on one rank. A fault in capturing state costs neither the run nor a checkpoint.

    Attributes:
        monitor: Knows the position in the fit loop.
        loaders: Knows the position in the training data.
        model_state: Tracks the model's attributes, once the ``on_train_start`` hooks have run.
        cached_state: The state to save while no training advances it.
    """

    def __init__(self, context: TrainerContext) -> None:
        self._trainer = trainer = context.trainer
        self._saves_on_exception = any(
            getattr(callback, "save_on_exception", False)
            or is_lightning_instance(callback, OnExceptionCheckpoint)
            for callback in get_callbacks(trainer)
        )
        self.monitor = LoopMonitor(context)
        self.loaders = DataLoaderState(context, self._saves_on_exception)
        self.model_state: ModelState | None = None
        self.cached_state: TrainingState | None = None
        self._gradients: GradientTracker | None = None
        self._start_random: Any = None
        #: The epoch and the state in which the loaders of each stage were last requested.
        self._loader_requests: dict[str, Any] = {}
        #: This rank's state at the latest exact position, while the loop is at one that is not.
        self._boundary_state: dict[str, Any] | None = None
        self._stop_state: StopState | None = None
        self._has_warned = False
        self._initial_callbacks = get_callbacks(trainer)
        self._batches = context.get_state(BatchTracker)
        for hook, interceptor in (
            (Hook.BATCH_TO_DEVICE, self._batches.transfer_batch),
            (Hook.TRAIN_SETUP_DATA, partial(self._set_up_data, "train")),
            (Hook.VALIDATION_SETUP_DATA, partial(self._set_up_data, "val")),
            (Hook.FIT_LOOP_START, self._start_training),
            (Hook.EPOCH_START, self._start_epoch),
            (Hook.AFTER_BATCH, self._finish_batch),
            (Hook.VALIDATION_RUN, self._run_validation),
            (Hook.EPOCH_END, self._end_epoch),
        ):
            context.hooks.intercept(hook, Subscriber.STATE_RECORDER, interceptor)  # type: ignore[arg-type,unused-ignore]

    @property
    def is_in_trial(self) -> bool:
        """Whether a Tuner callback is running the fit loop, for which it replaces the callbacks."""
        return not any(callback in get_callbacks(self._trainer) for callback in self._initial_callbacks)

    def close(self) -> None:
        """Release the loaders. Later saves use the cached state."""
        # The step outputs that this fit leaves in the model are still step outputs in the next fit.
        self.run_guarded(lambda: self._batches.end_run(self._trainer.lightning_module))
        self.loaders.close()
        if self._gradients:
            self._gradients.close()
        self.model_state = self._boundary_state = self._stop_state = None

    def cache_state(self, is_silent: bool = False) -> None:
        """Fix the state for later saves, which must not see what a test draws. Call this on every rank.

        ``is_silent`` suppresses the warning about a failure, which would distract from an exception.
        """
        self._has_warned |= is_silent
        self.cached_state = self.gather_state()

    def gather_state(self) -> TrainingState | None:
        """Return the state of all ranks, or None if training has not started. Call this on every rank.

        After an exception it is no collective, since the other ranks may never join.
        """
        if self.cached_state or self.model_state is None or self.is_in_trial:
            return self.cached_state
        trainer = self._trainer
        own_state = dict(self._boundary_state or self.run_guarded(self._capture_rank_state) or {})
        loop, rewind = own_state.pop("loop", None), None
        if loop and self._stop_state and (encoded := self.run_guarded(self._stop_state.encode)):
            rewind, lost_names = encoded
            lost = {"stop_hooks": format_name_list(lost_names)} if lost_names else {}
            loop = {**loop, "inexact": loop["inexact"] | lost}
        loops = [loop] if trainer.interrupted else gather_from_ranks(trainer, loop)
        if not all(loops):
            return None
        reasons = {code: detail for item in reversed(loops) for code, detail in item["inexact"].items()}
        ranks = [own_state] if trainer.interrupted else gather_on_rank_zero(trainer, own_state)
        return TrainingState({**loops[0], "inexact": reasons}, len(loops), ranks, rewind)

    @defer_garbage_collection()
    def run_guarded[T](self, function: Callable[[], T]) -> T | None:
        """Return the result of ``function``, or None after a warning about the fit's first failure."""
        try:
            return function()
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                emit_warning(f"ResumeGuard could not record this fit, so a resume is unchecked: {error!r}")
            return None

    def _capture_rank_state(self) -> dict[str, Any]:
        assert self.model_state is not None and self._gradients is not None
        trainer, position = self._trainer, self.monitor.get_position()
        phase, is_finished = Phase(position["phase"]), position["is_epoch_finished"]
        is_in_epoch = phase not in (Phase.BETWEEN_EPOCHS, Phase.EPOCH_START)
        batch_count = fit_loop.get_batch_count(trainer) - (phase in REPEATED_BATCH_PHASES)
        data, random_before_fetch = self.loaders.capture_state(batch_count, is_finished)
        model = self.model_state.capture_state(
            get_training_modes(trainer) if phase in (Phase.IN_VALIDATION, Phase.VALIDATION_END) else {},
            is_epoch_end_pending=is_in_epoch and is_finished and phase != Phase.EPOCH_END,
        )
        reasons: InexactReasons = {}
        if phase in _INEXACT_SAVE_POINTS and not (phase == Phase.BATCH_START and random_before_fetch):
            reasons["save_point"] = _INEXACT_SAVE_POINTS[phase]
        if names := self.monitor.find_lost_hooks(position):
            reasons["hooks"] = format_name_list(names)
        logged = get_logged_metrics(trainer)
        trackers = self.model_state.captured_trackers
        if is_in_epoch and is_finished and any(tracker.has_lost_outputs for tracker in trackers):
            position["pending_hooks"] = None  # `on_train_epoch_end` would reduce empty containers.
            remove_uncomputed_metrics(logged)
        if unsupported := {path: why for tracker in trackers for path, why in tracker.unsupported.items()}:
            reasons["attributes"] = format_name_list(
                [f"{path} ({why})" for path, why in unsupported.items()], 3
            )
        if has_unrestorable_metrics(trainer):
            reasons["metrics"] = ""
        gradients = self._gradients.find_pending_gradients(batch_count, is_finished)
        if gradients and not can_store_gradients(trainer):
            gradients, reasons["gradients"] = {}, "they are too large to gather, or the strategy holds them"
        if phase != Phase.VALIDATION_END:
            del logged["val"]
        return {
            "loop": {**position, "inexact": reasons, "early_stopping": get_early_stopping_settings(trainer)},
            "random": encode_state(random_before_fetch or find_random_sources(trainer).capture_state()),
            "start_random": self._start_random,
            "data": data,
            "loader_requests": dict(self._loader_requests),
            "reload_epochs": fit_loop.get_reload_epochs(trainer),
            "validation_workers": list(map(has_live_workers, fit_loop.get_loaders(trainer, "val"))),
            "model": model,
            "gradients": copy_gradients(gradients),
            "buffers": encode_state(get_unsynchronized_buffers(trainer)),
            "logged": encode_state(logged),
        }

    def _set_up_data(self, stage: fit_loop.LoaderStage, call_next: Callable[[], None]) -> None:
        if not fit_loop.will_request_loaders(self._trainer, stage):
            return call_next()
        self._loader_requests[stage] = {
            "epoch": self._trainer.current_epoch,
            "random": encode_state(RandomSources().capture_state()),
            "attributes": (self.model_state and self.run_guarded(self.model_state.capture_attributes)) or {},
        }
        return call_next()

    def _start_training(self, call_next: Callable[[], None]) -> None:
        self._start_random = encode_state(
            RandomSources(device=self._trainer.strategy.root_device).capture_state()
        )
        self._boundary_state = self._stop_state = None
        call_next()
        if self._gradients:
            self._gradients.close()
        self._gradients = GradientTracker(self._trainer)
        self.run_guarded(lambda: self._batches.begin_run(self._trainer.lightning_module))
        self.model_state = self.run_guarded(lambda: ModelState(self._trainer))

    def _mark_boundary(self) -> None:
        if self.model_state is not None and self._boundary_state is None:
            self._boundary_state = self.run_guarded(self._capture_rank_state)

    def _start_epoch(self, call_next: Callable[[], None]) -> None:
        trainer = self._trainer
        self._boundary_state = self._stop_state = None
        # Both steps traverse the model, so they run only if a save can need them.
        receivers = filter(is_user_object, (trainer.lightning_module, *get_callbacks(trainer)))
        if self._saves_on_exception or any(
            overrides_hook(item, "on_train_epoch_start") for item in receivers
        ):
            self._mark_boundary()
        call_next()
        self._boundary_state = None
        if self._saves_on_exception or fit_loop.is_prefetching(trainer):
            self.loaders.random_sources = (
                self.run_guarded(lambda: find_random_sources(trainer)) or RandomSources()
            )

    def _finish_batch(self, call_next: Callable[[Any], None], data_fetcher: Any) -> None:
        self._boundary_state = self._stop_state = None
        if self._trainer.should_stop and fit_loop.is_validation_forced(self._trainer):
            self._mark_stop()
        call_next(data_fetcher)

    def _run_validation(self, call_next: Callable[[], Any]) -> Any:
        if not self._saves_on_exception or self._stop_state or self._trainer.sanity_checking:
            return call_next()
        state = self.run_guarded(self._capture_rank_state) if self.model_state else None
        try:
            return call_next()
        except BaseException:
            if self.monitor.get_phase() == Phase.IN_VALIDATION:
                self._boundary_state = state
            raise

    def _end_epoch(self, call_next: Callable[[], None]) -> None:
        if (
            not self._stop_state
            and fit_loop.is_stopping(self._trainer)
            and not self.monitor.is_at_last_batch()
        ):
            self._mark_stop()
        call_next()

    def _mark_stop(self) -> None:
        if not self.is_in_trial:
            self._mark_boundary()
            self._stop_state = self.run_guarded(lambda: StopState(self._trainer))
