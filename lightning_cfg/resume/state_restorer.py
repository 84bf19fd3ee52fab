"""Continue a fit from a saved training state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, cast

from lightning.pytorch.plugins import DoublePrecision

from lightning_cfg.integration import fit_loop
from lightning_cfg.integration.ddp_buffers import restore_unsynchronized_buffers
from lightning_cfg.integration.hook_registry import Hook, Subscriber
from lightning_cfg.integration.logged_metrics import restore_logged_metrics
from lightning_cfg.integration.loop_position import LoopPosition, Phase
from lightning_cfg.integration.namespaces import is_lightning_instance
from lightning_cfg.integration.trainer_context import TrainerContext
from lightning_cfg.resume.gradient_state import restore_gradients
from lightning_cfg.resume.inexact import InexactReasons
from lightning_cfg.resume.model_state import ModelState, find_random_sources
from lightning_cfg.resume.rng_state import RandomSources
from lightning_cfg.resume.state_codec import decode_state
from lightning_cfg.resume.state_recorder import StateRecorder, TrainingState
from lightning_cfg.resume.stop_state import restore_early_stop, rewind_checkpoint
from lightning_cfg.utils.terminal import make_text, print_renderables

_OUTSIDE_EPOCH_PHASES = (Phase.BETWEEN_EPOCHS, Phase.EPOCH_START, Phase.EPOCH_END)


class ResumeChecks(Protocol):
    """What the restorer needs from the comparison of the two fits. Both methods are collectives."""

    def run_checked[T](self, function: Callable[[], T]) -> T:
        """Run a function that reads the saved state, and raise its error on every rank."""

    def report_inexact(self, reasons: InexactReasons) -> None:
        """Record and print ``reasons``, or raise ``ResumeError`` under ``strict``."""


class StateRestorer:
    """Restores one saved state. Construct it on every rank once the checkpoint has been read.

    Args:
        context: The Trainer's context.
        recorder: The recorder of the resumed fit.
        saved: The saved state. A position without a phase leaves the loop to Lightning.
        checks: Reports errors and inexactness.
        keeps_new_value: Returns whether the user has changed the attribute at a path.
        restores_flags: Whether to restore ``requires_grad`` and ``training``, which ``Freeze`` would own.
    """

    def __init__(
        self,
        context: TrainerContext,
        recorder: StateRecorder,
        saved: TrainingState,
        checks: ResumeChecks,
        keeps_new_value: Callable[[str], bool],
        restores_flags: bool,
    ) -> None:
        self._trainer, self._hooks = context.trainer, context.hooks
        self._recorder, self._saved, self._checks = recorder, saved, checks
        self._keeps_new_value, self._restores_flags = keeps_new_value, restores_flags
        self._position = cast(LoopPosition, saved.loop)
        self._has_own_state = self._trainer.global_rank < len(saved.ranks)
        self._state = saved.ranks[self._trainer.global_rank if self._has_own_state else 0]
        self._is_rewound = False
        recorder.cached_state = saved

    def prepare_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adapt the checkpoint and the model, before Lightning restores anything."""
        trainer = self._trainer
        if is_lightning_instance(trainer.precision_plugin, DoublePrecision):
            trainer.lightning_module.double()  # Lightning converts it only after loading into float32.
        if self._saved.rewind and not fit_loop.has_reached_max_steps(trainer, checkpoint["global_step"]):
            rewind_checkpoint(trainer, checkpoint, self._saved.rewind)
            checkpoint["loops"]["fit_loop"].update(self._position["progress"])
            self._is_rewound = True
        stages: dict[fit_loop.LoaderStage, Hook] = {
            "train": Hook.TRAIN_SETUP_DATA,
            "val": Hook.VALIDATION_SETUP_DATA,
        }
        for stage, hook in stages.items():
            if request := self._state["loader_requests"].get(stage):
                self._hooks.subscribe(
                    hook, Subscriber.STATE_RESTORER, partial(self._repeat_request, stage, request)
                )

    def schedule_restore(self) -> None:
        """Restore the state in the next run of the fit loop. Call this after Lightning's own restore."""
        self._hooks.intercept(Hook.FIT_LOOP_RUN, Subscriber.STATE_RESTORER, self._run_fit_loop)

    def compare_loaders(self) -> InexactReasons:
        """Return why the saved epoch cannot continue exactly. Call this once the loaders exist."""
        if self._state["data"] is None or self._position["is_epoch_finished"]:
            return {}
        return self._recorder.loaders.compare_layouts(self._state["data"])

    @contextmanager
    def _repeat_request(self, stage: fit_loop.LoaderStage, request: Mapping[str, Any]) -> Iterator[None]:
        """Call ``train_dataloader`` or ``val_dataloader`` in the epoch and the state of the saved call."""
        trainer = self._trainer

        def restore_request_state() -> int:
            if request["attributes"]:
                attributes = ModelState(trainer).attributes
                attributes.restore_state(
                    request["attributes"], trainer.strategy.root_device, self._keeps_new_value
                )
            if self._has_own_state:
                RandomSources().restore_state(decode_state(request["random"]))
            return int(request["epoch"])

        if not fit_loop.will_request_loaders(trainer, stage):
            yield
            return
        with fit_loop.override_current_epoch(trainer, self._checks.run_checked(restore_request_state)):
            yield

    def _run_fit_loop(self, call_next: Callable[[], None]) -> None:
        trainer, position = self._trainer, self._position
        self._hooks.unsubscribe(Subscriber.STATE_RESTORER, Hook.FIT_LOOP_RUN)
        if self._saved.rewind and not self._is_rewound:
            self._print_finished(None)
            return call_next()
        stop_reason = None
        if position["phase"] is not None:
            self._recorder.monitor.restore_counters(position)
        if self._state["data"] is not None:
            fit_loop.discard_loader_states(trainer)
            self._recorder.loaders.is_suspended = True
            stop_reason = self._checks.run_checked(
                lambda: restore_early_stop(trainer, self._saved.loop["early_stopping"])
            )
            # `estimated_stepping_batches` requests the loaders before the saved epoch is known.
            if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                fit_loop.discard_loaders(trainer, "train")
        self._hooks.intercept(Hook.FIT_LOOP_START, Subscriber.STATE_RESTORER, self._start_training)
        if not (fit_loop.is_stopping(trainer) or fit_loop.has_reached_max_epochs(trainer)):
            return call_next()
        self._print_finished(stop_reason)
        if self._state["data"] is None or self._saved.rewind or position["phase"] in _OUTSIDE_EPOCH_PHASES:
            return call_next()
        return fit_loop.run_empty_fit(trainer)  # The validation and the hooks of the last step are still due.

    def _print_finished(self, stop_reason: str | None) -> None:
        trainer = self._trainer
        if stop_reason:
            reason = f"EarlyStopping stopped this run. {stop_reason} Change its settings to continue"
        elif fit_loop.has_reached_max_steps(trainer, trainer.global_step):
            reason = f"this run has reached max_steps={trainer.max_steps}. Raise it to continue"
        elif trainer.should_stop:
            reason = "trainer.should_stop is set, as it is once the run's total time has reached max_time"
        else:
            reason = f"this run has reached max_epochs={trainer.max_epochs}. Raise it to continue"
        if trainer.is_global_zero:
            print_renderables(make_text(f"Nothing to train: {reason}."))

    def _start_training(self, call_next: Callable[[], None]) -> None:
        trainer, recorder, run_checked = self._trainer, self._recorder, self._checks.run_checked
        self._restore_random(RandomSources(device=trainer.strategy.root_device), "start_random")
        call_next()
        run_checked(lambda: fit_loop.restore_validation_loaders(trainer, self._state["validation_workers"]))
        self._hooks.unsubscribe(Subscriber.STATE_RESTORER)
        run_checked(self._restore_model)
        recorder.loaders.random_sources = sources = find_random_sources(trainer)
        if self._state["data"] is not None:
            data_states = run_checked(lambda: [state["data"] for state in self._saved.ranks])
            own_random = sources.capture_state()
            reasons = recorder.loaders.restore_state(
                data_states, self._position["is_epoch_finished"], run_checked
            )
            sources.restore_state(own_random)  # For a rank without a saved state.
            self._checks.report_inexact(reasons)
        self._restore_random(sources, "random")
        recorder.cached_state = None
        if self._position["phase"] is not None:
            with self._tolerate_missing_metrics():
                recorder.monitor.finish_epoch(self._position)

    def _restore_random(self, sources: RandomSources, key: str) -> None:
        """Restore a saved random state. A rank without one keeps its own, and still joins the check."""
        self._checks.run_checked(
            lambda: sources.restore_state(decode_state(self._state[key]) if self._has_own_state else {})
        )

    def _restore_model(self) -> None:
        trainer, state, phase = self._trainer, self._state, self._position["phase"]
        if phase is None:
            return
        fit_loop.set_reload_epochs(trainer, state["reload_epochs"])
        is_in_epoch = phase not in _OUTSIDE_EPOCH_PHASES
        if state["model"] is not None and self._recorder.model_state is not None:
            self._recorder.model_state.restore_state(
                state["model"], self._keeps_new_value, self._restores_flags
            )
        restore_logged_metrics(
            trainer, decode_state(state["logged"], trainer.strategy.root_device), is_in_epoch
        )
        if len(self._saved.ranks) == trainer.world_size:
            restore_gradients(trainer.lightning_module, state["gradients"])
            restore_unsynchronized_buffers(
                trainer, decode_state(state["buffers"], trainer.strategy.root_device)
            )

    @contextmanager
    def _tolerate_missing_metrics(self) -> Iterator[None]:
        """Skip the step of a plateau scheduler whose metric was lost, as format 1 and other ranks lose it."""
        is_complete = self._state["data"] is not None and len(self._saved.ranks) == self._trainer.world_size
        is_complete = is_complete and self._position["pending_hooks"] is not None
        configs = [
            config for config in self._trainer.lr_scheduler_configs if config.strict and not is_complete
        ]
        for config in configs:
            config.strict = False
        try:
            yield
        finally:
            for config in configs:
                config.strict = True
